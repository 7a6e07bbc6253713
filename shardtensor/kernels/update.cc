#include "shardtensor/kernels/update.h"

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

void apply_update(const Update& update, const Tensor& values, const Tensor& gradient,
                  const Tensor& first_moment, const Tensor& second_moment) {
  if (values.numel() == 0) return;
  const DType dtype = is_half(values.dtype()) ? DType::kFloat32 : values.dtype();
  const Tensor working = contiguous(as_dtype(values, dtype));
  const Tensor gradients = contiguous(as_dtype(gradient, dtype));
  const CompactArgs<Update> args = {values.device(),
                                    real_dtype(dtype),
                                    values.numel() * (is_complex(dtype) ? 2 : 1),
                                    {address_of(working), address_of(gradients),
                                     address_of(first_moment), address_of(second_moment)},
                                    update};
  kernels_for(values.device()).update(args);
  if (&working.storage() != &values.storage()) cast(values.region(), working.region());
}

}  // namespace shardtensor::internal
