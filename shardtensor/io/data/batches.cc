#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/from_local.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/data/loader.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::data {

using namespace internal;

ShardTensor stack_field(const Batch& batch, const std::string& field, const DeviceMesh& replicas) {
  struct LocalBatchInfo {
    int64_t samples;
    int64_t dtype;
    ShapeRecord shape;
  };
  ProcessGroup& group = replicas.state().require_metadata_group("stack_field");
  Tensor local;
  CollectiveIo("stack_field", group, subject_of("stack_field", field)).agree([&] {
    for (int64_t index = 0; index < std::ssize(batch); ++index) {
      const Tensor& tensor = batch[index][field].plain();
      if (index == 0)
        local = Tensor::empty(with_dim(tensor.shape(), 0, std::ssize(batch)), tensor.dtype(),
                              replicas.device());
      if (tensor.shape() != without_dim(local.shape(), 0) || tensor.dtype() != local.dtype()) {
        fail_argument(
            "is %s in sample %d of the batch, and %s in the first; subsample it, or use "
            "collate_balanced",
            to_string(tensor), index, to_string(batch[0][field].plain()));
      }
      local.select(0, index).copy_from(tensor);
    }
  });
  // A replica with no samples learns their shape from the others.
  const LocalBatchInfo own = {std::ssize(batch), static_cast<int64_t>(local.dtype()),
                              ShapeRecord(local.shape())};
  for (const LocalBatchInfo& info : gather_values(group, "stack_field", own)) {
    if (!local.defined() && info.samples > 0)
      local = Tensor::empty(with_extent(info.shape.shape(), 0, 0), static_cast<DType>(info.dtype),
                            replicas.device());
  }
  if (!local.defined()) fail_argument("stack_field: no replica has a sample; pass a batch");
  return from_local(local, replicas, {Shard(0)});
}

void record_stream(const nn::Value& value, Stream stream) {
  using enum nn::Value::Kind;
  if (value.kind() == kTensor) value.tensor().record_stream(stream);
  if (value.kind() == kPlain && value.plain().defined()) value.plain().record_stream(stream);
  if (value.kind() == kList) {
    for (const nn::Value& entry : value.list()) record_stream(entry, stream);
  }
  if (value.kind() == kMap) {
    for (const auto& [name, entry] : value.map()) record_stream(entry, stream);
  }
}

}  // namespace shardtensor::data
