#include "shardtensor/kernels/rows.h"

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

void take_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  if (out.numel() != 0) kernels_for(out.device()).take_rows(out, source, dim, rows);
}

void add_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  if (source.numel() != 0) kernels_for(out.device()).add_rows(out, source, dim, rows);
}

}  // namespace shardtensor::internal
