#include "shardtensor/kernels/cuda/current_device.h"

#include <string>

#include "shardtensor/base/error.h"

namespace shardtensor::internal::cuda {
namespace {

// Asks the CUDA driver whether this thread has a context, which the runtime cannot tell. The call
// is looked up, since linking the driver would keep this library from loading without one.
bool has_context() {
  using GetCurrent = int (*)(void** context);
  static const auto get_current = [] {
    constexpr unsigned kSinceVersion = 12000;
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &entry, kSinceVersion,
                                           cudaEnableDefault, nullptr),
          "cudaGetDriverEntryPointByVersion");
    return reinterpret_cast<GetCurrent>(entry);
  }();
  void* context = nullptr;
  return get_current != nullptr && get_current(&context) == 0 && context != nullptr;
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw Error(
      ErrorCode::kDevice,
      std::string(call) + " failed: " + cudaGetErrorString(status) +
          (status == cudaErrorNoKernelImageForDevice
               ? "; build shardtensor with this GPU's architecture in --define=cuda_archs=LIST"
               : "; an earlier kernel may be the cause, which compute-sanitizer would show"));
}

CurrentDevice::CurrentDevice(Device device) {
  int current = kNone;
  if (has_context()) check(cudaGetDevice(&current), "cudaGetDevice");
  if (current == device.index) return;
  check(cudaSetDevice(device.index), "cudaSetDevice");
  previous_ = current;
}

CurrentDevice::~CurrentDevice() {
  if (previous_ != kNone) cudaSetDevice(previous_);
}

}  // namespace shardtensor::internal::cuda
