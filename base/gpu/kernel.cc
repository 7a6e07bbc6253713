#include "shardtensor/base/gpu/kernel.h"

#include "shardtensor/base/gpu/driver.h"

namespace shardtensor::internal::cuda {

void launch(Kernel kernel, const void* args, int64_t blocks, Device device) {
  if (blocks != 0)
    driver().launch(kernel, args, static_cast<uint32_t>(blocks), current_stream(device));
}

}  // namespace shardtensor::internal::cuda
