#include "shardtensor/kernels/update.h"

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {

void apply_update(const Update& update, const Tensor& values, const Tensor& gradient,
                  const Tensor& first_moment, const Tensor& second_moment, const Tensor& master) {
  if (values.numel() == 0) return;
  const DType dtype = values.dtype();
  const Tensor working = contiguous(values);
  const Tensor gradients = contiguous(as_dtype(gradient, dtype));
  const CompactArgs<Update> args = {
      values.device(),
      real_dtype(dtype),
      values.numel() * (is_complex(dtype) ? 2 : 1),
      {address_of(working), address_of(gradients), address_of(first_moment),
       address_of(second_moment), address_of(master)},
      update};
  kernels_for(values.device()).update(args);
  if (&working.storage() != &values.storage()) cast(values.region(), working.region());
}

void refresh_master(const Tensor& master, const Tensor& values) {
  const DType dtype = values.dtype();
  apply(Function::kWhere, master.dtype(), master,
        {applied(Function::kEqual, dtype, {master.astype(dtype), values}), master, values});
}

}  // namespace shardtensor::internal
