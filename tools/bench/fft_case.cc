#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_FFTW && SHARDTENSOR_WITH_FFTW_MPI

#include <fftw3-mpi.h>

#include <algorithm>
#include <memory>

#include "shardtensor/shardtensor.h"
#include "tools/bench/cases.h"

namespace shardtensor::tools {

// Both variants go from slabs of the first dimension to slabs of the second, out of place.
Times time_fft(const BenchContext& context, const Shape& shape) {
  using Number = std::complex<double>;
  const auto field_on = [&](const DeviceMesh& mesh) {
    return uniform(ShardSpec(mesh, shape, {Shard(0)}), {.generator = Generator(1)}) *
           Number(1, 0.5);
  };
  const ShardTensor on_mpi = field_on(context.mpi_mesh);
  const ShardTensor on_gloo = field_on(context.gloo_mesh);

  fftw_mpi_init();
  std::array<ptrdiff_t, 4> slabs = {};
  const int64_t room = fftw_mpi_local_size_3d_transposed(
      shape[0], shape[1], shape[2], MPI_COMM_WORLD, slabs.data(), &slabs[1], &slabs[2], &slabs[3]);
  const Tensor in = Tensor::empty({room}, DType::kComplex128);
  const Tensor out = Tensor::empty({room}, DType::kComplex128);
  const std::unique_ptr<fftw_plan_s, void (*)(fftw_plan)> plan(
      fftw_mpi_plan_dft_3d(shape[0], shape[1], shape[2], static_cast<fftw_complex*>(in.raw_data()),
                           static_cast<fftw_complex*>(out.raw_data()), MPI_COMM_WORLD, FFTW_FORWARD,
                           FFTW_MEASURE | FFTW_MPI_TRANSPOSED_OUT),
      fftw_destroy_plan);
  borrow(in.data<Number>(), on_mpi.local().shape()).copy_from(on_mpi.local());

  const auto is_right = [&](const ShardTensor& ours) {
    const std::vector<Number> got = ours.local().transpose(0, 1).to_vector<Number>();
    const double tolerance = 1e-13 * static_cast<double>(shape.numel());
    return ours.local_box() == Box{{0, slabs[3], 0}, {shape[0], slabs[2], shape[2]}} &&
           std::equal(got.begin(), got.end(), out.data<Number>(),
                      [=](Number a, Number b) { return std::abs(a - b) < tolerance; });
  };
  ShardTensor from_mpi;
  ShardTensor from_gloo;
  const auto variant = [&](const char* name, const ShardTensor& field, ShardTensor& result) {
    const auto run = [&] {
      result = {};
      result = fftn(field);
    };
    return Variant{name, run, [&] { return is_right(result); }};
  };
  return run_benchmark(
      {variant(kOursMpi, on_mpi, from_mpi),
       variant(kOursGloo, on_gloo, from_gloo),
       {kFftwMpi, [&] { fftw_execute(plan.get()); }, [&] { return is_right(from_mpi); }}},
      context.rounds, 1);
}

}  // namespace shardtensor::tools

#endif
