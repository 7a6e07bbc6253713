#include <algorithm>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/flat_group.h"
#include "shardtensor/io/safetensors.h"
#include "shardtensor/io/state/stored_state.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr const char* kLoadSafetensors = "load_safetensors";

// Presents a stored array under another dtype.
class ArrayAsDType final : public StoreNode {
 public:
  ArrayAsDType(const StoreNode& stored, DType dtype) : stored_(stored) {
    entry_ = stored.entry();
    entry_.dtype = dtype;
  }

  void read(const Box& box, const Region& to) const override {
    if (to.dtype == stored_.entry().dtype) return stored_.read(box, to);
    const Tensor values = Tensor::empty(box.shape, stored_.entry().dtype);
    stored_.read(box, values.region());
    cast(to, values.region());
  }

 private:
  const StoreNode& stored_;
};

// Returns whether a conversion does no more to a value than round it.
bool conversion_only_rounds(DType from, DType to) {
  const auto is_signed = [](DType dtype) {
    return dtype >= DType::kInt8 && dtype <= DType::kInt64;
  };
  if (is_inexact(to)) return is_complex(to) || !is_complex(from);
  if (is_inexact(from)) return false;
  return from == DType::kBool ||
         (item_size(to) > item_size(from) && (is_signed(to) || !is_signed(from)));
}

// Tied tensors are the same view of the same storage. Tensors that were made from parts of one
// local buffer differ only in where their shards lie.
using ViewIdentity = std::pair<const Storage*, uint64_t>;

ViewIdentity identity_of(const ShardTensor& tensor) {
  const TensorState& held = *tensor.shared_state();
  return {&held.storage(), hash_of("View", held.lineage.view_hash(), held.local.storage_offset(),
                                   held.local.shape(), held.local.strides(), held.local.dtype())};
}

UnmatchedNames unmatched_names(const StoredState& state, const std::set<std::string>& in_file) {
  std::set<ViewIdentity> loaded;
  for (const auto& [name, stored] : state) {
    if (!in_file.contains(name)) continue;
    for (const ShardTensor& part : stored.parts) loaded.insert(identity_of(part));
  }
  const auto is_loaded = [&](const ShardTensor& part) {
    return loaded.contains(identity_of(part));
  };
  UnmatchedNames unmatched;
  for (const auto& [name, stored] : state) {
    if (!std::ranges::all_of(stored.parts, is_loaded)) unmatched.missing.push_back(name);
  }
  for (const std::string& name : in_file) {
    if (!state.contains(name)) unmatched.unexpected.push_back(name);
  }
  return unmatched;
}

std::string counted_names(const std::vector<std::string>& names) {
  return names.empty() ? "none" : absl::StrFormat("%d (%s)", names.size(), quoted_list(names));
}

void check_stored_tensor_fits(const StoredEntry& stored, const StoredParts& target, bool converts) {
  const Shape shape = target.shape();
  const DType dtype = target.parts[0].dtype();
  const char* remedy = nullptr;
  if (stored.shape != shape) {
    remedy = "build the module with the same sizes";
  } else if (stored.dtype != dtype && !conversion_only_rounds(stored.dtype, dtype)) {
    remedy = "converting could lose more than precision, so read it with load, and convert that";
  } else if (stored.dtype != dtype && !converts) {
    remedy = "to convert it, pass {.convert_dtypes = true}";
  }
  if (remedy != nullptr)
    fail_argument("is %s %s, and the tensor for it is %s %s; %s", to_string(stored.dtype),
                  to_string(stored.shape), to_string(dtype), to_string(shape), remedy);
}

struct TensorToLoad {
  std::string name;
  std::unique_ptr<StoreNode> array;
  std::vector<ShardTensor> targets;
  // The targets follow each other along this dimension of the array.
  int dim;
  std::vector<ShardTensor> values = {};
};

void with_tensor_subject(const std::string& name, absl::FunctionRef<void()> fn) {
  with_error_subject("has a tensor " + in_quotes(name) + " that", fn);
}

void read_own_values(const std::string& path, TensorToLoad& tensor) {
  Shape origin = Shape::filled(tensor.targets[0].ndim(), 0);
  for (const ShardTensor& target : tensor.targets) {
    const ArrayAsDType array(*tensor.array, target.dtype());
    tensor.values.push_back(with_lineage(read_own_shard(array, origin, target.spec()),
                                         hash_of("load_safetensors", path, tensor.name, origin)));
    if (!origin.empty()) origin[tensor.dim] += target.shape()[tensor.dim];
  }
}

// Throws if this rank has read different values for tensors that are tied.
void check_tied_values(const std::vector<TensorToLoad>& tensors) {
  const auto checksum_of = [](const ShardTensor& values) {
    return checksum(kLoadSafetensors, values.local().region());
  };
  std::map<ViewIdentity, std::pair<std::string, ShardTensor>> firsts;
  for (const TensorToLoad& tensor : tensors) {
    for (size_t part = 0; part < tensor.values.size(); ++part) {
      const ShardTensor& values = tensor.values[part];
      const auto [first, is_new] =
          firsts.try_emplace(identity_of(tensor.targets[part]), tensor.name, values);
      if (is_new || checksum_of(first->second.second) == checksum_of(values)) continue;
      fail_argument(
          "has different values for %s and %s, which the module ties; give each a parameter of "
          "its own",
          in_quotes(first->second.first), in_quotes(tensor.name));
    }
  }
}

// Reads all the values before it writes any, so that an error changes nothing.
void read_and_assign(CollectiveIo& ranks, const std::string& path,
                     std::vector<TensorToLoad>& tensors) {
  // The ranks meet now and then, so that one with little to read does not time out.
  constexpr int64_t kBytesPerMeeting = 256 << 20;
  int64_t bytes = 0;
  for (TensorToLoad& tensor : tensors) {
    ranks.attempt(
        [&] { with_tensor_subject(tensor.name, [&] { read_own_values(path, tensor); }); });
    bytes += tensor.array->entry().shape.numel() * item_size(tensor.array->entry().dtype);
    if (bytes < kBytesPerMeeting) continue;
    ranks.agree();
    bytes = 0;
  }
  ranks.attempt([&] { check_tied_values(tensors); });
  ranks.agree();
  const no_grad guard;
  // A write of no elements finds any target that refuses writes, such as the result of `reshape`.
  for (const TensorToLoad& tensor : tensors)
    assign(slice(unsqueeze(tensor.targets[0], 0), 0, 0, 0), false);
  for (TensorToLoad& tensor : tensors) {
    for (size_t part = 0; part < tensor.targets.size(); ++part)
      assign(tensor.targets[part], std::exchange(tensor.values[part], {}));
  }
}

UnmatchedNames load_stored_state(
    const World& world, const std::string& path, const SafetensorsOptions& options,
    absl::FunctionRef<StoredState(const std::set<std::string>& names_in_file, ShapeInFile)>
        state_for) {
  const TracedCall call(world, kLoadSafetensors);
  CollectiveIo ranks(kLoadSafetensors, world.state().control(), subject_of(kLoadSafetensors, path));
  UnmatchedNames unmatched;
  std::vector<TensorToLoad> tensors;
  std::string plan = path;
  ranks.agree([&] {
    refresh_path(path);
    const std::unique_ptr<StoreNode> stored = open_stored(path);
    const auto* root = dynamic_cast<const FlatGroup*>(stored.get());
    if (root == nullptr || root->entry().format != "safetensors")
      fail_io("is %s, and not safetensors; read it with load, or with a CheckpointReader",
              in_quotes(stored->entry().format));
    const std::set<std::string>& in_file = root->arrays().names;
    const StoredState state = state_for(
        in_file, [&](const std::string& name) { return root->arrays().open(name)->entry().shape; });
    unmatched = unmatched_names(state, in_file);
    if (options.strict && !(unmatched.missing.empty() && unmatched.unexpected.empty()))
      fail_argument(
          "does not have the state's names: missing are %s, and unexpected are %s; rename the "
          "entries of its state_dict(), or to load only the rest, pass {.strict = false}",
          counted_names(unmatched.missing), counted_names(unmatched.unexpected));
    for (const auto& entry : state) {
      const std::string& name = entry.first;
      if (!in_file.contains(name)) continue;
      with_tensor_subject(name, [&] {
        tensors.push_back({name, root->arrays().open(name), entry.second.parts, entry.second.dim});
        const StoredEntry& found = tensors.back().array->entry();
        check_stored_tensor_fits(found, entry.second, options.convert_dtypes);
        absl::StrAppendFormat(&plan, "\n%s: %s %s as %s", name, to_string(found.dtype),
                              to_string(found.shape), to_string(entry.second.parts[0].dtype()));
      });
    }
  });
  ranks.require_same(plan);
  read_and_assign(ranks, path, tensors);
  return unmatched;
}

}  // namespace
}  // namespace internal

UnmatchedNames load_safetensors(const std::string& path, const nn::Module& module,
                                const SafetensorsOptions& options) {
  return internal::load_stored_state(
      internal::world_of_state(internal::kLoadSafetensors, module.state_dict()), path, options,
      [&](const std::set<std::string>& names, internal::ShapeInFile /*shape_of*/) {
        return internal::under_pytorch_names(module, names);
      });
}

UnmatchedNames load_safetensors(const std::string& path, const nn::StateDict& state,
                                const SafetensorsOptions& options) {
  return internal::load_stored_state(
      internal::world_of_state(internal::kLoadSafetensors, state), path, options,
      [&](const std::set<std::string>& names, internal::ShapeInFile shape_of) {
        return internal::under_names_in_file(state, names, shape_of);
      });
}

}  // namespace shardtensor
