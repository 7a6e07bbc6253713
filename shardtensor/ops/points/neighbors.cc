#include "shardtensor/ops/neighbors.h"

#include <cmath>
#include <numeric>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/points/cloud_search.h"
#include "shardtensor/ops/points/coordinates.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// These are the points and queries of one public call, with only their rows sharded.
struct SearchOperands {
  SearchOperands(const char* name, const Operand& given_points, const Operand& given_queries)
      : operands(on_one_mesh(name, Operands{given_points, given_queries})),
        call(name, operands),
        dtype(real_result_type(operands)) {
    if (operands[0].ndim() != 2 || operands[1].ndim() != 2 || operands[0].shape()[1] == 0 ||
        operands[0].shape()[1] != operands[1].shape()[1])
      throw_invalid_argument(
          "the points and the queries have to be [count, coordinates], with the same coordinates, "
          "at least one");
  }

  ShardTensor in_rows(int operand) const {
    const ShardTensor& rows = operands[operand];
    return converted_to(reshard_if_needed(rows, whole_points_spec(rows)),
                        inexact_dtype(rows.dtype()));
  }

  SearchLimits limits(int64_t most, double radius, const std::vector<double>& box) const {
    if (!(radius >= 0)) throw_invalid_argument("the radius is %g, and has to be 0 or more", radius);
    std::vector<double> periods = per_coordinate("box", box, operands[0].shape()[1], 0.0);
    for (double& period : periods) {
      if (!(period >= 0 && period <= kLargestCoordinate))
        throw_invalid_argument(
            "the box has the side %g; it has to be positive and at most %g, or 0 for a coordinate "
            "that is not periodic",
            period, kLargestCoordinate);
      if (period == 0) period = HUGE_VAL;
    }
    if (std::ranges::min(periods) == HUGE_VAL) periods.clear();
    return {most, radius, std::move(periods)};
  }

  std::vector<ShardTensor> operands;
  OperatorCall call;
  DType dtype;
};

ShardTensor from_host(const ShardSpec& spec, DType dtype, const Tensor& values) {
  return from_part(spec, dtype, [&] {
    return values.device() == spec.mesh().device() ? values : values.to(spec.mesh().device());
  });
}

// The inputs of this primitive are the points and the queries. It returns the distances of the
// pairs that it finds, their points, and their queries unless each query has a row of the other
// two.
class NeighborSearch : public Primitive {
 public:
  NeighborSearch(SearchLimits search_limits, DType distance_dtype)
      : limits(std::move(search_limits)), dtype(distance_dtype) {}

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }
  int residual_count() const override { return 2; }

  Tensors vjp(const BackwardContext& context) const override {
    const PairList pairs(context.inputs, context.outputs, limits.periods);
    const ShardTensor terms =
        pairs.offsets * unsqueeze(flatten(pairs.over_distance(context.gradient())), 1);
    return context.for_each_wanted([&](int input) {
      return index_add(zeros(context.inputs[input].spec(), terms.dtype()), 0, pairs.rows[input],
                       input == 0 ? -terms : terms);
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    const PairList pairs(context.inputs, context.outputs, limits.periods);
    const Tensors of_offsets = sum_over_tangents(context, [&](int input) {
      const ShardTensor moves = index_select(context.tangents[input], 0, pairs.rows[input]);
      return input == 0 ? -moves : moves;
    });
    return {pairs.over_distance(
        reshape(dot(pairs.offsets, of_offsets[0], 1), context.outputs[0].shape()))};
  }

  SearchLimits limits;
  DType dtype;

 private:
  struct PairList {
    PairList(Inputs inputs, Inputs outputs, const std::vector<double>& periods)
        : has_zero_gradient((outputs[0] == 0) | (outputs[1] < 0)),
          distances(converted_to(outputs[0], at_least_single(outputs[0].dtype()))) {
      rows[0] = flatten(outputs[1]);
      rows[1] = outputs[2].defined() ? outputs[2]
                                     : floor_divide(arange(rows[0].spec()), outputs[1].shape()[1]);
      offsets = index_select(inputs[1], 0, rows[1]) -
                converted_to(index_select(inputs[0], 0, rows[0]), distances.dtype());
      if (periods.empty()) return;
      const ShardTensor sides = on_mesh(
          operation(), from_vector(periods, {periods.size()}).to(offsets.device()), offsets.mesh());
      const ShardTensor shifts = round(offsets.detach() / sides) * where(isfinite(sides), sides, 0);
      offsets = converted_to(offsets - shifts, offsets.dtype());
    }

    ShardTensor over_distance(const ShardTensor& x) const {
      return where(has_zero_gradient, 0, x / where(has_zero_gradient, 1, distances));
    }

    // This is true for a pair that coincides, or is missing.
    ShardTensor has_zero_gradient;
    ShardTensor distances;
    // For each pair, these give its row among the points and among the queries.
    std::array<ShardTensor, 2> rows;
    // For each pair, this is the query minus the nearest image of the point.
    ShardTensor offsets;
  };
};

class NearestNeighbors final : public NeighborSearch {
 public:
  using NeighborSearch::NeighborSearch;

  uint64_t hash() const override { return hash_of("NearestNeighbors", limits); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& among = inputs[0];
    const ShardTensor& from = inputs[1];
    const CloudSearch search(among, from, limits, among.mesh().state().cpu_members());

    const ShardSpec spec = SpecBuilder(from.spec()).resize(1, limits.most).spec();
    const Tensor indices = Tensor::empty(spec.local_box().shape, DType::kInt64);
    const Tensor distances = Tensor::empty(indices.shape(), DType::kFloat64);
    auto* index = indices.elements<int64_t>();
    auto* distance = distances.elements<double>();
    search.run([&](int64_t /*first*/, const NeighborLists& found) {
      for (int64_t query = 0; query + 1 < std::ssize(found.starts); ++query) {
        const std::span<const Neighbor> nearest = found.of(query);
        for (int64_t place = 0; place < limits.most; ++place) {
          const bool is_found = place < std::ssize(nearest);
          *index++ = is_found ? nearest[place].index : -1;
          *distance++ = is_found ? std::sqrt(nearest[place].squared) : HUGE_VAL;
        }
      }
    });
    return {from_host(spec, dtype, distances), from_host(spec, DType::kInt64, indices), {}};
  }
};

class NeighborsInRadius final : public NeighborSearch {
 public:
  using NeighborSearch::NeighborSearch;

  uint64_t hash() const override { return hash_of("NeighborsInRadius", limits); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& among = inputs[0];
    const ShardTensor& from = inputs[1];
    const CloudSearch search(among, from, limits,
                             &among.mesh().state().require_metadata_group(operation()));

    std::vector<int64_t> query_indices;
    std::vector<int64_t> point_indices;
    std::vector<double> distances;
    const int64_t offset = from.local_box().offset[0];
    search.run([&](int64_t first, const NeighborLists& found) {
      for (int64_t query = 0; query + 1 < std::ssize(found.starts); ++query) {
        for (const Neighbor& neighbor : found.of(query)) {
          query_indices.push_back(offset + first + query);
          point_indices.push_back(neighbor.index);
          distances.push_back(std::sqrt(neighbor.squared));
        }
      }
    });
    const std::vector<int64_t> counts = gather_by_piece(from.spec(), 0, std::ssize(distances));
    const ShardSpec spec =
        SpecBuilder(from.spec()).remove(1).resize(0, starts_of(counts).back(), counts).spec();
    const auto list_of = [&](const auto& values, DType its_dtype) {
      return from_host(spec, its_dtype, from_vector(values, {values.size()}));
    };
    return {list_of(distances, dtype), list_of(point_indices, DType::kInt64),
            list_of(query_indices, DType::kInt64)};
  }
};

}  // namespace

Neighbors knn(const Operand& points, const Operand& queries, int64_t k, const KnnOptions& options) {
  const SearchOperands checked("knn", points, queries);
  if (const int64_t count = checked.operands[0].shape()[0]; k < 1 || k > count)
    throw_invalid_argument("k is %d, and has to be from 1 to the number of points, %d", k, count);
  const NearestNeighbors search(checked.limits(k, options.radius.value_or(HUGE_VAL), options.box),
                                checked.dtype);
  const Tensors found = dispatch_all(search, std::array{checked.in_rows(0), checked.in_rows(1)});
  return {found[1], found[0]};
}

NeighborPairs radius_search(const Operand& points, const Operand& queries, double radius,
                            const RadiusSearchOptions& options) {
  const SearchOperands checked("radius_search", points, queries);
  const int64_t most = options.max_points.value_or(INT64_MAX);
  if (most < 1) throw_invalid_argument("max_points is %d, and has to be at least 1", most);
  const NeighborsInRadius search(checked.limits(most, radius, options.box), checked.dtype);
  const Tensors found = dispatch_all(search, std::array{checked.in_rows(0), checked.in_rows(1)});
  return {found[2], found[1], found[0]};
}

}  // namespace shardtensor
