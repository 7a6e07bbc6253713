#include "shardtensor/ops/points/cloud_search.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/ops/points/coordinates.h"
#include "shardtensor/ops/points/regions.h"
#include "shardtensor/planner/routes/row_plan.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {
namespace {

// A rank is asked at most about this many queries at once, though all ranks may ask it.
constexpr int64_t kQueriesPerRound = 1 << 20;
constexpr int64_t kLeastOwnQueriesPerRound = 1 << 12;
// Sending a query to one more rank costs at least as much as moving this many points.
constexpr double kPointsMovedPerVisit = 4;
// These size the sample from which the regions are cut.
constexpr int64_t kPointsPerSample = 32;
constexpr int64_t kEnoughSamples = 8192;
constexpr int64_t kLeastSamplesPerRank = 32;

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

// Adds the `answers` to the `known` neighbours, and keeps the `most` nearest for each query. Answer
// i is for the query `asked[i]`.
NeighborLists merged(const NeighborLists& known, const std::vector<int64_t>& asked,
                     const NeighborLists& answers, int64_t most) {
  const int64_t queries = std::ssize(known.starts) - 1;
  const auto [by_query, starts] = rows_by_peer(asked, queries);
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

CloudSearch::CloudSearch(const ShardTensor& points, const ShardTensor& queries,
                         const SearchLimits& limits, ProcessGroup* group)
    : points_(points),
      queries_(queries),
      dims_(points.shape()[1]),
      most_(limits.most),
      squared_radius_(largest_square_within(limits.radius)),
      periods_(limits.periods) {
  const Layout& layout = points.spec().layout();
  if (layout.pieces(0) > 1)
    permit_communication([] { return "send queries to the ranks of the points"; });
  check_coordinates("point", points, kLargestCoordinate, group);
  check_coordinates("query", queries, kLargestCoordinate, group);
  if (!points.mesh().is_member()) return;
  Tensor own = rows_in_box(points.local());
  indices_.resize(own.shape()[0]);
  std::iota(indices_.begin(), indices_.end(), points.local_box().offset[0]);
  if (layout.pieces(0) > 1) {
    Fingerprint specs =
        Fingerprint(layout.fingerprint()).add(queries.spec().layout().fingerprint());
    specs.whole = Hash().add(specs.whole).add(limits.hash()).value();
    holders_.emplace(points.mesh(), cutting_axes(layout, 0), specs);
    share_boxes(own);
    if (const std::vector<double> sample = sample_of(own); is_worth_sorting(sample)) {
      own = sorted_into_regions(own, sample);
      share_boxes(own);
    }
  }
  own_search_ = search_among(points.device().is_cpu() ? own : own.to(points.device()), periods_);
}

// Returns the rows as compact float64 on the CPU, with each periodic coordinate within its period.
Tensor CloudSearch::rows_in_box(const Tensor& rows) const {
  if (periods_.empty()) return compact_on_cpu(rows, kWide);
  Tensor copy = compact_on_cpu(rows, kWide).clone();
  auto* value = copy.elements<double>();
  for (int64_t row = 0; row < copy.shape()[0]; ++row) {
    for (const double period : periods_) {
      if (std::abs(*value) >= period) *value = std::fmod(*value, period);
      if (*value < 0 && !std::isinf(period)) *value += period;
      ++value;
    }
  }
  return copy;
}

// Concatenates the values of the points' shards. Collective over the mesh's members.
std::vector<double> CloudSearch::gather_by_shard(const std::vector<double>& own) const {
  const MeshState& mesh = points_.mesh().state();
  ProcessGroup& group = *mesh.cpu_members();
  const std::vector<std::string> texts = gather_texts(
      group, operation(), {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(double)});
  const Layout& layout = points_.spec().layout();
  std::vector<std::string> by_shard(layout.pieces(0));
  for (int member = 0; member < group.size(); ++member)
    by_shard[layout.piece_at(0, *mesh.topology.coordinate_of(group.ranks()[member]))] =
        texts[member];
  const std::string bytes = absl::StrJoin(by_shard, "");
  std::vector<double> all(bytes.size() / sizeof(double));
  bytes.copy(reinterpret_cast<char*>(all.data()), bytes.size());
  return all;
}

void CloudSearch::share_boxes(const Tensor& own) {
  boxes_ =
      ShardBoxes(gather_by_shard(ShardBoxes::box_of(own.elements<double>(), own.shape()[0], dims_)),
                 dims_, periods_);
}

// The sample has one point of each run of global indices, from a place that no pattern in the
// points' order is likely to match.
std::vector<double> CloudSearch::sample_of(const Tensor& own) const {
  const int64_t count = points_.shape()[0];
  const int64_t wanted = std::max(std::min(count / kPointsPerSample, kEnoughSamples),
                                  kLeastSamplesPerRank * holders_->size());
  const int64_t run = std::max<int64_t>(count / wanted, 1);
  const int64_t first = points_.local_box().offset[0];
  std::vector<double> sample;
  for (int64_t start = first - first % run; start < first + own.shape()[0]; start += run) {
    const int64_t row = start + static_cast<int64_t>(Hash().add(start).value() % run) - first;
    if (row >= 0 && row < own.shape()[0])
      std::copy_n(own.elements<double>() + row * dims_, dims_, std::back_inserter(sample));
  }
  return sample;
}

// A query goes to every shard whose box it is in. The points stand in for the queries here.
bool CloudSearch::is_worth_sorting(const std::vector<double>& sample) const {
  // These count the points of the sample, and the boxes that they are in.
  std::vector<double> own = {0, 0};
  for (size_t at = 0; at < sample.size(); at += dims_) {
    ++own[0];
    boxes_.for_each_within(&sample[at], 0, [&](int64_t /*shard*/) { ++own[1]; });
  }
  const std::vector<double> all = gather_by_shard(own);
  double sampled = 0;
  double visits = 0;
  for (size_t at = 0; at < all.size(); at += 2) {
    sampled += all[at];
    visits += all[at + 1];
  }
  const int64_t asked =
      ceil_div(queries_.shape()[0], queries_.spec().layout().pieces(0)) * holders_->size();
  return static_cast<double>(asked) * (visits - sampled) * kPointsMovedPerVisit >
         static_cast<double>(points_.shape()[0]) * sampled;
}

// Returns the points of this rank's region, and updates their indices.
Tensor CloudSearch::sorted_into_regions(const Tensor& own, const std::vector<double>& sample) {
  const CloudRegions regions(gather_by_shard(sample), dims_, holders_->size());
  std::vector<int64_t> destinations(indices_.size());
  const double* rows = own.elements<double>();
  for (int64_t row = 0; row < std::ssize(destinations); ++row)
    destinations[row] = regions.region_of(rows + row * dims_);
  RowLists sent = rows_by_peer(destinations, holders_->size());
  const Starts received = holders_->incoming_for(sent.starts);
  const Peers::RowBuffers points = {Tensor::empty(own.shape(), kWide),
                                    Tensor::empty({received.back(), dims_}, kWide)};
  take_rows(points.outgoing, own, 0, sent.rows);
  for (int64_t& row : sent.rows) row = indices_[row];
  indices_.resize(received.back());
  const Peers::RowBuffers indices = {borrow(sent.rows.data(), {sent.rows.size()}),
                                     borrow(indices_.data(), {indices_.size()})};
  holders_->exchange(std::array{points, indices}, sent.starts, received);
  return points.incoming;
}

NeighborLists CloudSearch::search_own(const std::vector<double>& queries) const {
  NeighborLists found = own_search_(queries, most_);
  for (Neighbor& neighbor : found.neighbors) neighbor.index = indices_[neighbor.index];
  return found;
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

  NeighborLists found = search_own(incoming);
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
  if (!holders_) return search_own(queries);
  const int64_t width = dims_ + 1;
  const int64_t count = std::ssize(queries) / width;
  const int64_t pieces = holders_->size();
  const int64_t own = points_.spec().layout().piece_at(0, *points_.mesh().state().coordinate);
  std::vector<int64_t> homes(count);
  Questions questions(pieces);
  for (int64_t query = 0; query < count; ++query) {
    homes[query] = boxes_.nearest(&queries[query * width], squared_radius_, own);
    if (homes[query] >= 0) questions[homes[query]].push_back(query);
  }
  const NeighborLists first = ask(questions, queries, {std::vector<int64_t>(count + 1), {}});

  questions.assign(pieces, {});
  for (int64_t query = 0; query < count; ++query) {
    const std::span<const Neighbor> best = first.of(query);
    const double bound = std::ssize(best) == most_ ? best.back().squared : squared_radius_;
    boxes_.for_each_within(&queries[query * width], bound, [&](int64_t piece) {
      if (piece != homes[query]) questions[piece].push_back(query);
    });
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
    borrow(queries.data(), some.shape(), {dims_ + 1, 1}).copy_from(rows_in_box(some));
    fn(first, search_all(queries));
  }
}

}  // namespace shardtensor::internal
