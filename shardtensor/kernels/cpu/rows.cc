#include <cstring>

#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/base/strided/loop_nest.h"
#include "shardtensor/base/strided/walk.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

// A row shorter than this is not worth a call of memcpy.
constexpr int64_t kLeastRun = 16;

// A pairing matches row i of one tensor with row `rows[i]` of the other.
struct Pairing {
  std::span<const int64_t> rows;
  bool adds;
  Loop<> across;  // This loop steps from row to row.
  Loop<> within;
};

template <typename T>
void pair_rows(const Pairing& pairing, int64_t begin, int64_t end, std::byte* to, std::byte* from) {
  const Loop<> within = pairing.within;
  const bool is_one_run =
      within.extent >= kLeastRun && within.steps[0] == sizeof(T) && within.steps[1] == sizeof(T);
  for (int64_t index = begin; index < end; ++index) {
    const int64_t row = pairing.rows[index];
    std::byte* target = to + (pairing.adds ? row : index) * pairing.across.steps[0];
    std::byte* source = from + (pairing.adds ? index : row) * pairing.across.steps[1];
    const Tile pair = {
        1, within.extent, {target, 0, within.steps[0]}, {source, 0, within.steps[1]}};
    if (pairing.adds) {
      for_each_pair<T, T>(pair,
                          [](T& sum, const T& term) { sum = combined<ReduceOp::kSum>(sum, term); });
    } else if (is_one_run) {
      std::memcpy(target, source, within.extent * sizeof(T));
    } else {
      for_each_pair<T, T>(pair, [](T& element, const T& value) { element = value; });
    }
  }
}

void run(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows,
         bool adds) {
  std::array operands = {out.region(), source.region()};
  Pairing pairing = {
      rows, adds, {0, {operands[0].strides[dim], operands[1].strides[dim]}}, {1, {}}};
  for (Region& operand : operands) operand.shape[dim] = 1;
  const LoopNest<> nest = loop_nest(operands, 0);
  const int inner = nest.count > 0 && nest.loops[0].steps[0] < pairing.across.steps[0] ? 1 : 0;
  if (inner != 0) pairing.within = nest.loops[0];
  Shape extents;
  Shape to_steps;
  Shape from_steps;
  for (int loop = nest.count - 1; loop >= inner; --loop) {
    extents.push_back(nest.loops[loop].extent);
    to_steps.push_back(nest.loops[loop].steps[0]);
    from_steps.push_back(nest.loops[loop].steps[1]);
  }
  const auto loop = dispatch_element(out.dtype(), []<typename T>(T) { return &pair_rows<T>; });
  // Sums run on one thread, since two of them may go to the same row.
  parallel_for(std::ssize(rows), adds ? 0 : out.numel(), [&](int64_t begin, int64_t end) {
    Shape index = Shape::filled(extents.size(), 0);
    do {
      loop(pairing, begin, end, operands[0].data + dot(index, to_steps),
           operands[1].data + dot(index, from_steps));
    } while (advance(index, extents));
  });
}

}  // namespace

void take_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  run(out, source, dim, rows, /*adds=*/false);
}

void add_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  run(out, source, dim, rows, /*adds=*/true);
}

}  // namespace shardtensor::internal::cpu
