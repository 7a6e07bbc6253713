// These tests move random tensors between random specs, and reassemble the result with plain loops.

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/world_state.h"
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

std::optional<ReduceOp> reduction_of(const Arrangement& side) {
  const auto found = std::ranges::find_if(side.placements, &Placement::is_partial);
  return found == side.placements.end() ? std::nullopt : std::optional(found->op());
}

// Returns a rank's row-major place among the axes of one kind, and how many places there are.
std::pair<int64_t, int64_t> place_among(const Arrangement& side, int index,
                                        bool (Placement::*kind)() const) {
  int64_t place = 0;
  int64_t count = 1;
  for (int axis = 0; axis < side.grid.size(); ++axis) {
    if (!(side.placements[axis].*kind)()) continue;
    place = place * side.grid[axis] + side.coordinate_at(index)[axis];
    count *= side.grid[axis];
  }
  return {place, count};
}

// Represents a tensor as terms that are small enough for every dtype to reduce exactly.
class Terms {
 public:
  Terms(const Arrangement& source, DType dtype)
      : op_(reduction_of(source).value_or(ReduceOp::kMax)),
        count_(place_among(source, 0, &Placement::is_partial).second),
        is_bool_(dtype == DType::kBool) {}

  int64_t term(int64_t which, int64_t position) const {
    const int64_t noise = (position * 7919 + which * 104729 + position / 101) % 10007;
    if (is_bool_)
      return (noise % (count_ + 1) == 0) == (op_ == ReduceOp::kSum || op_ == ReduceOp::kMax);
    if (op_ == ReduceOp::kSum) return noise % (which == 0 ? 64 : 8);
    if (op_ != ReduceOp::kProduct) return noise % 101;
    if (which == 0) return noise % 15;
    return which == position % count_ || which == position / 3 % count_ ? 2 : 1;
  }

  int64_t value(int64_t position) const {
    int64_t result = term(0, position);
    for (int64_t which = 1; which < count_; ++which)
      result = fold(op_, result, term(which, position));
    return result;
  }

  int64_t fold(ReduceOp op, int64_t a, int64_t b) const {
    return is_bool_ ? std::min<int64_t>(apply_op(op, a, b), 1) : apply_op(op, a, b);
  }

 private:
  ReduceOp op_;
  int64_t count_;
  bool is_bool_;
};

// Every replica of the target, with its terms reduced, has to be the whole value.
void check_result(const World& world, const Arrangement& target, const Terms& terms,
                  const std::vector<int64_t>& own) {
  const std::vector<std::string> parts = internal::gather_texts(
      world.state().control(), "test",
      {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(int64_t)});
  if (world.rank() != 0) return;
  std::map<int64_t, std::vector<int64_t>> replicas;
  for (int index = 0; index < std::ssize(target.ranks); ++index) {
    std::vector<int64_t>& whole =
        replicas[place_among(target, index, &Placement::is_replicate).first];
    whole.resize(target.shape.numel());
    const bool is_first = place_among(target, index, &Placement::is_partial).first == 0;
    const ReduceOp op = reduction_of(target).value_or(ReduceOp::kSum);
    const char* next = parts[target.ranks[index]].data();
    for_each_index(target.box_at(index), [&](const Index& at) {
      int64_t value = 0;
      std::memcpy(&value, std::exchange(next, next + sizeof value), sizeof value);
      int64_t& element = whole[position_of(at, target.shape)];
      element = is_first ? value : terms.fold(op, element, value);
    });
  }
  std::vector<int64_t> expected(target.shape.numel());
  for (int64_t i = 0; i < std::ssize(expected); ++i) expected[i] = terms.value(i);
  for (const auto& [place, whole] : replicas) EXPECT_EQ(whole, expected);
}

int64_t elements_lacking(const Arrangement& source, const Arrangement& target, int rank) {
  if (target.index_of(rank) < 0) return 0;
  const Box needed = target.box_at(target.index_of(rank));
  if (source.index_of(rank) < 0) return needed.shape.numel();
  const Box held = source.box_at(source.index_of(rank));
  int64_t both = 1;
  for (int dim = 0; dim < held.shape.size(); ++dim) {
    const int64_t stop =
        std::min(held.offset[dim] + held.shape[dim], needed.offset[dim] + needed.shape[dim]);
    both *= std::max<int64_t>(stop - std::max(held.offset[dim], needed.offset[dim]), 0);
  }
  return needed.shape.numel() - both;
}

Shape random_shape(Random& random) {
  // This shape is large enough to be chunked, and for replicas to share a reduction.
  if (random.chance(6))
    return {random.between(150, 400), random.between(1, 3), random.between(150, 300)};
  if (random.chance(10)) return {random.between(40, 130), random.between(40, 130)};
  Shape shape;
  for (int dims = random.chance(5) ? 0 : random.between(1, 4); dims > 0; --dims) {
    shape.push_back(random.chance(3) ? 0 : random.between(1, 9));
  }
  return shape;
}

void try_move(World& world, uint64_t seed) {
  Random random(seed);
  const Shape shape = random_shape(random);
  const DType dtype = all_dtypes()[seed % internal::kDTypeCount];
  Arrangement source = Arrangement::random_mesh(random, world.size());
  const bool is_cross_mesh = random.chance(35);
  Arrangement target = is_cross_mesh ? Arrangement::random_mesh(random, world.size()) : source;
  source.place_at_random(random, shape, random.chance(50));
  target.place_at_random(random, shape, random.chance(30));
  const DeviceMesh mesh = source.mesh(world, backend());
  const ShardSpec from = source.spec(mesh);
  // A move may also change the backend.
  const Backend other = random.chance(30) ? Backend::kGloo : backend();
  const ShardSpec to = target.spec(is_cross_mesh ? target.mesh(world, other) : mesh);
  set_context("seed " + std::to_string(seed) + ": " + to_string(dtype) + " " + to_string(from) +
              " to " + to_string(to));

  const Terms terms(source, dtype);
  const int imaginary = reduction_of(source) == ReduceOp::kProduct ? 0 : 2;
  Tensor local = Tensor::empty({0}, dtype);
  if (const int index = source.index_of(world.rank()); index >= 0) {
    const int64_t which = place_among(source, index, &Placement::is_partial).first;
    std::vector<int64_t> values;
    for_each_index(source.box_at(index), [&](const Index& at) {
      values.push_back(terms.term(which, position_of(at, shape)));
    });
    local = moved_to(mesh.device(), tensor_of(values, source.box_at(index).shape, dtype,
                                              (seed + index) % 3 == 0, imaginary));
  }
  const ShardTensor x =
      seed % 2 == 0 ? from_local(local, from) : from_local(local, mesh, source.placements);
  EXPECT_EQ(x.spec(), from);

  const int64_t received = world.traffic().bytes_received;
  const ShardTensor y = x.redistribute(to);
  if (!reduction_of(source) && !reduction_of(target)) {
    const int64_t fetched = world.traffic().bytes_received - received;
    const int64_t whole_bytes = shape.numel() * item_size(dtype);
    // On more than 8 ranks, a small tensor may be gathered whole.
    if (world.size() <= 8 || whole_bytes > (128 << 10) || is_cross_mesh) {
      EXPECT_EQ(fetched, elements_lacking(source, target, world.rank()) * item_size(dtype));
    } else {
      EXPECT(fetched <= whole_bytes);
    }
  }
  const int index = target.index_of(world.rank());
  if (index >= 0) EXPECT_EQ(y.local_box(), target.box_at(index));
  // The 1 of a complex product has no imaginary part.
  const bool has_ones = reduction_of(target) == ReduceOp::kProduct && imaginary != 0 &&
                        internal::kind_of(dtype) == internal::Kind::kComplex;
  check_result(world, target, terms,
               values_of(has_ones ? y.local().astype(DType::kFloat64) : y.local(), imaginary));
}

TEST_CASE("random moves match a single-process reference", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const int trials = backend() == Backend::kNccl                   ? nccl_trials()
                       : world.size() >= 4 && !are_ranks_processes() ? 450
                                                                     : 150;
    for (int trial = 0; trial < trials; ++trial) try_move(world, world.size() * 1000 + trial);
  });
}

TEST_CASE("random moves among more ranks than talk directly match the reference", "[devices]") {
  on_ranks({12}, [](World& world) {
    for (int trial = 0; trial < (backend() == Backend::kNccl ? 30 : 200); ++trial)
      try_move(world, 12000 + trial);
  });
}

}  // namespace
}  // namespace shardtensor::test
