#pragma once

#include <cstdint>
#include <memory>

#include "shardtensor/mesh/device_mesh.h"
#include "tools/bench/run_benchmark.h"

// Hand-written loops get the widest vectors that the CPU has, as ours do.
#ifdef __x86_64__
#define SHARDTENSOR_ANY_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SHARDTENSOR_ANY_VECTORS
#endif

namespace gloo {
class Context;
}  // namespace gloo

namespace shardtensor::tools {

/// What the cases run on: all ranks, along one axis.
struct BenchContext {
  DeviceMesh mpi_mesh;
  DeviceMesh gloo_mesh;
  std::shared_ptr<gloo::Context> plain_gloo;
  int rounds;
};

enum class Pattern : uint8_t { kS0ToS1, kS0ToR, kPToR, kPToS0 };
/// Whose memory the input is in.
enum class Input : uint8_t { kPooled, kBorrowed };

/// Redistributes a float32 matrix, whose side the number of ranks divides.
Times race_move(const BenchContext& context, Pattern pattern, int64_t side);
/// The same with plain MPI as the only baseline.
Times race_move_against_mpi(const BenchContext& context, Pattern pattern, int64_t side,
                            Input input);

/// Takes heat steps on a periodic float64 grid, whose side the number of ranks divides.
Times race_heat(const BenchContext& context, int64_t side);

/// Takes wave steps on a float32 cube. The number of ranks divides its side, and leaves each 8
/// planes.
Times race_wave(const BenchContext& context, int64_t side);

// Operators on float32 matrices that are sharded by rows. The product's second one is replicated.
Times race_add(const BenchContext& context, int64_t side);
Times race_scale(const BenchContext& context, int64_t side);
Times race_sum(const BenchContext& context, int64_t side);
Times race_matmul(const BenchContext& context, int64_t side);

/// A 3-D complex128 transform. Only builds with FFTW have it.
Times race_fft(const BenchContext& context, const Shape& shape);

// On all ranks and on one: a 3x3 convolution with its gradients, and attention.
Times race_convolution(const BenchContext& context, int64_t side);
Times race_attention(const BenchContext& context, int64_t tokens);
// Their peak tensor memory per rank, in bytes.
Times weigh_convolution(const BenchContext& context, int64_t side);
Times weigh_attention(const BenchContext& context, int64_t tokens);

/// The neighbours of all points, and of an eighth as many.
Times race_knn(const BenchContext& context, int64_t count);

// Training, on all ranks and on one: an epoch of FITS over a series, and a step of a U-Net.
Times race_fits(const BenchContext& context, int64_t rows);
Times race_unet(const BenchContext& context, int64_t side);
/// The bytes of that U-Net's Adam state on the fullest rank, sharded and replicated.
Times weigh_optimizer(const BenchContext& context);

/// The slowest of a few ranks' median times to plan a halo, on meshes of 65,536 ranks.
double time_halo_planning();

}  // namespace shardtensor::tools
