#include "shardtensor/core/survey.h"

#include "shardtensor/base/fail.h"
#include "shardtensor/collectives/metadata.h"

namespace shardtensor::internal {

Survey::Survey(const char* operation, const MeshState& mesh, const Tensor& local,
               const char* arguments, uint64_t arguments_hash)
    : mesh_(mesh) {
  ProcessGroup& group = mesh.require_audience(operation);
  struct Record {
    ShapeRecord shape;
    uint64_t arguments_hash;
    DType dtype;
    bool is_defined;
  };
  const std::vector<Record> records = gather_values(
      group, operation,
      Record{ShapeRecord(local.shape()), arguments_hash, local.dtype(), local.defined()});
  answers_.reserve(records.size());
  for (const Record& record : records) {
    if (record.arguments_hash != records[0].arguments_hash) {
      fail(ErrorCode::kMismatch, "%s: ranks %d and %d disagree on %s; pass the same on every rank",
           operation, group.ranks()[0], group.ranks()[answers_.size()], arguments);
    }
    answers_.push_back({record.shape.shape(), record.dtype, record.is_defined});
  }
}

const Survey::Answer& Survey::of(int rank) const {
  if (mesh_.audience == mesh_.everyone) return answers_[rank];
  return answers_[mesh_.topology.index_at(mesh_.topology.coordinate_of(rank).value())];
}

}  // namespace shardtensor::internal
