#include <cufft.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <tuple>

#include "shardtensor/kernels/cuda/current_device.h"
#include "shardtensor/kernels/cuda/vendor.h"

#define CUFFT(function) SHARDTENSOR_VENDOR("libcufft", CUFFT_VER_MAJOR, function)

namespace shardtensor::internal::cuda {
namespace {

constexpr size_t kMostPlans = 64;

struct CufftPlan {
  // The GPU, the type, the length and the number of lines.
  using Key = std::tuple<int, cufftType, int64_t, int64_t>;

  Key key;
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

// Its workspace comes from our pool at each call, so it holds little memory, and any stream may
// use it.
CufftPlan make_plan(const CufftPlan::Key& key) {
  CufftPlan plan = {key};
  long long n = std::get<2>(key);
  CUFFT(cufftCreate)(&plan.handle);
  try {
    CUFFT(cufftSetAutoAllocation)(plan.handle, 0);
    CUFFT(cufftMakePlanMany64)(plan.handle, 1, &n, nullptr, 1, 0, nullptr, 1, 0, std::get<1>(key),
                               std::get<3>(key), &plan.workspace_bytes);
  } catch (const Error&) {
    CUFFT(cufftDestroy)(plan.handle);
    throw;
  }
  return plan;
}

const CufftPlan& cached_plan(const CufftPlan::Key& key) {
  static auto& recent = *new std::list<CufftPlan>;
  if (const auto found = std::ranges::find(recent, key, &CufftPlan::key); found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
    return recent.front();
  }
  if (recent.size() == kMostPlans) {
    const CufftPlan oldest = recent.back();
    recent.pop_back();
    const CurrentDevice current(Device::cuda(std::get<0>(oldest.key)));
    CUFFT(cufftDestroy)(oldest.handle);
  }
  return recent.emplace_front(make_plan(key));
}

}  // namespace

void run_transforms(Driver& driver, const Transforms& transforms, Stream stream) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const CurrentDevice current(stream.device);
  const CufftPlan& plan =
      cached_plan({stream.device.index, type_of(transforms), transforms.n, transforms.lines});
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
