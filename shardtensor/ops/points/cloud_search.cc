#include "shardtensor/ops/points/cloud_search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// This limit keeps a squared distance finite.
constexpr double kLargestCoordinate = 1e150;
// A rank is asked at most about this many queries at once, though all ranks may ask it.
constexpr int64_t kQueriesPerRound = 1 << 20;
constexpr int64_t kLeastOwnQueriesPerRound = 1 << 12;

// Returns the least and then the greatest of each column. NaN wins, and no rows give an inverted
// box.
std::vector<double> bounds_of(const Tensor& rows, int64_t dims) {
  std::vector<double> bounds;
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    const Tensor totals = fresh_totals(op, {1, dims}, DType::kFloat64, rows.device());
    reduce_into(op, totals, rows);
    std::ranges::copy(totals.to_vector<double>(), std::back_inserter(bounds));
  }
  return bounds;
}

void check_bounds(const char* what, int rank, const double* bounds, int64_t dims) {
  for (int64_t entry = 0; entry < 2 * dims; ++entry) {
    if (!((entry < dims ? -bounds[entry] : bounds[entry]) <= kLargestCoordinate)) {
      throw_invalid_argument(
          "rank %d has a %s with the coordinate %g; they have to be finite, and within %g of 0",
          rank, what, bounds[entry], kLargestCoordinate);
    }
  }
}

// Returns the largest square whose root rounds to at most `radius`, since a point whose distance
// rounds to the radius is within it.
double largest_square_within(double radius) {
  double square = radius * radius;
  while (square < HUGE_VAL && std::sqrt(std::nextafter(square, HUGE_VAL)) <= radius)
    square = std::nextafter(square, HUGE_VAL);
  return square;
}

Starts picked(const std::vector<int64_t>& values, const Starts& places) {
  Starts some;
  for (const int64_t place : places) some.push_back(values[place]);
  return some;
}

// Answer i is for the query `asked[i]`.
NeighborLists merged(const NeighborLists& known, const std::vector<int64_t>& asked,
                     const NeighborLists& answers, int64_t most) {
  const int64_t queries = std::ssize(known.starts) - 1;
  std::vector<int64_t> counts(queries);
  for (const int64_t query : asked) ++counts[query];
  const Starts starts = starts_of(counts);
  Starts next = starts;
  std::vector<int64_t> by_query(asked.size());
  for (int64_t answer = 0; answer < std::ssize(asked); ++answer)
    by_query[next[asked[answer]]++] = answer;

  NeighborLists all;
  all.starts.reserve(queries + 1);
  all.neighbors.reserve(known.neighbors.size() + answers.neighbors.size());
  std::vector<Neighbor> earlier;
  for (int64_t query = 0; query < queries; ++query) {
    std::vector<Neighbor>& list = all.neighbors;
    const int64_t begin = all.starts.back();
    list.insert(list.end(), known.of(query).begin(), known.of(query).end());
    for (int64_t at = starts[query]; at < starts[query + 1]; ++at) {
      const std::span<const Neighbor> more = answers.of(by_query[at]);
      earlier.assign(list.begin() + begin, list.end());
      list.resize(list.size() + more.size());
      std::merge(earlier.begin(), earlier.end(), more.begin(), more.end(), list.begin() + begin);
      list.resize(begin + std::min(std::ssize(list) - begin, most));
    }
    all.starts.push_back(std::ssize(list));
  }
  return all;
}

}  // namespace

CloudSearch::CloudSearch(const ShardTensor& points, const ShardTensor& queries, int64_t most,
                         double radius, ProcessGroup* group)
    : points_(points),
      queries_(queries),
      dims_(points.shape()[1]),
      most_(most),
      squared_radius_(largest_square_within(radius)) {
  const MeshState& mesh = points.mesh().state();
  const Layout& layout = points.spec().layout();
  if (layout.pieces(0) > 1)
    permit_communication([] { return "send queries to the ranks of the points"; });
  if (group == nullptr) return;
  std::vector<double> own = bounds_of(points.local(), dims_);
  std::ranges::copy(bounds_of(queries.local(), dims_), std::back_inserter(own));
  const size_t record_bytes = own.size() * sizeof(double);
  const std::string records = gather_records(
      *group, operation(), {reinterpret_cast<const char*>(own.data()), record_bytes});
  bounds_.resize(layout.pieces(0) * 2 * dims_);
  for (int member = 0; member < group->size(); ++member) {
    const int rank = group->ranks()[member];
    const std::optional<Coordinate> place = mesh.topology.coordinate_of(rank);
    if (!place) continue;
    std::memcpy(own.data(), &records[member * record_bytes], record_bytes);
    check_bounds("point", rank, own.data(), dims_);
    check_bounds("query", rank, &own[2 * dims_], dims_);
    std::copy_n(own.begin(), 2 * dims_, &bounds_[layout.piece_at(0, *place) * 2 * dims_]);
  }
  if (!mesh.coordinate) return;
  own_search_ = search_among(points.local(), points.local_box().offset[0]);
  if (layout.pieces(0) == 1) return;
  Fingerprint specs = Fingerprint(layout.fingerprint()).add(queries.spec().layout().fingerprint());
  specs.whole = Hash().add(specs.whole).add(most).add(std::bit_cast<uint64_t>(radius)).value();
  holders_.emplace(points.mesh(), cutting_axes(layout, 0), specs);
}

// Returns the squared distance to the bounding box of `piece`. It rounds as `squared_distance`
// does, so it never exceeds that of a point in the box. It is infinite for an empty piece.
double CloudSearch::squared_gap(const double* query, int64_t piece) const {
  const double* low = &bounds_[piece * 2 * dims_];
  double sum = 0;
  for (int64_t dim = 0; dim < dims_; ++dim) {
    const double gap = std::max({low[dim] - query[dim], query[dim] - low[dims_ + dim], 0.0});
    sum += gap * gap;
  }
  return sum;
}

NeighborLists CloudSearch::ask(const Questions& questions, const std::vector<double>& queries,
                               const NeighborLists& known) const {
  const int64_t width = dims_ + 1;
  std::vector<int64_t> asked;
  std::vector<double> outgoing;
  Starts sent = {0};
  for (const std::vector<int64_t>& list : questions) {
    asked.insert(asked.end(), list.begin(), list.end());
    sent.push_back(std::ssize(asked));
  }
  outgoing.reserve(asked.size() * width);
  for (const int64_t query : asked) {
    const std::span<const Neighbor> best = known.of(query);
    outgoing.insert(outgoing.end(), &queries[query * width], &queries[query * width + dims_]);
    outgoing.push_back(std::ssize(best) == most_ ? best.back().squared : squared_radius_);
  }
  const auto exchange = [&](const Tensor& out, const Tensor& in, const Starts& out_starts,
                            const Starts& in_starts, bool is_metadata = false) {
    holders_->exchange(std::array{Peers::RowBuffers{out, in}}, out_starts, in_starts, 0,
                       is_metadata);
  };
  const Starts received = holders_->incoming_for(sent);
  std::vector<double> incoming(received.back() * width);
  exchange(borrow(outgoing.data(), {sent.back(), width}),
           borrow(incoming.data(), {received.back(), width}), sent, received);

  NeighborLists found = own_search_(incoming, most_);
  std::vector<int64_t> found_counts(received.back());
  for (int64_t query = 0; query < received.back(); ++query)
    found_counts[query] = std::ssize(found.of(query));
  std::vector<int64_t> counts(sent.back());
  exchange(borrow(found_counts.data(), {found_counts.size()}),
           borrow(counts.data(), {counts.size()}), received, sent, /*is_metadata=*/true);
  NeighborLists answers = {starts_of(counts), {}};
  answers.neighbors.resize(answers.starts.back());
  exchange(words_of(found.neighbors), words_of(answers.neighbors), picked(found.starts, received),
           picked(answers.starts, sent));
  return merged(known, asked, answers, most_);
}

// The nearest box is asked first, and its answer tells which others could matter.
NeighborLists CloudSearch::search_all(const std::vector<double>& queries) const {
  if (!holders_) return own_search_(queries, most_);
  const int64_t width = dims_ + 1;
  const int64_t count = std::ssize(queries) / width;
  const int64_t pieces = holders_->size();
  const int64_t own = points_.spec().layout().piece_at(0, *points_.mesh().state().coordinate);
  const auto could_matter = [](double gap, double bound) {
    return gap <= bound && !std::isinf(gap);
  };
  std::vector<int64_t> homes(count, own);
  Questions questions(pieces);
  for (int64_t query = 0; query < count; ++query) {
    double least = squared_gap(&queries[query * width], own);
    for (int64_t piece = 0; piece < pieces && least > 0; ++piece) {
      const double gap = squared_gap(&queries[query * width], piece);
      if (gap < least) std::tie(least, homes[query]) = std::pair(gap, piece);
    }
    if (could_matter(least, squared_radius_)) questions[homes[query]].push_back(query);
  }
  const NeighborLists first = ask(questions, queries, {std::vector<int64_t>(count + 1), {}});

  questions.assign(pieces, {});
  for (int64_t query = 0; query < count; ++query) {
    const std::span<const Neighbor> best = first.of(query);
    const double bound = std::ssize(best) == most_ ? best.back().squared : squared_radius_;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      if (piece != homes[query] && could_matter(squared_gap(&queries[query * width], piece), bound))
        questions[piece].push_back(query);
    }
  }
  return ask(questions, queries, first);
}

void CloudSearch::run(absl::FunctionRef<void(int64_t, const NeighborLists&)> fn) const {
  if (!queries_.mesh().is_member()) return;
  const int64_t batch =
      std::max(kQueriesPerRound / points_.spec().layout().pieces(0), kLeastOwnQueriesPerRound);
  const int64_t longest = std::ranges::max(queries_.spec().layout().piece_lengths(0));
  for (int64_t first = 0; first < longest; first += batch) {
    const Tensor some = queries_.local().slice(0, first, first + batch);
    std::vector<double> queries(some.shape()[0] * (dims_ + 1), squared_radius_);
    borrow(queries.data(), some.shape(), {dims_ + 1, 1}).copy_from(as_dtype(some, DType::kFloat64));
    fn(first, search_all(queries));
  }
}

}  // namespace shardtensor::internal
