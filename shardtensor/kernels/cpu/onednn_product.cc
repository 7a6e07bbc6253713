// oneDNN multiplies matrices in float32. It chooses kernels by a processor's instructions, whereas
// OpenBLAS chooses by its model, and runs at half speed on models that are newer than itself. It
// also multiplies bfloat16, on the processors that have instructions for that.

#include <string_view>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/half_product.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

#if SHARDTENSOR_WITH_ONEDNN

#include <dnnl.hpp>

namespace shardtensor::internal::cpu {
namespace {

bool is_worth_onednn(const Algebra::Product& p, dnnl_cpu_isa_t needed) {
  constexpr double kLeastMultiplications = 1 << 18;
  static const dnnl_cpu_isa_t available = dnnl_get_effective_cpu_isa();
  return 1.0 * p.m * p.n * p.k >= kLeastMultiplications && (available & needed) == needed;
}

// oneDNN is row-major, so it is asked for the transposed product.
bool run_onednn_matmul(const Algebra::Product& p, dnnl::memory::data_type factors) {
  using dnnl::memory;
  static const auto& processor = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  const auto transpose_of = [](const Algebra::Matrices& matrices, int rows, int columns,
                               memory::data_type type) {
    const memory::dim step = matrices.column_step;
    return memory::desc({columns, rows}, type,
                        matrices.is_transposed ? memory::dims{1, step} : memory::dims{step, 1});
  };
  const memory::desc left = transpose_of(p.b, p.k, p.n, factors);
  const memory::desc right = transpose_of(p.a, p.m, p.k, factors);
  const memory::desc result = transpose_of(p.c, p.m, p.n, memory::data_type::f32);
  dnnl::primitive_attr options;
  options.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc description(processor, left, right, result, options,
                                                 /*allow_empty=*/true);
#else
  const dnnl::matmul::primitive_desc description(dnnl::matmul::desc(left, right, result), options,
                                                 processor, /*allow_empty=*/true);
#endif
  // The reference implementation takes any problem, and is far slower than widening.
  if (!description || std::string_view(description.impl_info_str()).starts_with("ref"))
    return false;
  // oneDNN keeps a bounded cache of the primitives that it has made.
  const dnnl::matmul matmul(description);
  const Buffer scratch(static_cast<int64_t>(description.scratchpad_desc().get_size()));
  dnnl::stream stream(processor);
  for (int64_t index = 0; index < p.batch; ++index) {
    const auto at = [&](const memory::desc& format, const Algebra::Matrices& matrices,
                        DType dtype) {
      return memory(format, processor,
                    matrices.data + index * matrices.batch_step * item_size(dtype));
    };
    matmul.execute(stream, {{DNNL_ARG_SRC, at(left, p.b, p.dtype)},
                            {DNNL_ARG_WEIGHTS, at(right, p.a, p.dtype)},
                            {DNNL_ARG_DST, at(result, p.c, DType::kFloat32)},
                            {DNNL_ARG_SCRATCHPAD,
                             memory(description.scratchpad_desc(), processor, scratch.data())}});
    stream.wait();
  }
  return true;
}

}  // namespace

bool multiply_halves_by_onednn(const Algebra::Product& product) {
  if (product.dtype != DType::kBFloat16 || !is_worth_onednn(product, dnnl_cpu_isa_avx512_core_bf16))
    return false;
  const OpenMpThreads threads;
  try {
    return run_onednn_matmul(product, dnnl::memory::data_type::bf16);
  } catch (const dnnl::error& error) {
    fail(error.status == dnnl_out_of_memory ? ErrorCode::kOutOfMemory : ErrorCode::kExternal,
         "oneDNN cannot multiply bfloat16 matrices of %dx%d and %dx%d: %s", product.n, product.k,
         product.k, product.m, error.what());
  }
}

bool multiply_by_onednn(const Algebra::Product& p) {
  if (p.dtype != DType::kFloat32 || !is_worth_onednn(p, dnnl_cpu_isa_avx2)) return false;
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

bool multiply_halves_by_onednn(const Algebra::Product& /*product*/) { return false; }

}  // namespace shardtensor::internal::cpu

#endif
