#include <mpi.h>
#include <shardtensor/shardtensor.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "shardtensor/base/memory/shared_file.h"
#include "shardtensor/build_options.h"
#include "tools/bench/cases.h"

// These come last, since newer Gloo headers use the types of <cstdint> without including it.
#if SHARDTENSOR_WITH_GLOO
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/math.h>
#endif

namespace shardtensor::tools {
namespace {

// The values are small whole numbers, so that sums are exact.
float term(int64_t row, int64_t column, int rank) {
  return static_cast<float>((row * 31 + column * 7 + rank) % 1009);
}

int moves_per_round(int64_t side) {
  return static_cast<int>(std::clamp<int64_t>((1 << 22) / (side * side), 1, 200));
}

internal::Mapping private_memory(int64_t bytes) {
  internal::Mapping memory = internal::reserve_addresses(bytes);
  if (memory == nullptr || mprotect(memory.get(), bytes, PROT_READ | PROT_WRITE) != 0)
    throw std::bad_alloc();
  madvise(memory.get(), bytes, MADV_HUGEPAGE);
  return memory;
}

// The baselines get what an expert would give them: buffers made once, on huge pages like ours.
class MoveCase {
 public:
  MoveCase(const BenchContext& context, MoveKind kind, int64_t side, Input input)
      : context_(context),
        kind_(kind),
        side_(side),
        ranks_(context.mpi_mesh.size()),
        part_(side / ranks_),
        from_(kind == MoveKind::kPToR || kind == MoveKind::kPToS0 ? Partial() : Shard(0)),
        to_(kind == MoveKind::kS0ToS1  ? Shard(1)
            : kind == MoveKind::kPToS0 ? Shard(0)
                                       : Replicate()),
        target_(ShardSpec(context.mpi_mesh, {side, side}, {to_}).local_box()) {
    const Box source = ShardSpec(context.mpi_mesh, {side, side}, {from_}).local_box();
    const int rank = from_.is_partial() ? context.mpi_mesh.world().rank() : 0;
    if (input == Input::kBorrowed)
      private_ = private_memory(source.shape.numel() * int64_t{sizeof(float)});
    input_ = private_ != nullptr ? borrow(reinterpret_cast<float*>(private_.get()), source.shape)
                                 : Tensor::empty(source.shape, DType::kFloat32);
    for (int64_t row = 0; row < source.shape[0]; ++row) {
      float* values = input_.data<float>() + row * side;
      for (int64_t x = 0; x < side; ++x) values[x] = term(source.offset[0] + row, x, rank);
    }
    if (kind == MoveKind::kS0ToS1) packed_ = Tensor::zeros(source.shape, DType::kFloat32);
  }

  Variant ours(const char* name, const DeviceMesh& mesh) const {
    const ShardTensor x = from_local(input_, mesh, {from_}, {side_, side_});
    const auto result = std::make_shared<ShardTensor>();
    return {name,
            [this, x, result] {
              *result = ShardTensor();
              *result = x.redistribute({to_});
            },
            [this, result] { return is_right(result->local()); }};
  }

  Variant plain(const char* name, void (MoveCase::*move)(float*) const) const {
    const Tensor output = Tensor::zeros(target_.shape, DType::kFloat32);
    return {name, [this, move, output] { (this->*move)(output.data<float>()); },
            [this, output] { return is_right(output); }};
  }

  std::vector<Variant> against_mpi() const {
    return {ours(kOursMpi, context_.mpi_mesh), plain(kPlainMpi, &MoveCase::with_mpi),
            ours(kOursGloo, context_.gloo_mesh)};
  }

  Variant floor() const {
    const Tensor from = Tensor::zeros(target_.shape, DType::kFloat32);
    const Tensor to = Tensor::zeros(target_.shape, DType::kFloat32);
    from.fill(1);
    return {kFloor, [=] { std::memcpy(to.raw_data(), from.raw_data(), to.storage_bytes()); },
            [=] { return to.to_vector<float>() == from.to_vector<float>(); }};
  }

  void with_mpi(float* output) const {
    const auto* input = input_.data<float>();
    const auto shard = static_cast<int>(part_ * side_);
    switch (kind_) {
      case MoveKind::kS0ToS1:
        MPI_Alltoall(pack(), shard / ranks_, MPI_FLOAT, output, shard / ranks_, MPI_FLOAT,
                     MPI_COMM_WORLD);
        break;
      case MoveKind::kS0ToR:
        MPI_Allgather(input, shard, MPI_FLOAT, output, shard, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case MoveKind::kPToR:
        MPI_Allreduce(input, output, shard * ranks_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case MoveKind::kPToS0:
        MPI_Reduce_scatter_block(input, output, shard, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    }
  }

#if SHARDTENSOR_WITH_GLOO
  // Gloo has no reduce-scatter of this kind.
  void with_gloo(float* output) const {
    const auto with_buffers = [&]<typename Options>(Options options, float* input) {
      options.setInput(input, input_.numel());
      options.setOutput(output, target_.shape.numel());
      return options;
    };
    const std::shared_ptr<gloo::Context>& context = context_.plain_gloo;
    if (kind_ == MoveKind::kS0ToS1) {
      auto options = with_buffers(gloo::AlltoallOptions(context), pack());
      gloo::alltoall(options);
    } else if (kind_ == MoveKind::kS0ToR) {
      auto options = with_buffers(gloo::AllgatherOptions(context), input_.data<float>());
      gloo::allgather(options);
    } else {
      auto options = with_buffers(gloo::AllreduceOptions(context), input_.data<float>());
      options.setReduceFunction(add);
      gloo::allreduce(options);
    }
  }
#endif

 private:
  [[maybe_unused]] static void add(void* sum, const void* a, const void* b, size_t count) {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      static_cast<float*>(sum)[i] =
          static_cast<const float*>(a)[i] + static_cast<const float*>(b)[i];
    }
  }

  // Packs the input into one block of columns for each rank.
  float* pack() const {
    const auto* input = input_.data<float>();
    auto* packed = packed_.data<float>();
    for (int64_t row = 0; row < part_; ++row) {
      for (int64_t rank = 0; rank < ranks_; ++rank) {
        std::memcpy(packed + (rank * part_ + row) * part_, input + row * side_ + rank * part_,
                    part_ * sizeof(float));
      }
    }
    return packed;
  }

  bool is_right(const Tensor& output) const {
    const auto* value = output.data<float>();
    for (int64_t row = 0; row < target_.shape[0]; ++row) {
      for (int64_t column = 0; column < target_.shape[1]; ++column) {
        float expected = 0;
        for (int rank = 0; rank < (from_.is_partial() ? ranks_ : 1); ++rank) {
          expected += term(target_.offset[0] + row, target_.offset[1] + column, rank);
        }
        if (*value++ != expected) return false;
      }
    }
    return true;
  }

  const BenchContext& context_;
  MoveKind kind_;
  int64_t side_;
  int ranks_;
  int64_t part_;
  Placement from_;
  Placement to_;
  Box target_;
  internal::Mapping private_;
  Tensor input_;
  Tensor packed_;
};

}  // namespace

Times time_move(const BenchContext& context, MoveKind kind, int64_t side) {
  const MoveCase move(context, kind, side, Input::kPooled);
  std::vector<Variant> variants = move.against_mpi();
  variants.push_back(move.floor());
#if SHARDTENSOR_WITH_GLOO
  if (kind != MoveKind::kPToS0) variants.push_back(move.plain(kPlainGloo, &MoveCase::with_gloo));
#endif
  return run_benchmark(variants, context.rounds, moves_per_round(side));
}

Times time_move_against_mpi(const BenchContext& context, MoveKind kind, int64_t side, Input input) {
  const int rounds = side > 4096 ? (context.rounds + 2) / 3 : context.rounds;
  return run_benchmark(MoveCase(context, kind, side, input).against_mpi(), rounds,
                       moves_per_round(side));
}

}  // namespace shardtensor::tools
