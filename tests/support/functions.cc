#include "tests/support/functions.h"

#ifdef __CUDACC__
#include <shardtensor/cuda.h>
#else
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"

namespace shardtensor::internal {

// Runs the threads of the real launch in turn, on a stream of the doubles.
template <typename Fn>
struct GpuLauncher<Fn, std::enable_if_t<std::is_class_v<Fn> > > : std::true_type {
  template <typename KernelArgs>
  static void launch(const Geometry& geometry, const KernelArgs& work, CUstream_st* stream) {
    test::fakes()->enqueue({{}, stream}, [=] {
      const int64_t threads_x = int64_t{geometry.grid_x} * geometry.block_x;
      const int64_t threads_y = int64_t{geometry.grid_y} * geometry.block_y;
      for (int64_t thread = threads_x * threads_y * geometry.grid_z; thread-- > 0;) {
        work({thread % threads_x, thread / threads_x % threads_y, thread / threads_x / threads_y},
             {threads_x, threads_y, geometry.grid_z});
      }
    });
  }
};

}  // namespace shardtensor::internal
#endif

namespace shardtensor::test {
namespace {

void triple(const ShardTensor& x) {
  const double factor = 3;
  map<double>(x, x, [=] SHARDTENSOR_FN(double value) { return factor * value; });
}

void negate(const ShardTensor& x) {
  map<int16_t>(x, x, [] SHARDTENSOR_FN(int16_t value) { return -value; });
}

void multiply_add(const ShardTensor& a, const ShardTensor& b, const ShardTensor& c) {
  map<float>(a, a, b, c, [] SHARDTENSOR_FN(float x, float y, float z) { return x * y + z; });
}

void skewed(const ShardTensor& out, const ShardTensor& u, const ShardTensor& v,
            const ShardTensor& k) {
  stencil<double>(out, u, v, k, [] SHARDTENSOR_FN(At<double> a, At<double> b, At<double> c) {
    return a(1, -1, -2) * c(0, 0, 0) + a(0, 1, 1) - b(-1, 0, 0);
  });
}

std::array<ShardTensor, 4> mixed(const Cells& cells, const ShardTensor& total,
                                 const ShardTensor& mask, const ShardTensor& x,
                                 const ShardTensor& gain) {
  return for_each_cell(
      cells, total, mask, x, gain,
      []
      SHARDTENSOR_FN(CellIndex<2> i, double& out, bool& is_odd, float value, const int32_t& factor,
                     Sum<double>& sum, Max<float>& greatest, Sum<int64_t>& count, Min<int>& least) {
        out += static_cast<double>(value) * factor + static_cast<double>(100 * i[0] + i[1]);
        is_odd = factor % 2 != 0;
        sum += out;
        greatest.update(value);
        count += 1;
        least.update(factor);
      });
}

void stream(const CellField<>& next, const CellField<>& f, const CellField<>& speed) {
  for_each_cell(
      next, f, speed,
      [] SHARDTENSOR_FN(Components<double, 3> & out, At<double, 3> in, Components<double, 2> v) {
        for (int q = 0; q < 3; ++q) out[q] = in[q](q - 1, 1 - q) * v[q % 2];
      });
}

void from_finer(const ShardTensor& out, const CellField<Resolution::kFiner>& fine) {
  stencil<double>(
      out, fine, [] SHARDTENSOR_FN(At<double> f) { return f(-1, 0) + 2 * f(0, 1) + 4 * f(1, -1); });
}

void from_coarser(const ShardTensor& out, const CellField<Resolution::kCoarser>& coarse) {
  for_each_cell(out, coarse, coarse,
                [] SHARDTENSOR_FN(CellIndex<2> i, double& fine, At<double> c, double own) {
                  fine += 4 * own + 2 * c(i[0] % 2 == 0 ? -1 : 0, 0) + c(0, i[1] % 2 == 0 ? -1 : 0);
                });
}

void staggered(const Cells& cells, const ShardTensor& out, const ShardTensor& u) {
  for_each_cell(cells, out, u, [] SHARDTENSOR_FN(double& result, At<double> at) {
    result = at(0, 0) + 2 * at(-1, 0) + 4 * at(0, -1);
  });
}

void relax(const Cells& cells, const ShardTensor& u) {
  for_each_cell(cells, u, u, [] SHARDTENSOR_FN(double& out, At<double> at) {
    out += at(-1, 0) + 2 * at(1, 0) + 3 * at(0, -1) + 4 * at(0, 1);
  });
}

void maths(const ShardTensor& out, const ShardTensor& x) {
  map<double>(out, x, [] SHARDTENSOR_FN(double v) {
    return exp(sin(v)) + sqrt(abs(v)) * tanh(v) - log(pow(maximum(v, 0.5), 1.5));
  });
}

const Functions kFunctions = {triple,     negate,       multiply_add, skewed, mixed, stream,
                              from_finer, from_coarser, staggered,    relax,  maths};

}  // namespace

#ifdef __CUDACC__
const Functions& functions_from_nvcc() { return kFunctions; }
#else
const Functions& functions() {
#ifdef SHARDTENSOR_WITH_NVCC
  if (backend() == Backend::kNccl && fakes() == nullptr) return functions_from_nvcc();
#endif
  return kFunctions;
}
#endif

}  // namespace shardtensor::test
