#include "shardtensor/tensor/flat.h"

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

void copy_parts(const Tensor& flat, std::span<const Tensor> parts, bool is_packing) {
  Assignments copies;
  int64_t offset = flat.storage_offset();
  for (const Tensor& part : parts) {
    if (!is_packing) part.storage().begin_write("broadcast");
    if (part.numel() == 0) continue;
    const Region place =
        flat.restrided(flat.dtype(), part.shape(), compact_strides(part.shape()), offset).region();
    is_packing ? copies.assign(place, part.region()) : copies.assign(part.region(), place);
    offset += part.numel();
  }
  copies.finish();
}

}  // namespace

Tensor packed(std::span<const Tensor> parts) {
  int64_t count = 0;
  for (const Tensor& part : parts) count += part.numel();
  if (parts.size() == 1) return reshaped(contiguous(parts[0]), {count});
  Tensor flat = Tensor::empty({count}, parts[0].dtype(), parts[0].device());
  copy_parts(flat, parts, /*is_packing=*/true);
  return flat;
}

void unpack(const Tensor& flat, std::span<const Tensor> parts) {
  copy_parts(flat, parts, /*is_packing=*/false);
}

}  // namespace shardtensor::internal
