#include <mpi.h>

#include <algorithm>
#include <cmath>

#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/openblas.h"
#include "shardtensor/shardtensor.h"
#include "tools/bench/cases.h"

#if SHARDTENSOR_WITH_OPENBLAS
#include <cblas.h>
#endif

namespace shardtensor::tools {
namespace {

// Small whole numbers, so that every order of adding gives the same.
ShardTensor matrix(const DeviceMesh& mesh, int64_t side, Placement placement, int64_t seed) {
  return from_function<float>(ShardSpec(mesh, {side, side}, {placement}),
                              [=](const Shape& i) { return (i[0] * seed + i[1] * 3) % 7 - 3; });
}

SHARDTENSOR_ANY_VECTORS void add_arrays(float* __restrict out, const float* a, const float* b,
                                        int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = a[i] + b[i];
}

SHARDTENSOR_ANY_VECTORS void scale_array(float* __restrict out, const float* a, float factor,
                                         int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = a[i] * factor;
}

SHARDTENSOR_ANY_VECTORS float sum_array(const float* a, int64_t count) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += a[i];
  return total;
}

// Both sides give this rank's part of a matrix, and the plain one writes to memory that it keeps.
Times time_parts(const BenchContext& context, const ShardTensor& like, const char* baseline,
                 int calls, const std::function<ShardTensor()>& ours,
                 const std::function<void(float*)>& plain) {
  const Tensor expected = Tensor::zeros(like.local().shape(), DType::kFloat32);
  ShardTensor result;
  const auto is_right = [&] {
    return result.local().to_vector<float>() == expected.to_vector<float>();
  };
  const auto run_ours = [&] {
    result = {};
    result = ours();
  };
  return run_benchmark(
      {{kOurs, run_ours, is_right}, {baseline, [&] { plain(expected.data<float>()); }, is_right}},
      context.rounds, calls);
}

int calls_for(int64_t side) {
  return static_cast<int>(std::clamp<int64_t>((1 << 25) / (side * side), 1, 10000));
}

}  // namespace

Times time_add(const BenchContext& context, int64_t side) {
  const ShardTensor a = matrix(context.gloo_mesh, side, Shard(0), 1);
  const ShardTensor b = matrix(context.gloo_mesh, side, Shard(0), 2);
  const float* left = a.local().data<float>();
  const float* right = b.local().data<float>();
  return time_parts(
      context, a, kPlainLoop, calls_for(side), [&] { return a + b; },
      [=, count = a.local().numel()](float* out) { add_arrays(out, left, right, count); });
}

Times time_small_operators(const BenchContext& context, int64_t side) {
  const ShardTensor a = matrix(context.gloo_mesh, side, Shard(0), 1);
  const ShardTensor b = matrix(context.gloo_mesh, side, Shard(0), 2);
  const ShardTensor row = full(ShardSpec(context.gloo_mesh, {side}, {Replicate()}), 2.0F);
  const ShardTensor whole_a = astype(a, DType::kInt32);
  const ShardTensor whole_b = astype(b, DType::kInt32);
  const ShardTensor total = clone(a);
  int64_t additions = 0;
  // Whether `x` is a + factor * b + offset, by a loop over this rank's elements.
  const auto is_sum = [&](const ShardTensor& x, float factor, float offset) {
    std::vector<float> expected = a.local().to_vector<float>();
    const std::vector<float> terms = b.local().to_vector<float>();
    for (size_t i = 0; i < terms.size(); ++i) expected[i] += factor * terms[i] + offset;
    return x.local().astype(DType::kFloat32).to_vector<float>() == expected;
  };
  const auto add_in_place = [&] {
    total += b;
    ++additions;
  };
  return run_benchmark(
      {{kPlainAdd, [&] { a + b; }, [&] { return is_sum(a + b, 1, 0); }},
       {kAddRow, [&] { a + row; }, [&] { return is_sum(a + row, 0, 2); }},
       {kAddInPlace, add_in_place, [&] { return is_sum(total, static_cast<float>(additions), 0); }},
       {kAddIntegers, [&] { whole_a + whole_b; }, [&] { return is_sum(whole_a + whole_b, 1, 0); }}},
      context.rounds, calls_for(side));
}

// Beside the whole, it runs as many tensors of an eighth of the rows as make up the same work.
Times time_slice_gradients(const BenchContext& context, int64_t slices) {
  constexpr int64_t kWidth = 256;
  constexpr int kParts = 8;
  ShardTensor x;
  const auto through_rows = [&](int64_t rows) {
    x = zeros(ShardSpec(context.gloo_mesh, {rows, kWidth}, {Shard(1)})).set_requires_grad();
    ShardTensor total = slice(x, 0, 0, 1);
    for (int64_t row = 1; row < rows; ++row) total = total + slice(x, 0, row, row + 1);
    sum(total).backward();
  };
  const auto in_parts = [&] {
    for (int part = 0; part < kParts; ++part) through_rows(internal::ceil_div(slices, kParts));
  };
  const auto is_right = [&] {
    return std::ranges::all_of(x.grad().local().to_vector<double>(),
                               [](double slope) { return slope == 1; });
  };
  return run_benchmark(
      {{kOurs, [&] { through_rows(slices); }, is_right}, {kLinear, in_parts, is_right}},
      context.rounds, 1);
}

Times time_scale(const BenchContext& context, int64_t side) {
  const ShardTensor a = matrix(context.gloo_mesh, side, Shard(0), 1);
  return time_parts(
      context, a, kPlainLoop, calls_for(side), [&] { return a * 0.5; },
      [&](float* out) { scale_array(out, a.local().data<float>(), 0.5F, a.local().numel()); });
}

Times time_sum(const BenchContext& context, int64_t side) {
  const ShardTensor a = matrix(context.mpi_mesh, side, Shard(0), 1);
  float ours = NAN;
  float plain = NAN;
  const auto by_hand = [&] {
    plain = sum_array(a.local().data<float>(), a.local().numel());
    MPI_Allreduce(MPI_IN_PLACE, &plain, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  };
  const auto is_right = [&] { return ours == plain; };
  return run_benchmark(
      {{kOursMpi, [&] { ours = sum(a).item<float>(); }, is_right}, {kPlainLoop, by_hand, is_right}},
      context.rounds, calls_for(side));
}

#if SHARDTENSOR_WITH_OPENBLAS
Times time_matmul(const BenchContext& context, int64_t side) {
  const ShardTensor a = matrix(context.gloo_mesh, side, Shard(0), 1);
  const ShardTensor b = matrix(context.gloo_mesh, side, Replicate(), 2);
  const auto n = static_cast<int>(side);
  const auto sgemm = internal::cpu::openblas_function<decltype(cblas_sgemm)>("cblas_sgemm");
  return time_parts(
      context, a, kPlainBlas, 1, [&] { return matmul(a, b); },
      [&](float* out) {
        sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, static_cast<int>(a.local().shape()[0]), n,
              n, 1, a.local().data<float>(), n, b.local().data<float>(), n, 0, out, n);
      });
}
#endif

}  // namespace shardtensor::tools
