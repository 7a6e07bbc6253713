#include "shardtensor/kernels/rows.h"

#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

void copy_paired_rows(const Tensor& out, const Tensor& source, int dim, const RowPairing& pairing) {
  if (pairing.size() != 0 && out.numel() != 0)
    kernels_for(out.device()).take_rows(out, source, dim, pairing);
}

void add_paired_rows(const Tensor& out, const Tensor& source, int dim, const RowPairing& pairing) {
  if (pairing.size() != 0 && out.numel() != 0)
    kernels_for(out.device()).add_rows(out, source, dim, pairing);
}

}  // namespace

Tensor room_for_rows(int64_t count, const Tensor& like, int dim) {
  return Tensor::empty(with_extent(like.shape(), dim, count), like.dtype(), like.device());
}

void take_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  copy_paired_rows(out, source, dim, {.from = rows});
}

void add_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  add_paired_rows(out, source, dim, {.to = rows});
}

void RowMap::take(const Tensor& list, const Tensor& table, int dim) const {
  copy_paired_rows(list, table, dim, {places_, rows_, &uploaded_to_take_});
}

void RowMap::put(const Tensor& table, const Tensor& list, int dim) const {
  copy_paired_rows(table, list, dim, {rows_, places_, &uploaded_to_put_});
}

void RowMap::add(const Tensor& table, const Tensor& list, int dim) const {
  combine(ReduceOp::kSum, table, list, dim);
}

void RowMap::combine(ReduceOp op, const Tensor& table, const Tensor& list, int dim) const {
  add_paired_rows(table, list, dim, {rows_, places_, &uploaded_to_add_, op});
}

}  // namespace shardtensor::internal
