#include "shardtensor/ops/sparse/pattern.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "shardtensor/core/lineage.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/planner/routes/runs.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {
namespace {

// The blocks count rows, columns and entries in 32 bits.
constexpr int64_t kMostSparsePerRank = INT32_MAX - 1;

void require_sparse_fits(const char* what, const std::vector<int64_t>& counts) {
  if (const int64_t most = std::ranges::max(counts); most > kMostSparsePerRank)
    throw_invalid_argument("a rank would have %d %s, and the limit is %d; use more ranks", most,
                           what, kMostSparsePerRank);
}

// Sends entries to the ranks that have their rows, and brings back an answer for each.
class EntryDelivery {
 public:
  // Replaces the `entries` with those that this rank's rows get, in order of their senders.
  EntryDelivery(const ShardSpec& rows, SparseCoordinates& entries) {
    const Layout& layout = rows.layout();
    if (layout.pieces(0) == 1 || !rows.mesh().is_member()) return;
    peers_.emplace(rows.mesh(), cutting_axes(layout, 0), layout.fingerprint());
    const Starts starts = starts_of(layout.piece_lengths(0));
    std::vector<int64_t> holders(entries.rows.size());
    std::ranges::transform(entries.rows, holders.begin(), HolderFinder(starts));
    RowLists sent = rows_by_peer(std::exchange(holders, {}), peers_->size());
    order_ = RowMap(std::move(sent.rows));
    sent_ = std::move(sent.starts);
    received_ = peers_->incoming_for(sent_);
    for (std::vector<int64_t>* list : {&entries.rows, &entries.columns}) {
      const Tensor outgoing = Tensor::empty({list->size()}, DType::kInt64);
      order_.take(outgoing, borrow(list->data(), outgoing.shape()), 0);
      *list = exchanged(outgoing, sent_, received_).to_vector<int64_t>();
    }
  }

  // Takes a number for each delivered entry, and returns the one for each entry that this rank had.
  std::vector<RowAddress> answered(const std::vector<int64_t>& numbers) const {
    if (!peers_) {
      std::vector<RowAddress> own(numbers.size());
      std::ranges::transform(numbers, own.begin(), [](int64_t row) { return RowAddress{0, row}; });
      return own;
    }
    const Tensor answers = exchanged(from_vector(numbers, {numbers.size()}), received_, sent_);
    const auto* answer = answers.elements<int64_t>();
    std::vector<RowAddress> addresses(order_.size());
    for (int64_t holder = 0; holder < peers_->size(); ++holder) {
      for (int64_t at = sent_[holder]; at < sent_[holder + 1]; ++at)
        addresses[order_.rows()[at]] = {holder, answer[at]};
    }
    return addresses;
  }

 private:
  Tensor exchanged(const Tensor& outgoing, const Starts& sent, const Starts& received) const {
    const Peers::RowBuffers buffers = {outgoing, Tensor::empty({received.back()}, DType::kInt64)};
    peers_->exchange({&buffers, 1}, sent, received, 0, /*is_metadata=*/true);
    return buffers.incoming;
  }

  std::optional<Peers> peers_;
  RowMap order_;  // This lists the entries in order of the ranks that they go to.
  Starts sent_;
  Starts received_;
};

// This holds a rank's rows with their columns sorted and merged. The *distinct* entries are
// numbered through the own block and then through the ghost block.
struct CompressedRows {
  CompressedRows(const SparseCoordinates& entries, Range rows, Range columns)
      : distinct_of_entry(entries.rows.size()), distinct_of_diagonal(rows.end - rows.begin, kNone) {
    std::vector<int64_t> counts(rows.end - rows.begin);
    for (const int64_t row : entries.rows) ++counts[row - rows.begin];
    const Starts starts = starts_of(counts);
    Starts next = starts;
    // Each pair has a column, and the position of its entry.
    std::vector<std::pair<int64_t, int64_t>> sorted(entries.rows.size());
    for (int64_t entry = 0; entry < std::ssize(sorted); ++entry)
      sorted[next[entries.rows[entry] - rows.begin]++] = {entries.columns[entry], entry};

    // Until the own block is complete, the entries of the ghost block have negative numbers.
    std::vector<int64_t> ghost_columns;
    for (int64_t row = 0; row < std::ssize(counts); ++row) {
      std::sort(sorted.begin() + starts[row], sorted.begin() + starts[row + 1]);
      for (int64_t at = starts[row]; at < starts[row + 1]; ++at) {
        const auto [column, entry] = sorted[at];
        const bool is_own = column >= columns.begin && column < columns.end;
        if (at == starts[row] || column != sorted[at - 1].first) {
          if (is_own) {
            own.columns.push_back(static_cast<int32_t>(column - columns.begin));
          } else {
            ghost_columns.push_back(column);
          }
        }
        distinct_of_entry[entry] =
            is_own ? std::ssize(own.columns) - 1 : -std::ssize(ghost_columns);
        if (column == rows.begin + row) distinct_of_diagonal[row] = distinct_of_entry[entry];
      }
      own.starts.push_back(std::ssize(own.columns));
      ghost.starts.push_back(std::ssize(ghost_columns));
    }
    own.column_count = columns.end - columns.begin;
    number_ghosts(ghost_columns);
    for (std::vector<int64_t>* numbers : {&distinct_of_entry, &distinct_of_diagonal}) {
      for (int64_t& number : *numbers) {
        if (number < 0) number = number == kNone ? size() : std::ssize(own.columns) - number - 1;
      }
    }
  }

  int64_t size() const { return std::ssize(own.columns) + std::ssize(ghost.columns); }

  // Sorted ghosts arrive in place, and their holders read them in order.
  void number_ghosts(std::vector<int64_t>& columns) {
    const std::vector<int64_t> distinct = number_distinct_rows(columns);
    ghosts = distinct;
    std::ranges::sort(ghosts);
    std::vector<int32_t> positions;
    positions.reserve(distinct.size());
    for (const int64_t column : distinct)
      positions.push_back(
          static_cast<int32_t>(std::ranges::lower_bound(ghosts, column) - ghosts.begin()));
    ghost.columns.reserve(columns.size());
    for (const int64_t number : columns) ghost.columns.push_back(positions[number]);
    ghost.column_count = std::ssize(ghosts);
  }

  static constexpr int64_t kNone = INT64_MIN;

  SparseBlock::Pattern own;
  SparseBlock::Pattern ghost;
  std::vector<int64_t> ghosts;
  std::vector<int64_t> distinct_of_entry;
  // This is `size()` for a row with no entry on the diagonal.
  std::vector<int64_t> distinct_of_diagonal;
};

// Returns the spec of the first `length` entries of a list, which stay on their ranks.
ShardSpec shortened_list(const ShardSpec& list, int64_t length) {
  SpecBuilder builder(list);
  builder.shape[0] = length;
  for (int64_t& piece : builder.lengths[0]) {
    piece = std::min(piece, length);
    length -= piece;
  }
  return builder.spec();
}

}  // namespace

SparsePattern::SparsePattern(const RowSpecs::Pair& vectors, const ShardSpec& given,
                             SparseCoordinates entries, uint64_t lineage)
    : specs_(vectors), lineage_(lineage) {
  const auto& [columns, rows] = vectors;
  const DeviceMesh& mesh = rows.mesh();
  require_sparse_fits("rows", rows.layout().piece_lengths(0));
  require_sparse_fits("columns", columns.layout().piece_lengths(0));
  const EntryDelivery delivery(rows, entries);
  CompressedRows compressed(std::exchange(entries, {}), range_of(rows.local_box(), 0),
                            range_of(columns.local_box(), 0));
  // Each rank stores a 0 after its entries, which rows with no entry on the diagonal read.
  const std::vector<int64_t> lengths = gather_by_piece(rows, 0, compressed.size() + 1);
  require_sparse_fits("entries", lengths);
  const ShardSpec stored = SpecBuilder(rows).resize(0, starts_of(lengths).back(), lengths).spec();

  if (mesh.is_member()) {
    std::vector<int32_t> places;
    std::vector<int32_t> ghost_places;
    blocks_ = {SparseBlock(compressed.own, /*adds=*/false, mesh.device(), places),
               SparseBlock(compressed.ghost, /*adds=*/true, mesh.device(), ghost_places)};
    const auto first_ghost = static_cast<int32_t>(places.size());
    for (const int32_t place : ghost_places) places.push_back(first_ghost + place);
    places.push_back(static_cast<int32_t>(compressed.size()));
    for (int64_t& number : compressed.distinct_of_entry) number = places[number];
    for (int64_t& number : compressed.distinct_of_diagonal) number = places[number];
  }
  const auto selection = [&](const ShardSpec& result, std::shared_ptr<const RowRoutes> routes) {
    return RowSelection{stored, result, 0, std::move(routes), /*may_repeat_rows=*/true, lineage};
  };
  given_ = selection(
      given, std::make_shared<const RowRoutes>(mesh, cutting_axes(rows.layout(), 0),
                                               delivery.answered(compressed.distinct_of_entry),
                                               stored.layout().fingerprint()));
  const ShardSpec diagonal = shortened_list(rows, std::min(rows.shape()[0], columns.shape()[0]));
  compressed.distinct_of_diagonal.resize(diagonal.local_box().shape[0]);
  diagonal_ = selection(
      diagonal, std::make_shared<const RowRoutes>(std::move(compressed.distinct_of_diagonal)));
  ghost_count_ = std::ssize(compressed.ghosts);
  ghosts_ = routes_to_rows(columns, 0, std::move(compressed.ghosts), rows);
}

const SparsePattern::Blocks& SparsePattern::transposed_blocks() const {
  if (!transposed_blocks_)
    transposed_blocks_ = {blocks_.own.transposed(), blocks_.ghost.transposed()};
  return *transposed_blocks_;
}

}  // namespace shardtensor::internal
