#include <absl/strings/str_join.h>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/checkpoint.h"
#include "shardtensor/io/checkpoint/background_save.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/checkpoint/packed_tensors.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor {
namespace internal {

constexpr const char* kReader = "CheckpointReader";

struct OpenCheckpoint {
  std::string subject(const std::string& name) const {
    return absl::StrFormat("%s: %s in %s", kReader, in_quotes(name), in_quotes(path));
  }

  const ManifestEntry& entry(const std::string& name) const {
    const auto found = manifest.find(name);
    if (found == manifest.end()) {
      std::vector<std::string> names;
      for (const auto& [saved, unused] : manifest) names.push_back(saved);
      fail_io("%s is missing, among %s; check that the checkpoint is this program's", subject(name),
              quoted_list(names));
    }
    return found->second;
  }

  // Returns the sum of `digest_of_chunk` over this rank's share of the array's chunks.
  uint64_t digest_of(const std::string& name, const StoredEntry& array) const {
    const Box chunk_indices = ChunkGrid{array.shape, array.chunks}.indices_in(whole(array.shape));
    uint64_t digest = 0;
    for (int64_t number = world.rank(); number < chunk_indices.shape.numel();
         number += world.size()) {
      const std::string key = written_chunk_key(unravel_index(chunk_indices, number));
      const std::unique_ptr<ByteSource> file = folder->open(joined_key(array_key(name), key));
      if (file == nullptr) fail_io("is missing the chunk %s; restore it", key);
      digest += digest_of_chunk(*file, number);
    }
    return digest;
  }

  std::unique_ptr<StoreNode> open_array(const std::string& name) const {
    const ManifestEntry& listed = entry(name);
    const std::optional<std::string> text = folder->text(joined_key(array_key(name), "zarr.json"));
    if (!text) fail_io("is missing its zarr.json; restore it");
    if (checksum_of(*text) != listed.checksum)
      fail_io("has a zarr.json that fails its checksum; restore it");
    std::unique_ptr<StoreNode> array =
        open_zarr(folder, array_key(name), /*needs_all_chunks=*/true);
    if (array == nullptr || !array->entry().is_array || array->entry().shape != listed.shape ||
        array->entry().dtype != listed.dtype)
      fail_io("is not what the checkpoint lists; restore it");
    return array;
  }

  // Opens each saved tensor, calls `fn` on it, and checks it against the manifest. It is
  // collective, with the same few messages for any number of tensors.
  void with_arrays(const std::vector<std::string>& names,
                   absl::FunctionRef<void(const std::string& name, const StoreNode&)> fn) const {
    const TracedCall call(world, kReader);
    CollectiveIo ranks(kReader, world.state().control(), "");
    ranks.require_same(absl::StrJoin(names, "\n"));
    std::vector<std::string> unpacked;
    std::ranges::copy_if(names, std::back_inserter(unpacked),
                         [&](const std::string& name) { return !entry(name).offset; });
    std::vector<uint64_t> digests;
    // The file is not kept open for longer, since on NFS no later save could then delete it.
    std::shared_ptr<const ByteSource> packed_file;
    const auto visit = [&](const std::string& name) {
      if ((packed_file == nullptr || !entry(name).offset) && folder->identity_of("") != identity)
        fail_io("has been replaced by a later save; open that");
      if (entry(name).offset) {
        if (packed_file == nullptr) packed_file = open_packed_file(*folder);
        return fn(name, *open_packed_tensor(packed_file, entry(name)));
      }
      const std::unique_ptr<StoreNode> array = open_array(name);
      fn(name, *array);
      digests.push_back(digest_of(name, array->entry()));
    };
    ranks.agree([&] {
      for (const std::string& name : names) with_error_subject(subject(name), [&] { visit(name); });
    });
    if (!unpacked.empty()) digests = ranks.sums(digests);
    for (size_t index = 0; index < unpacked.size(); ++index) {
      if (digests[index] != entry(unpacked[index]).digest)
        fail_io("%s has chunks of another save, tensor or place; restore it",
                subject(unpacked[index]));
    }
  }

  void with_array(const std::string& name, absl::FunctionRef<void(const StoreNode&)> fn) const {
    with_arrays({name}, [&](const std::string& /*name*/, const StoreNode& array) { fn(array); });
  }

  // Reads this rank's shard of a saved array. Its lineage leaves out the path, which may differ by
  // rank, but the manifest is known to be the same.
  ShardTensor read(const std::string& name, const StoreNode& array, const ShardSpec& spec) const {
    return with_lineage(read_own_shard(array, {}, spec),
                        hash_of("CheckpointReader", name, entry(name).digest));
  }

  // Reads a saved array into a new tensor with the spec of `model`.
  ShardTensor read_like(const std::string& name, const StoreNode& array,
                        const ShardTensor& model) const {
    const StoredEntry& saved = array.entry();
    if (saved.shape != model.shape() || saved.dtype != model.dtype()) {
      fail_io("is %s %s, and the tensor for it is %s %s; %s", to_string(saved.dtype),
              to_string(saved.shape), to_string(model.dtype()), to_string(model.shape()),
              saved.shape != model.shape() ? "run with the sizes that it was saved with"
                                           : "read it with tensor(), and convert that");
    }
    return read(name, array, model.spec());
  }

  // Reads the saved tensors whose names are `prefix` and a name of `models`. Collective.
  nn::StateDict like(const std::string& prefix, const nn::StateDict& models) const {
    // The ranks meet after each batch, so that one with little to read does not time out.
    constexpr int64_t kBatchBytes = 64 << 20;
    constexpr size_t kBatchTensors = 256;
    for (const auto& [part, model] : models) model.state(kReader);
    nn::StateDict state;
    for (auto next = models.begin(); next != models.end();) {
      std::vector<std::string> names;
      for (int64_t bytes = 0;
           next != models.end() && bytes < kBatchBytes && names.size() < kBatchTensors; ++next) {
        names.push_back(prefix + next->first);
        bytes += next->second.shape().numel() * item_size(next->second.dtype());
      }
      with_arrays(names, [&](const std::string& name, const StoreNode& array) {
        const std::string part = name.substr(prefix.size());
        state[part] = read_like(name, array, models.at(part));
      });
    }
    return state;
  }

  World world;
  std::string path;
  std::shared_ptr<const Folder> folder = {};
  uint64_t identity = 0;
  Manifest manifest = {};
};

}  // namespace internal

using namespace internal;

bool CheckpointReader::exists(const World& world, const std::string& path) {
  BackgroundSave::publish_earlier(world, path);
  bool is_found = false;
  CollectiveIo(kReader, world.state().control(), subject_of(kReader, path)).agree([&] {
    if (world.rank() != 0) return;
    refresh_path(path);
    is_found = has_content(recovered_path(path));
  });
  return gather_values(world.state().control(), kReader, static_cast<int>(is_found))[0] != 0;
}

CheckpointReader::CheckpointReader(const World& world, const std::string& path) {
  require_part(kReader, OptionalPart::kZarr);
  BackgroundSave::publish_earlier(world, path);
  OpenCheckpoint open = {world, path};
  CollectiveIo ranks(kReader, world.state().control(), subject_of(kReader, path));
  std::string text;
  ranks.agree([&] {
    refresh_path(path);
    open.folder = std::make_shared<Folder>(recovered_path(path));
    open.identity = open.folder->identity_of("");
    text = open.folder->text("zarr.json").value_or("");
    if (text.empty()) fail_io("has no zarr.json, and so is not a checkpoint; check the path");
    open.manifest = parse_manifest(text);
    check_packed_file(*open.folder, open.manifest);
  });
  ranks.require_same(text);
  open_ = std::make_shared<const OpenCheckpoint>(std::move(open));
}

std::vector<std::string> CheckpointReader::names() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : open_->manifest) names.push_back(name);
  return names;
}

bool CheckpointReader::contains(const std::string& name) const {
  return open_->manifest.contains(name);
}
const Shape& CheckpointReader::shape(const std::string& name) const {
  return open_->entry(name).shape;
}
DType CheckpointReader::dtype(const std::string& name) const { return open_->entry(name).dtype; }
Cuts CheckpointReader::cuts(const std::string& name) const {
  return lengths_of(open_->entry(name).cuts);
}

ShardTensor CheckpointReader::tensor(const std::string& name, const DeviceMesh& mesh,
                                     std::vector<Placement> placements, const Cuts& cuts) const {
  ShardTensor tensor;
  open_->with_array(name, [&](const StoreNode& array) {
    std::optional<ShardSpec> spec;
    with_error_subject("cannot be placed so:", [&] {
      spec.emplace(mesh, array.entry().shape, std::move(placements), cuts);
    });
    tensor = open_->read(name, array, spec.value());
  });
  return tensor;
}

Scalar CheckpointReader::stored_scalar(const std::string& name) const {
  Scalar value;
  open_->with_array(name, [&](const StoreNode& array) {
    if (!array.entry().shape.empty())
      fail_io("has the shape %s; read it with tensor()", to_string(array.entry().shape));
    const Tensor element = Tensor::empty({}, array.entry().dtype);
    array.read({}, element.region());
    value = Scalar(element.dtype(), element.raw_data());
  });
  return value;
}

nn::StateDict CheckpointReader::state(const std::string& name, const nn::StateDict& like) const {
  const std::string prefix = name + ".";
  for (auto next = open_->manifest.lower_bound(prefix);
       next != open_->manifest.end() && next->first.starts_with(prefix); ++next) {
    if (!like.contains(next->first.substr(prefix.size())))
      fail_io("%s has no place in the state to restore; build the same model and optimiser",
              open_->subject(next->first));
  }
  // An optimiser may have been saved without master weights, and then makes them afresh.
  nn::StateDict wanted = like;
  std::erase_if(wanted, [&](const auto& entry) {
    return entry.first.ends_with(kMasterWeightSuffix) && !contains(prefix + entry.first);
  });
  return open_->like(prefix, wanted);
}

void CheckpointReader::restore(const std::string& name, const ShardTensor& tensor) const {
  const no_grad guard;
  assign(tensor, open_->like("", {{name, tensor}}).at(name));
}

void CheckpointReader::restore(const std::string& name, const nn::Module& module) const {
  module.load_state_dict(state(name, module.state_dict()));
}

void CheckpointReader::restore(const std::string& name, nn::Optimizer& optimizer) const {
  optimizer.load_state_dict(state(name, optimizer.state_dict()));
}

void CheckpointReader::restore(const std::string& name, const Generator& generator) const {
  generator.set_state({scalar<uint64_t>(name + ".seed"), scalar<uint64_t>(name + ".calls")});
}

}  // namespace shardtensor
