#include "shardtensor/mesh/box_grid.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

using Range = std::pair<int64_t, int64_t>;  // A range is a start and a length.

class GridFinder {
 public:
  GridFinder(const char* operation, std::vector<Box> boxes)
      : operation_(operation), stated_(boxes), boxes_(std::move(boxes)) {
    for (int rank = 0; rank < std::ssize(boxes_); ++rank) {
      if (!boxes_[rank].offset.empty() || !boxes_[rank].shape.empty()) members_.push_back(rank);
    }
    if (members_.empty()) {
      fail_argument("%s: no rank has a box; pass each rank's offset and shape", operation_);
    }
    for (const int rank : members_) check_alone(rank);
  }

  Layout layout() {
    Shape shape;
    Shape grid;
    std::vector<Placement> placements;
    std::vector<std::vector<Range>> pieces;
    std::vector<std::vector<int64_t>> lengths(ndim());
    for (int dim = 0; dim < ndim(); ++dim) {
      pieces.push_back(pieces_of(dim));
      shape.push_back(pieces.back().back().first + pieces.back().back().second);
      grid.push_back(std::ssize(pieces.back()));
      placements.push_back(Shard(dim));
    }
    check_shape(operation_, grid);
    for (int dim = 0; dim < ndim(); ++dim) {
      if (shape[dim] == 0) {
        // An empty dimension shows no cuts, so it takes the ranks that the other dimensions leave
        // over.
        grid[dim] = std::max<int64_t>(std::ssize(members_) / grid.numel(), 1);
        pieces[dim].resize(grid[dim]);
      }
      for (const Range& piece : pieces[dim]) lengths[dim].push_back(piece.second);
    }
    return {operation_, MeshTopology(grid, ranks_by_cell(pieces, grid)), shape,
            std::move(placements), std::move(lengths)};
  }

 private:
  int ndim() const { return boxes_[members_.front()].shape.size(); }
  Range range_of(int rank, int dim) const {
    return {boxes_[rank].offset[dim], boxes_[rank].shape[dim]};
  }
  std::string describe(int rank) const {
    return absl::StrFormat("rank %d has %s", rank, to_string(stated_[rank]));
  }

  void check_alone(int rank) const {
    const Box& box = boxes_[rank];
    bool is_valid = box.offset.size() == box.shape.size();
    for (int dim = 0; is_valid && dim < box.shape.size(); ++dim) {
      is_valid = box.offset[dim] >= 0 && box.shape[dim] >= 0 &&
                 box.shape[dim] <= INT64_MAX - box.offset[dim];
    }
    if (!is_valid) {
      fail_argument(
          "%s: rank %d has offset %s and shape %s; give each dimension an offset and an extent of "
          "0 or more, without ghost cells",
          operation_, rank, to_string(box.offset), to_string(box.shape));
    }
    if (box.shape.size() != ndim()) {
      fail_argument("%s: %s and %s; give every box the same number of dimensions", operation_,
                    describe(members_.front()), describe(rank));
    }
  }

  // Returns the ranges into which `dim` is cut. It also moves each empty range to the next cut.
  std::vector<Range> pieces_of(int dim) {
    std::map<Range, std::vector<int>> holders;
    for (const int rank : members_) {
      if (range_of(rank, dim).second != 0) holders[range_of(rank, dim)].push_back(rank);
    }
    std::vector<Range> pieces;
    std::vector<int64_t> cuts = {0};
    std::optional<int> previous;
    for (const auto& [range, ranks] : holders) {
      if (range.first != cuts.back()) fail_to_meet(dim, previous, ranks.front(), cuts.back());
      pieces.push_back(range);
      cuts.push_back(range.first + range.second);
      previous = ranks.front();
    }

    // For each cut, this counts the ranks that have an empty range there.
    std::map<int64_t, size_t> empty_ranges;
    for (const int rank : members_) {
      if (range_of(rank, dim).second != 0) continue;
      int64_t& offset = boxes_[rank].offset[dim];
      offset = *std::ranges::lower_bound(cuts, std::min(offset, cuts.back()));
      ++empty_ranges[offset];
    }
    // Every piece of a dimension has equally many ranks.
    const size_t per_piece = holders.empty() ? members_.size() : holders.begin()->second.size();
    for (const auto& [cut, count] : empty_ranges) {
      pieces.insert(pieces.end(), ceil_div(static_cast<int64_t>(count), per_piece), {cut, 0});
    }
    std::ranges::sort(pieces);
    return pieces;
  }

  [[noreturn]] void fail_to_meet(int dim, std::optional<int> before, int rank, int64_t cut) const {
    const int64_t start = range_of(rank, dim).first;
    if (!before) {
      fail_argument("%s: the boxes begin at index %d of dimension %d (%s); count offsets from 0",
                    operation_, start, dim, describe(rank));
    }
    fail_argument(
        "%s: %s and %s, which %s along dimension %d; the boxes, without ghost cells, have to be "
        "the cells of a grid, whose cuts run through the whole array",
        operation_, describe(*before), describe(rank),
        start > cut ? "leaves a gap" : "overlap or are cut differently", dim);
  }

  // Ranks with equal empty boxes take the cells of that box in order.
  std::vector<int> ranks_by_cell(const std::vector<std::vector<Range>>& pieces,
                                 const Shape& grid) const {
    std::multimap<std::vector<Range>, int> unplaced;
    std::vector<Range> ranges(ndim());
    for (const int rank : members_) {
      for (int dim = 0; dim < ndim(); ++dim) ranges[dim] = range_of(rank, dim);
      const auto twin = unplaced.find(ranges);
      if (twin != unplaced.end() && !boxes_[rank].empty()) {
        fail_argument("%s: %s, and so has rank %d; give each rank the offset of its own part",
                      operation_, describe(twin->second), rank);
      }
      unplaced.emplace(ranges, rank);
    }
    std::vector<int> ranks;
    Coordinate cell = Shape::filled(ndim(), 0);
    do {
      Box box;
      for (int dim = 0; dim < ndim(); ++dim) {
        ranges[dim] = pieces[dim][cell[dim]];
        box.offset.push_back(ranges[dim].first);
        box.shape.push_back(ranges[dim].second);
      }
      const auto found = unplaced.lower_bound(ranges);
      if (found == unplaced.end() || found->first != ranges) fail_to_fill(box);
      ranks.push_back(found->second);
      unplaced.erase(found);
    } while (advance(cell, grid));
    if (!unplaced.empty()) fail_to_place(unplaced.begin()->second);
    return ranks;
  }

  [[noreturn]] void fail_to_fill(const Box& cell) const {
    for (const int rank : members_) {
      if (cell.empty() && boxes_[rank].empty()) fail_to_place(rank);
    }
    fail_argument("%s: no rank has %s; the boxes have to cover the whole array", operation_,
                  to_string(cell));
  }

  [[noreturn]] void fail_to_place(int rank) const {
    fail_argument(
        "%s: %s, and the empty boxes do not make whole rows of the grid; give them the ranges of "
        "the boxes beside them, or pass Box() to leave a rank out of the mesh",
        operation_, describe(rank));
  }

  const char* operation_;
  std::vector<Box> stated_;
  std::vector<Box> boxes_;
  std::vector<int> members_;
};

}  // namespace

Layout layout_of_boxes(const char* operation, const std::vector<Box>& boxes) {
  return GridFinder(operation, boxes).layout();
}

}  // namespace shardtensor::internal
