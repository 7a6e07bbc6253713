#include "shardtensor/nn/replicate.h"

#include <map>
#include <optional>

#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/parallel/broadcast.h"
#include "shardtensor/nn/parallel/parameter_overrides.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

NamedTensors copies_on(const char* name, const ReplicaGrid& grid, NamedTensors tensors,
                       const ReplicateOptions& options) {
  std::optional<no_grad> guard;
  if (options.detach) guard.emplace();
  const std::vector<ShardTensor> copies = broadcast(name, grid, tensors, options.bucket_bytes);
  StateDict state;
  for (size_t index = 0; index < tensors.size(); ++index)
    state[tensors[index].name] = tensors[index].tensor = copies[index];
  if (options.verify) verify_replicas(state);
  return tensors;
}

// A digest has two hashes: of where a rank's shard lies, or 0 if it has no replicas, and of what it
// holds.
using Digest = std::array<uint64_t, 2>;

Digest digest_of(const ShardTensor& x) {
  if (!x.mesh().is_member() || has_partial(x.spec())) return {};
  const Box box = x.local_box();
  return {
      Hash().add(x.mesh().state().topology.hash()).add_all(box.offset).add_all(box.shape).value() |
          1,
      checksum("verify_replicas", x.local().region())};
}

}  // namespace

std::vector<ShardTensor> broadcast_coalesced(const std::vector<ShardTensor>& tensors,
                                             const Devices& devices,
                                             const ReplicateOptions& options) {
  constexpr const char* kName = "broadcast_coalesced";
  if (tensors.empty()) return {};
  NamedTensors named;
  for (const ShardTensor& tensor : tensors) {
    tensor.state(kName);
    named.push_back({"tensor " + std::to_string(named.size()), tensor});
  }
  std::vector<ShardTensor> copies;
  for (const NamedTensor& copy :
       copies_on(kName, ReplicaGrid(kName, devices, named), named, options))
    copies.push_back(copy.tensor);
  return copies;
}

void verify_replicas(const StateDict& state) {
  constexpr const char* kName = "verify_replicas";
  if (state.empty()) return;
  std::vector<Digest> own;
  for (const auto& [name, tensor] : state) own.push_back(digest_of(tensor));
  const size_t bytes = own.size() * sizeof(Digest);
  ProcessGroup& world = *state.begin()->second.mesh().state().world_group;
  const std::string all =
      gather_records(world, kName, {reinterpret_cast<const char*>(own.data()), bytes});
  size_t offset = 0;
  for (const auto& [name, tensor] : state) {
    std::map<uint64_t, std::pair<int, uint64_t>> first_holders;
    for (int rank = 0; rank < world.size(); ++rank) {
      Digest digest = {};
      std::memcpy(digest.data(), all.data() + rank * bytes + offset, sizeof digest);
      const auto [holder, bits] =
          first_holders.try_emplace(digest[0], rank, digest[1]).first->second;
      if (bits == digest[1]) continue;
      fail(ErrorCode::kMismatch,
           "%s: ranks %d and %d hold different values of \"%s\"; write to it only with operators, "
           "on every rank",
           kName, holder, rank, name);
    }
    offset += sizeof(Digest);
  }
}

Value Replicas::operator()(const Arguments& arguments) const {
  std::vector<ParameterOverride> overrides;
  for (const NamedTensors* copies : {&parameters_, &buffers_}) {
    for (const NamedTensor& copy : *copies)
      overrides.push_back({originals_[overrides.size()].tensor, copy.tensor});
  }
  return call_with(overrides, module_.get("Replicas"), arguments);
}

Replicas replicate(Module& module, const Devices& devices, const ReplicateOptions& options) {
  Replicas replicas;
  replicas.module_ = ModuleRef(module);
  replicas.originals_ = tensors_of(module);
  const ReplicaGrid grid("replicate", devices, replicas.originals_);
  replicas.meshes_ = grid.meshes;
  const NamedTensors copies = copies_on("replicate", grid, replicas.originals_, options);
  const auto first_buffer = copies.begin() + std::ssize(module.parameters());
  replicas.parameters_.assign(copies.begin(), first_buffer);
  replicas.buffers_.assign(first_buffer, copies.end());
  return replicas;
}

}  // namespace shardtensor::nn
