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
    return converted_to(
        reshard_if_needed(rows, SpecBuilder(resolved_spec(rows)).unshard(1, Shard(0)).spec()),
        inexact_dtype(rows.dtype()));
  }

  std::vector<ShardTensor> operands;
  OperatorCall call;
  DType dtype;
};

double checked_radius(double radius) {
  if (!(radius >= 0)) throw_invalid_argument("the radius is %g, and has to be 0 or more", radius);
  return radius;
}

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
  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }
  int residual_count() const override { return 2; }

  Tensors vjp(const BackwardContext& context) const override {
    const PairList pairs(context.inputs, context.outputs);
    const ShardTensor terms =
        pairs.offsets * unsqueeze(flatten(pairs.over_distance(context.gradient())), 1);
    return context.for_each_wanted([&](int input) {
      return index_add(zeros(context.inputs[input].spec(), terms.dtype()), 0, pairs.rows[input],
                       input == 0 ? -terms : terms);
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    const PairList pairs(context.inputs, context.outputs);
    const Tensors of_offsets = sum_over_tangents(context, [&](int input) {
      const ShardTensor moves = index_select(context.tangents[input], 0, pairs.rows[input]);
      return input == 0 ? -moves : moves;
    });
    return {pairs.over_distance(
        reshape(dot(pairs.offsets, of_offsets[0], 1), context.outputs[0].shape()))};
  }

 private:
  struct PairList {
    PairList(Inputs inputs, Inputs outputs)
        : has_zero_gradient((outputs[0] == 0) | (outputs[1] < 0)),
          distances(converted_to(outputs[0], at_least_single(outputs[0].dtype()))) {
      rows[0] = flatten(outputs[1]);
      rows[1] = outputs[2].defined() ? outputs[2]
                                     : floor_divide(arange(rows[0].spec()), outputs[1].shape()[1]);
      offsets = index_select(inputs[1], 0, rows[1]) -
                converted_to(index_select(inputs[0], 0, rows[0]), distances.dtype());
    }

    ShardTensor over_distance(const ShardTensor& x) const {
      return where(has_zero_gradient, 0, x / where(has_zero_gradient, 1, distances));
    }

    // This is true for a pair that coincides, or is missing.
    ShardTensor has_zero_gradient;
    ShardTensor distances;
    // For each pair, these give its row among the points and among the queries.
    std::array<ShardTensor, 2> rows;
    // For each pair, this is the query minus the point.
    ShardTensor offsets;
  };
};

class NearestNeighbors final : public NeighborSearch {
 public:
  NearestNeighbors(int64_t k, double radius, DType dtype) : k_(k), radius_(radius), dtype_(dtype) {}

  uint64_t hash() const override { return hash_of("NearestNeighbors", k_, radius_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& among = inputs[0];
    const ShardTensor& from = inputs[1];
    const CloudSearch search(among, from, k_, radius_, among.mesh().state().cpu_members());

    const ShardSpec spec = SpecBuilder(from.spec()).resize(1, k_).spec();
    const Tensor indices = Tensor::empty(spec.local_box().shape, DType::kInt64);
    const Tensor distances = Tensor::empty(indices.shape(), DType::kFloat64);
    auto* index = indices.elements<int64_t>();
    auto* distance = distances.elements<double>();
    search.run([&](int64_t /*first*/, const NeighborLists& found) {
      for (int64_t query = 0; query + 1 < std::ssize(found.starts); ++query) {
        const std::span<const Neighbor> nearest = found.of(query);
        for (int64_t place = 0; place < k_; ++place) {
          const bool is_found = place < std::ssize(nearest);
          *index++ = is_found ? nearest[place].index : -1;
          *distance++ = is_found ? std::sqrt(nearest[place].squared) : HUGE_VAL;
        }
      }
    });
    return {from_host(spec, dtype_, distances), from_host(spec, DType::kInt64, indices), {}};
  }

 private:
  int64_t k_;
  double radius_;
  DType dtype_;
};

class NeighborsInRadius final : public NeighborSearch {
 public:
  NeighborsInRadius(int64_t most, double radius, DType dtype)
      : most_(most), radius_(radius), dtype_(dtype) {}

  uint64_t hash() const override { return hash_of("NeighborsInRadius", most_, radius_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& among = inputs[0];
    const ShardTensor& from = inputs[1];
    const CloudSearch search(among, from, most_, radius_,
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
    const auto list_of = [&](const auto& values, DType dtype) {
      return from_host(spec, dtype, from_vector(values, {values.size()}));
    };
    return {list_of(distances, dtype_), list_of(point_indices, DType::kInt64),
            list_of(query_indices, DType::kInt64)};
  }

 private:
  int64_t most_;
  double radius_;
  DType dtype_;
};

}  // namespace

Neighbors knn(const Operand& points, const Operand& queries, int64_t k, const KnnOptions& options) {
  const SearchOperands checked("knn", points, queries);
  if (const int64_t count = checked.operands[0].shape()[0]; k < 1 || k > count)
    throw_invalid_argument("k is %d, and has to be from 1 to the number of points, %d", k, count);
  const double radius = checked_radius(options.radius.value_or(HUGE_VAL));
  const Tensors found = dispatch_all(NearestNeighbors(k, radius, checked.dtype),
                                     std::array{checked.in_rows(0), checked.in_rows(1)});
  return {found[1], found[0]};
}

NeighborPairs radius_search(const Operand& points, const Operand& queries, double radius,
                            const RadiusSearchOptions& options) {
  const SearchOperands checked("radius_search", points, queries);
  const int64_t most = options.max_points.value_or(INT64_MAX);
  if (most < 1) throw_invalid_argument("max_points is %d, and has to be at least 1", most);
  const NeighborsInRadius search(most, checked_radius(radius), checked.dtype);
  const Tensors found = dispatch_all(search, std::array{checked.in_rows(0), checked.in_rows(1)});
  return {found[2], found[1], found[0]};
}

}  // namespace shardtensor
