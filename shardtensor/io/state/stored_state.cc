#include "shardtensor/io/state/stored_state.h"

#include <algorithm>
#include <utility>

#include "shardtensor/io/errors.h"
#include "shardtensor/nn/multihead_attention.h"

namespace shardtensor::internal {
namespace {

void rename_attention(const std::string& prefix, StoredState& state) {
  const auto own = [&](const char* name) { return state.at(prefix + name).parts[0]; };
  const auto join = [&](const char* joined, std::initializer_list<const char*> names) {
    if (!state.contains(prefix + *names.begin()) || state.contains(prefix + joined)) return;
    for (const char* name : names) {
      state[prefix + joined].parts.push_back(own(name));
      state.erase(prefix + name);
    }
  };
  const Shape query = own("query.weight").shape();
  const Shape key = own("key.weight").shape();
  // PyTorch's layer has as many key heads as heads.
  if (key[0] != query[0]) return;
  if (key == query) {
    join("in_proj_weight", {"query.weight", "key.weight", "value.weight"});
  } else {
    join("q_proj_weight", {"query.weight"});
    join("k_proj_weight", {"key.weight"});
    join("v_proj_weight", {"value.weight"});
  }
  join("in_proj_bias", {"query.bias", "key.bias", "value.bias"});
  join("out_proj.weight", {"output.weight"});
  join("out_proj.bias", {"output.bias"});
}

// Names one tensor of a fused layer, such as "weight", and the parts of that.
struct FusedName {
  std::string joined() const { return prefix + tensor; }
  std::string of_part(size_t part) const { return prefix + std::to_string(part) + "." + tensor; }

  std::vector<ShardTensor> parts_in(const StoredState& state) const {
    std::vector<ShardTensor> parts;
    while (state.contains(of_part(parts.size())))
      parts.push_back(state.at(of_part(parts.size())).parts[0]);
    return parts;
  }

  void replace_parts(StoredState& state, StoredParts whole) const {
    for (size_t part = 0; part < whole.parts.size(); ++part) state.erase(of_part(part));
    state[joined()] = std::move(whole);
  }

  std::string prefix;
  std::string tensor;
};

void rename_fused_linear(const nn::Module& layer, const std::string& prefix, StoredState& state) {
  const bool is_transposed =
      dynamic_cast<const nn::TransposedLinear*>(layer.children()[0].second.get()) != nullptr;
  for (const auto& [tensor, dim] : {std::pair("weight", is_transposed ? 1 : 0), {"bias", 0}}) {
    const FusedName name = {prefix, tensor};
    StoredParts whole = {name.parts_in(state), dim};
    if (!whole.parts.empty() && !state.contains(name.joined()))
      name.replace_parts(state, std::move(whole));
  }
}

void rename_layers_below(const nn::Module& module, const std::string& prefix,
                         const std::set<std::string>& names_in_file, StoredState& state) {
  if (dynamic_cast<const nn::MultiheadAttention*>(&module) != nullptr &&
      !names_in_file.contains(prefix + "query.weight"))
    rename_attention(prefix, state);
  if (dynamic_cast<const nn::FusedLinear*>(&module) != nullptr &&
      !names_in_file.contains(prefix + "0.weight"))
    rename_fused_linear(module, prefix, state);
  for (const auto& [name, child] : module.children())
    rename_layers_below(*child, name.empty() ? prefix : prefix + name + ".", names_in_file, state);
}

bool parts_make_up(const StoredParts& whole, const Shape& shape) {
  const auto fits = [&](const ShardTensor& part) {
    if (part.ndim() != shape.size() || part.dtype() != whole.parts[0].dtype()) return false;
    Shape widened = part.shape();
    widened[whole.dim] = shape[whole.dim];
    return widened == shape;
  };
  return std::ranges::all_of(whole.parts, fits) && whole.shape() == shape;
}

}  // namespace

Shape StoredParts::shape() const {
  Shape joined = parts[0].shape();
  for (size_t part = 1; part < parts.size(); ++part) joined[dim] += parts[part].shape()[dim];
  return joined;
}

StoredState under_own_names(const nn::StateDict& state) {
  StoredState stored;
  for (const auto& [name, tensor] : state) stored[name].parts = {tensor};
  return stored;
}

StoredState under_names_in_file(const nn::StateDict& state,
                                const std::set<std::string>& names_in_file, ShapeInFile shape_of) {
  StoredState stored = under_own_names(state);
  for (const std::string& in_file : names_in_file) {
    const size_t dot = in_file.rfind('.');
    const size_t last = dot != std::string::npos ? dot + 1 : 0;
    const FusedName name = {in_file.substr(0, last), in_file.substr(last)};
    if (stored.contains(in_file) || names_in_file.contains(name.of_part(0))) continue;
    StoredParts whole = {name.parts_in(stored)};
    if (whole.parts.size() < 2) continue;
    const Shape shape = shape_of(in_file);
    while (whole.dim < shape.size() && !parts_make_up(whole, shape)) ++whole.dim;
    if (whole.dim < shape.size()) name.replace_parts(stored, std::move(whole));
  }
  return stored;
}

StoredState under_pytorch_names(const nn::Module& module,
                                const std::set<std::string>& names_in_file) {
  StoredState state = under_own_names(module.state_dict());
  rename_layers_below(module, "", names_in_file, state);
  return state;
}

World world_of_state(const char* operation, const nn::StateDict& state) {
  if (state.empty()) fail_argument("%s: the state has no tensors; pass one that has", operation);
  for (const auto& [name, tensor] : state) {
    if (!tensor.defined())
      fail_argument("%s: %s is undefined; pass a tensor", operation, in_quotes(name));
  }
  return state.begin()->second.mesh().world();
}

}  // namespace shardtensor::internal
