#include "shardtensor/nn/parallel/batch_checks.h"

#include <algorithm>
#include <map>
#include <set>

#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/nn/value_tree.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kChecked = "DataParallel";
// This is the digest of tensors that have no elements.
constexpr uint64_t kNoData = 0;

// Downloading all of a batch would take longer than many models do, so an even sample of it is
// taken.
Tensor sample_of(Tensor tensor) {
  constexpr int64_t kMostDownloaded = 1 << 16;
  if (tensor.device().is_cpu()) return tensor;
  while (tensor.numel() > kMostDownloaded) {
    const Shape& shape = tensor.shape();
    const auto dim = static_cast<int>(std::ranges::max_element(shape) - shape.begin());
    tensor = tensor.slice(dim, 0, shape[dim], 2);
  }
  return tensor;
}

uint64_t digest_of(const std::vector<Tensor>& tensors) {
  if (std::ranges::all_of(tensors, [](const Tensor& tensor) { return tensor.numel() == 0; }))
    return kNoData;
  Hash hash;
  for (const Tensor& tensor : tensors) {
    if (tensor.defined())
      hash.add_all(tensor.shape()).add(checksum(kChecked, sample_of(tensor).region()));
  }
  return hash.value() | 1;
}

uint64_t digest_of(const nn::Batch& batch) {
  return digest_of(
      plain_tensors_in(nn::List{batch.inputs.positional, batch.inputs.named, batch.targets}));
}

ProcessGroup& metadata_group_of(const ReplicaGrid& grid) {
  return grid.meshes[0].state().require_metadata_group(kChecked);
}

}  // namespace

void require_same_batch(const ReplicaGrid& grid, const std::vector<Tensor>& wholes) {
  if (wholes.empty() || grid.meshes[0].ranks().size() == 1) return;
  ProcessGroup& group = metadata_group_of(grid);
  const std::vector<uint64_t> digests = gather_values(group, kChecked, digest_of(wholes));
  std::optional<int> first;
  for (int member = 0; member < group.size(); ++member) {
    if (!grid.meshes[0].state().topology.coordinate_of(group.ranks()[member])) continue;
    if (!first) first = member;
    if (digests[member] == digests[*first]) continue;
    fail(ErrorCode::kMismatch,
         "%s: ranks %d and %d passed different Tensors, but each takes only its own rows of what "
         "is meant to be one whole batch; for a batch per rank, as under DDP, pass "
         "model.from_local(x), and do the same for the targets. If only one rank made this call, "
         "make it on all",
         kChecked, group.ranks()[*first], group.ranks()[member]);
  }
}

void require_batch_per_replica(const ReplicaGrid& grid, const std::vector<Tensor>& parts) {
  if (parts.empty() || grid.replicas() == metadata_group_of(grid).size()) return;
  ProcessGroup& group = metadata_group_of(grid);
  const std::vector<uint64_t> digests = gather_values(group, kChecked, digest_of(parts));
  std::map<int, int> first_members;
  // The ranks of the first mesh come first, since theirs are the tensors that are used.
  for (const bool is_used : {true, false}) {
    for (int member = 0; member < group.size(); ++member) {
      const int rank = group.ranks()[member];
      if (grid.meshes[0].state().topology.coordinate_of(rank).has_value() != is_used ||
          (!is_used && digests[member] == kNoData))
        continue;
      const std::optional<int> replica = grid.replica_of(rank);
      if (!replica) {
        fail(ErrorCode::kMismatch,
             "%s::from_local: rank %d is in no replica, so its batch would be lost; pass Tensor() "
             "there",
             kChecked, rank);
      }
      const int first = first_members.try_emplace(*replica, member).first->second;
      if (digests[member] == digests[first]) continue;
      fail(ErrorCode::kMismatch,
           "%s::from_local: ranks %d and %d share replica %d, but passed different Tensors; pass "
           "that replica's whole batch on both",
           kChecked, group.ranks()[first], rank, *replica);
    }
  }
}

void require_all_batches_run(const ReplicaGrid& grid, const std::vector<nn::Batch>& batches) {
  struct Digests {
    uint64_t own = kNoData;
    uint64_t all = kNoData;
  };
  ProcessGroup& group = metadata_group_of(grid);
  if (grid.replicas() == 1) return;
  const std::optional<int> replica = grid.replica_of(group.rank());
  std::vector<uint64_t> held;
  held.reserve(batches.size());
  for (const nn::Batch& batch : batches) held.push_back(digest_of(batch));
  const bool runs_one = replica && *replica < std::ssize(held) && grid.meshes[0].is_member();
  const std::vector<Digests> digests = gather_values(
      group, kChecked, Digests{runs_one ? held[*replica] : kNoData, Hash().add_all(held).value()});
  if (std::ranges::count(digests, digests[0].all, &Digests::all) == group.size()) return;

  std::set<uint64_t> run = {kNoData};
  for (const Digests& member : digests) run.insert(member.own);
  agree(gather_on(group, kChecked), [&] {
    for (size_t index = 0; grid.meshes[0].is_member() && index < held.size(); ++index) {
      if (run.contains(held[index])) continue;
      fail(ErrorCode::kMismatch,
           "%s: no replica would run what rank %d holds as batch %d, since replica i runs only its "
           "own batch i; pass the same list on every rank or, for a batch per rank, a list of "
           "replicas() batches that are empty but for the rank's own",
           kChecked, group.rank(), index);
    }
  });
}

}  // namespace shardtensor::internal
