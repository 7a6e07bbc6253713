#include "shardtensor/core/gathered_local_info.h"

#include <atomic>
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/metadata.h"

namespace shardtensor::internal {

GatheredLocalInfo::GatheredLocalInfo(const char* operation, const MeshState& mesh,
                                     const Tensor& local, const std::vector<Placement>& placements,
                                     int src, uint64_t cuts_hash, uint64_t checksum)
    : mesh_(mesh) {
  ProcessGroup& group = mesh.require_metadata_group(operation);
  static std::atomic<uint64_t> calls_made = 0;
  struct Record {
    ShapeRecord shape;
    uint64_t placements_hash;
    uint64_t cuts_hash;
    uint64_t checksum;
    uint64_t serial;
    int src;
    DType dtype;
    bool is_defined;
    Device device;
    Device mesh_device;
  };
  const std::vector<Record> records = gather_values(
      group, operation,
      Record{ShapeRecord(local.shape()), hash_placements(placements), cuts_hash, checksum,
             ++calls_made, src, local.dtype(), local.defined(), local.device(), mesh.device});
  lineage_ = Hash().add(records[0].serial).value();
  answers_.reserve(records.size());
  for (const Record& record : records) {
    const auto differ = [&](const std::string& what) {
      fail(ErrorCode::kMismatch, "%s: ranks %d and %d disagree on %s; pass the same on every rank",
           operation, group.ranks()[0], group.ranks()[answers_.size()], what);
    };
    if (record.src != records[0].src) {
      differ(absl::StrFormat("src, the root: they have %d and %d", records[0].src, record.src));
    }
    if (record.placements_hash != records[0].placements_hash) {
      differ(
          absl::StrFormat("the placements (rank %d has %s)", group.rank(), to_string(placements)));
    }
    if (record.cuts_hash != records[0].cuts_hash) differ("the cuts");
    answers_.push_back({record.shape.shape(), record.dtype, record.is_defined, record.device,
                        record.mesh_device, record.checksum});
  }
}

const GatheredLocalInfo::Answer& GatheredLocalInfo::of(int rank) const {
  if (mesh_.metadata_group == mesh_.world_group) return answers_[rank];
  return answers_[mesh_.topology.index_at(mesh_.topology.coordinate_of(rank).value())];
}

void GatheredLocalInfo::require_mesh_device(const char* operation, int rank) const {
  const Answer& answer = of(rank);
  if (answer.device != answer.mesh_device) {
    throw wrong_device(operation, rank, answer.device, mesh_, answer.mesh_device);
  }
}

Error wrong_device(const char* operation, int rank, Device device, const MeshState& mesh,
                   Device mesh_device) {
  return {ErrorCode::kInvalidArgument,
          absl::StrFormat("%s: the tensor of rank %d is on %s, but its %s mesh is on %s; pass "
                          "tensor.to(mesh.device())",
                          operation, rank, to_string(device), to_string(mesh.backend),
                          to_string(mesh_device))};
}

}  // namespace shardtensor::internal
