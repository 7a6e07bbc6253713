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

/// The cases run on these meshes, which have all ranks along one axis. In a build without Gloo,
/// `gloo_mesh` is the MPI mesh and `plain_gloo` is null.
struct BenchContext {
  DeviceMesh mpi_mesh;
  DeviceMesh gloo_mesh;
  std::shared_ptr<gloo::Context> plain_gloo;
  int rounds;
};

enum class MoveKind : uint8_t { kS0ToS1, kS0ToR, kPToR, kPToS0 };
/// Says whether the input is in the library's memory pool, or in memory borrowed from the program.
enum class Input : uint8_t { kPooled, kBorrowed };

/// Times a redistribution of a float32 matrix. The number of ranks has to divide its side.
Times time_move(const BenchContext& context, MoveKind kind, int64_t side);
/// Times a redistribution as `time_move` does, with plain MPI as the only baseline.
Times time_move_against_mpi(const BenchContext& context, MoveKind kind, int64_t side, Input input);

/// Times heat steps on a periodic float64 grid. The number of ranks has to divide its side.
Times time_heat(const BenchContext& context, int64_t side);

/// Times wave steps on a float32 cube. The number of ranks has to divide its side, and leave each
/// rank at least 8 planes.
Times time_wave(const BenchContext& context, int64_t side);

// These time operators on float32 matrices that are sharded by rows. The product's second matrix is
// replicated, and only builds with OpenBLAS have that case.
Times time_add(const BenchContext& context, int64_t side);
Times time_small_operators(const BenchContext& context, int64_t side);
Times time_slice_gradients(const BenchContext& context, int64_t slices);
Times time_scale(const BenchContext& context, int64_t side);
Times time_sum(const BenchContext& context, int64_t side);
Times time_matmul(const BenchContext& context, int64_t side);

/// Times a 3-D complex128 transform. Only builds with FFTW-MPI have this case.
Times time_fft(const BenchContext& context, const Shape& shape);

// These time a 3x3 convolution with its gradients, and attention, on all ranks and on one.
Times time_convolution(const BenchContext& context, int64_t side);
Times time_attention(const BenchContext& context, int64_t tokens);
// These measure the peak tensor memory per rank of the same two operators, in bytes.
Times measure_memory_of_convolution(const BenchContext& context, int64_t side);
Times measure_memory_of_attention(const BenchContext& context, int64_t tokens);

/// Times the search for the neighbours of `count` points, and of an eighth as many.
Times time_knn(const BenchContext& context, int64_t count);

// These time an epoch of FITS over a series, and a training step of a U-Net, on all ranks and on
// one.
Times time_fits(const BenchContext& context, int64_t rows);
Times time_unet(const BenchContext& context, int64_t side);
/// Measures the bytes of the U-Net's Adam state on the fullest rank, both sharded and replicated.
Times measure_memory_of_optimizer(const BenchContext& context);

/// Times the planning of a halo on meshes of 65,536 ranks, and returns the slowest of a few ranks'
/// medians.
double time_halo_planning();

}  // namespace shardtensor::tools
