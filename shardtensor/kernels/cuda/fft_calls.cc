#include <cufft.h>

#include <algorithm>
#include <memory>
#include <mutex>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/kernels/cuda/current_device.h"
#include "shardtensor/kernels/cuda/vendor.h"

#define CUFFT(function) SHARDTENSOR_VENDOR("libcufft", CUFFT_VER_MAJOR, function)

namespace shardtensor::internal::cuda {
namespace {

constexpr size_t kMostPlans = 64;

struct CufftKey {
  friend bool operator==(const CufftKey&, const CufftKey&) = default;

  Device device;
  cufftType type;
  int64_t n;
  int64_t lines;
};

// This struct owns a plan of cuFFT's.
struct CufftPlan {
  explicit CufftPlan(Device gpu) : device(gpu) { CUFFT(cufftCreate)(&handle); }
  CufftPlan(const CufftPlan&) = delete;
  CufftPlan& operator=(const CufftPlan&) = delete;
  ~CufftPlan() {
    try {
      const CurrentDevice current(device);
      CUFFT(cufftDestroy)(handle);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next call meets the same fault.
    }
  }

  Device device;
  cufftHandle handle = 0;
  size_t workspace_bytes = 0;
};

cufftType type_of(const Transforms& transforms) {
  if (transforms.kind == TransformKind::kFromReal)
    return transforms.is_double ? CUFFT_D2Z : CUFFT_R2C;
  if (transforms.kind == TransformKind::kToReal)
    return transforms.is_double ? CUFFT_Z2D : CUFFT_C2R;
  return transforms.is_double ? CUFFT_Z2Z : CUFFT_C2C;
}

// A plan gets its workspace from our pool at each call, so it holds little memory, and any stream
// may use it.
std::unique_ptr<const CufftPlan> make_plan(const CufftKey& key) {
  auto plan = std::make_unique<CufftPlan>(key.device);
  long long n = key.n;
  CUFFT(cufftSetAutoAllocation)(plan->handle, 0);
  CUFFT(cufftMakePlanMany64)(plan->handle, 1, &n, nullptr, 1, 0, nullptr, 1, 0, key.type, key.lines,
                             &plan->workspace_bytes);
  return plan;
}

const CufftPlan& cached_plan(const CufftKey& key) {
  static auto& recent = *new LruCache<CufftKey, std::unique_ptr<const CufftPlan>>(kMostPlans);
  return *recent.get(key, [&] { return make_plan(key); });
}

}  // namespace

void run_transforms(Driver& driver, const Transforms& transforms, Stream stream) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const CurrentDevice current(stream.device);
  const CufftPlan& plan =
      cached_plan({stream.device, type_of(transforms), transforms.n, transforms.lines});
  const Workspace workspace(driver, plan.workspace_bytes, stream);
  CUFFT(cufftSetStream)(plan.handle, stream.handle);
  if (workspace.data() != nullptr) CUFFT(cufftSetWorkArea)(plan.handle, workspace.data());
  const auto run = [&]<typename In, typename Out, typename... Rest>(
                       VendorCall<cufftResult(cufftHandle, In*, Out*, Rest...)> call,
                       Rest... rest) {
    call(plan.handle, reinterpret_cast<In*>(transforms.input),
         reinterpret_cast<Out*>(transforms.output), rest...);
  };
  const int direction = transforms.kind == TransformKind::kForward ? CUFFT_FORWARD : CUFFT_INVERSE;
  switch (type_of(transforms)) {
    case CUFFT_R2C:
      return run(CUFFT(cufftExecR2C));
    case CUFFT_C2R:
      return run(CUFFT(cufftExecC2R));
    case CUFFT_C2C:
      return run(CUFFT(cufftExecC2C), direction);
    case CUFFT_D2Z:
      return run(CUFFT(cufftExecD2Z));
    case CUFFT_Z2D:
      return run(CUFFT(cufftExecZ2D));
    case CUFFT_Z2Z:
      return run(CUFFT(cufftExecZ2Z), direction);
  }
}

}  // namespace shardtensor::internal::cuda
