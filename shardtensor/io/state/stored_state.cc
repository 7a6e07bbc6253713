#include "shardtensor/io/state/stored_state.h"

#include "shardtensor/io/errors.h"
#include "shardtensor/nn/multihead_attention.h"

namespace shardtensor::internal {
namespace {

void rename_attention(const std::string& prefix, StoredState& state) {
  const auto own = [&](const char* name) { return state.at(prefix + name)[0]; };
  const auto join = [&](const char* joined, std::initializer_list<const char*> names) {
    if (!state.contains(prefix + *names.begin()) || state.contains(prefix + joined)) return;
    for (const char* name : names) {
      state[prefix + joined].push_back(own(name));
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

void rename_attention_below(const nn::Module& module, const std::string& prefix,
                            const std::set<std::string>& names_in_file, StoredState& state) {
  if (dynamic_cast<const nn::MultiheadAttention*>(&module) != nullptr &&
      !names_in_file.contains(prefix + "query.weight"))
    rename_attention(prefix, state);
  for (const auto& [name, child] : module.children())
    rename_attention_below(*child, name.empty() ? prefix : prefix + name + ".", names_in_file,
                           state);
}

}  // namespace

StoredState under_own_names(const nn::StateDict& state) {
  StoredState stored;
  for (const auto& [name, tensor] : state) stored[name] = {tensor};
  return stored;
}

StoredState under_pytorch_names(const nn::Module& module,
                                const std::set<std::string>& names_in_file) {
  StoredState state = under_own_names(module.state_dict());
  rename_attention_below(module, "", names_in_file, state);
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

Shape stored_shape_of(const std::vector<ShardTensor>& parts) {
  Shape shape = parts[0].shape();
  if (parts.size() > 1) shape[0] *= std::ssize(parts);
  return shape;
}

}  // namespace shardtensor::internal
