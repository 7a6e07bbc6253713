#include "shardtensor/kernels/transform.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kCachedBytes = 256 << 10;

void run_steps(const std::vector<TransformStep>& steps, const Tensor& out, Tensor in,
               double scale) {
  Tensor spectrum = out;
  if (steps.size() > 1 && !is_complex(out.dtype())) {
    spectrum = Tensor::empty(
        in.shape(), out.dtype() == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64,
        out.device());
  }
  for (const TransformStep& step : steps) {
    const bool is_last = &step == &steps.back();
    kernels_for(out.device())
        .transform(step.kind, is_last ? out : spectrum, in, step.dim, is_last ? scale : 1);
    in = spectrum;
  }
}

}  // namespace

void require_transforms(const char* operation, Device device) {
  if (device.is_cpu() && !cpu::can_transform()) {
    fail(ErrorCode::kUnavailable,
         "%s: this build leaves out FFTW; build shardtensor without --config=no_fftw", operation);
  }
}

void transform(const std::vector<TransformStep>& steps, const Tensor& out, const Tensor& in,
               double scale) {
  if (out.numel() == 0) return;
  const bool is_batch = std::ranges::count(steps, 0, &TransformStep::dim) == 0;
  if (!out.device().is_cpu() || steps.size() == 1 || !is_batch || kernel_threads() > 1)
    return run_steps(steps, out, in, scale);
  // A few planes at a time go through all the steps while they are in cache.
  const int64_t planes =
      std::max<int64_t>(kCachedBytes / (out.region().bytes() / out.shape()[0]), 1);
  for (int64_t first = 0; first < out.shape()[0]; first += planes) {
    run_steps(steps, out.slice(0, first, first + planes), in.slice(0, first, first + planes),
              scale);
  }
}

}  // namespace shardtensor::internal
