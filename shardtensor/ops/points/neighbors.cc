#include "shardtensor/ops/neighbors.h"

#include <cmath>
#include <numeric>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/points/cloud_search.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// The points and queries of one public call, with only their rows sharded.
struct Clouds {
  Clouds(const char* name, const Operand& given_points, const Operand& given_queries)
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
        placed_as(rows, SpecBuilder(resolved_spec(rows)).unshard(1, Shard(0)).spec()),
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

// Without `query_indices`, each query has a row of the others.
void record_distances(const ShardTensor& distances, const ShardTensor& points,
                      const ShardTensor& queries, const ShardTensor& point_indices,
                      const ShardTensor& query_indices) {
  record_all(
      operation(), {&distances, 1}, std::array{points, queries},
      std::array{points, queries, point_indices, query_indices, distances},
      [](const BackwardContext& from) {
        const std::vector<ShardTensor>& saved = from.saved;
        const ShardTensor to_points = flatten(saved[2]);
        const ShardTensor to_queries =
            saved[3].defined() ? saved[3]
                               : floor_divide(arange(to_points.spec()), saved[2].shape()[1]);
        const DType working = at_least_single(saved[4].dtype());
        const ShardTensor factors = where((saved[4] == 0) | (saved[2] < 0), 0,
                                          from.gradient() / converted_to(saved[4], working));
        const ShardTensor near = converted_to(index_select(saved[0], 0, to_points), working);
        const ShardTensor pulls =
            (index_select(saved[1], 0, to_queries) - near) * unsqueeze(flatten(factors), 1);
        std::vector<ShardTensor> gradients(2);
        if (from.wants(0))
          gradients[0] = index_add(zeros(saved[0].spec(), pulls.dtype()), 0, to_points, -pulls);
        if (from.wants(1))
          gradients[1] = index_add(zeros(saved[1].spec(), pulls.dtype()), 0, to_queries, pulls);
        return gradients;
      });
}

}  // namespace

Neighbors knn(const Operand& points, const Operand& queries, int64_t k, const KnnOptions& options) {
  const Clouds clouds("knn", points, queries);
  if (const int64_t count = clouds.operands[0].shape()[0]; k < 1 || k > count)
    throw_invalid_argument("k is %d, and has to be from 1 to the number of points, %d", k, count);
  const double radius = checked_radius(options.radius.value_or(HUGE_VAL));
  const ShardTensor among = clouds.in_rows(0);
  const ShardTensor from = clouds.in_rows(1);
  const CloudSearch search(among, from, k, radius, among.mesh().state().host_members());

  const ShardSpec spec = SpecBuilder(from.spec()).resize(1, k).spec();
  const Tensor indices = Tensor::empty(spec.local_box().shape, DType::kInt64);
  const Tensor distances = Tensor::empty(indices.shape(), DType::kFloat64);
  auto* index = indices.elements<int64_t>();
  auto* distance = distances.elements<double>();
  search.run([&](int64_t /*first*/, const Found& found) {
    for (int64_t query = 0; query + 1 < std::ssize(found.starts); ++query) {
      const std::span<const Neighbor> nearest = found.of(query);
      for (int64_t place = 0; place < k; ++place) {
        const bool is_found = place < std::ssize(nearest);
        *index++ = is_found ? nearest[place].index : -1;
        *distance++ = is_found ? std::sqrt(nearest[place].squared) : HUGE_VAL;
      }
    }
  });
  Neighbors result = {from_host(spec, DType::kInt64, indices),
                      from_host(spec, clouds.dtype, distances)};
  record_distances(result.distances, among, from, result.indices, {});
  return result;
}

NeighborPairs radius_search(const Operand& points, const Operand& queries, double radius,
                            const RadiusSearchOptions& options) {
  const Clouds clouds("radius_search", points, queries);
  const int64_t most = options.max_points.value_or(INT64_MAX);
  if (most < 1) throw_invalid_argument("max_points is %d, and has to be at least 1", most);
  checked_radius(radius);
  const ShardTensor among = clouds.in_rows(0);
  const ShardTensor from = clouds.in_rows(1);
  const CloudSearch search(among, from, most, radius,
                           &among.mesh().state().require_metadata_group(operation()));

  std::vector<int64_t> query_indices;
  std::vector<int64_t> point_indices;
  std::vector<double> distances;
  const int64_t offset = from.local_box().offset[0];
  search.run([&](int64_t first, const Found& found) {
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
  NeighborPairs result = {list_of(query_indices, DType::kInt64),
                          list_of(point_indices, DType::kInt64), list_of(distances, clouds.dtype)};
  record_distances(result.distances, among, from, result.point_indices, result.query_indices);
  return result;
}

}  // namespace shardtensor
