// oneDNN multiplies matrices in float32. It chooses kernels by a processor's instructions, whereas
// OpenBLAS chooses by its model, and runs at half speed on models that are newer than itself.

#include "shardtensor/base/util/fail.h"
#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

#if SHARDTENSOR_WITH_ONEDNN

#include <dnnl.h>

namespace shardtensor::internal::cpu {

bool multiply_by_onednn(const Algebra::Product& p) {
  constexpr double kLeastMultiplications = 1 << 18;
  static const bool has_kernels =
      (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx2) == dnnl_cpu_isa_avx2;
  if (p.dtype != DType::kFloat32 || 1.0 * p.m * p.n * p.k < kLeastMultiplications || !has_kernels)
    return false;
  const OpenMpThreads threads;
  const auto form = [](const Algebra::Matrices& matrices) {
    return matrices.is_transposed ? 'T' : 'N';
  };
  for (int64_t index = 0; index < p.batch; ++index) {
    const auto at = [&](const Algebra::Matrices& matrices) {
      return reinterpret_cast<float*>(matrices.data) + index * matrices.batch_step;
    };
    // oneDNN is row-major, so it is asked for the transposed product.
    const dnnl_status_t status =
        dnnl_sgemm(form(p.b), form(p.a), p.n, p.m, p.k, static_cast<float>(p.scaling.scale),
                   at(p.b), p.b.column_step, at(p.a), p.a.column_step,
                   p.scaling.accumulates ? 1 : 0, at(p.c), p.c.column_step);
    if (status != dnnl_success) {
      fail(status == dnnl_out_of_memory ? ErrorCode::kOutOfMemory : ErrorCode::kExternal,
           "oneDNN cannot multiply matrices of %dx%d and %dx%d: its status is %d", p.n, p.k, p.k,
           p.m, static_cast<int>(status));
    }
  }
  return true;
}

}  // namespace shardtensor::internal::cpu

#else

namespace shardtensor::internal::cpu {

bool multiply_by_onednn(const Algebra::Product& /*product*/) { return false; }

}  // namespace shardtensor::internal::cpu

#endif
