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
        work(thread % threads_x, thread / threads_x % threads_y, thread / threads_x / threads_y,
             threads_y, geometry.grid_z);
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

const Functions kFunctions = {triple, negate, multiply_add, skewed};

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
