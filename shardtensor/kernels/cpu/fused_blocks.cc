// These methods of `FusedSweep` cut a block into strips and tiles.

#include <algorithm>

#include "shardtensor/kernels/cpu/fused_sweep.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int64_t kBufferBytes = 2048;
// Strips begin at multiples of this many columns, so that they have whole vectors.
constexpr int64_t kStripUnit = 8;
// A row of fewer columns is one strip, and is not worth a call of a dense loop.
constexpr int64_t kShortRow = 32;
constexpr int64_t kUnitBytes = 32 << 10;
constexpr int64_t kLeastUnitRows = 16;
constexpr int64_t kMostUnitColumns = 1 << 14;

template <typename Fn>
void for_each_run(FusedSweep::Runs& runs, Fn fn) {
  for (auto& of_slot : runs) std::ranges::for_each(of_slot, fn);
}

// Drops leading dimensions of one index, and merges the others with each other and with the columns
// where the strides allow.
void merge_dimensions(Shape& leading, int64_t& columns, FusedSweep::Runs& runs) {
  const auto erase = [&](int dim) {
    Shape rest;
    for (int other = 0; other < leading.size(); ++other) {
      if (other != dim) rest.push_back(leading[other]);
    }
    leading = rest;
    for_each_run(runs,
                 [&](ColumnRun& run) { run.leading_steps.erase(run.leading_steps.begin() + dim); });
  };
  for (int dim = leading.size() - 1; dim >= 0; --dim) {
    const bool is_last = dim + 1 == leading.size();
    const int64_t inner = is_last ? columns : leading[dim + 1];
    bool merges = true;
    for_each_run(runs, [&](const ColumnRun& run) {
      const bool is_whole_row = run.end - run.begin == columns;
      merges &= is_last ? is_whole_row && (inner == 1 || run.leading_steps[dim] == inner * run.step)
                        : run.leading_steps[dim] == inner * run.leading_steps[dim + 1];
    });
    if (leading[dim] > 1 && !merges) continue;
    if (leading[dim] > 1 && is_last) {
      columns *= leading[dim];
      for_each_run(runs, [&](ColumnRun& run) {
        if (inner == 1) run.step = run.leading_steps[dim];
        run.end = columns;
      });
    } else if (leading[dim] > 1) {
      leading[dim + 1] *= leading[dim];
    }
    erase(dim);
  }
  if (!leading.empty()) return;
  leading = {1};
  for_each_run(runs, [](ColumnRun& run) { run.leading_steps = {0}; });
}

// Returns the columns at which strips begin, and last the number of columns.
std::vector<int64_t> strip_bounds(FusedSweep::Runs& runs, int64_t columns) {
  std::vector<int64_t> bounds = {0, columns};
  for_each_run(runs, [&](const ColumnRun& run) {
    if (columns < kShortRow) return;
    bounds.push_back(run.begin / kStripUnit * kStripUnit);
    bounds.push_back(std::min(round_up(run.begin, kStripUnit), columns));
  });
  std::ranges::sort(bounds);
  bounds.erase(std::unique(bounds.begin(), bounds.end()), bounds.end());
  return bounds;
}

}  // namespace

FusedSweep::FusedSweep(std::shared_ptr<const TileProgram> program,
                       std::vector<bool> overwrites_input)
    : program_(std::move(program)),
      overwrites_input_(std::move(overwrites_input)),
      capacity_(kBufferBytes / std::clamp<int64_t>(program_->widest_item(), 4, 8)) {}

FusedSweep::Strip FusedSweep::make_strip(const Runs& runs, int64_t begin, int64_t end) const {
  const TileProgram& program = *program_;
  const int inputs = program.source().inputs;
  const int64_t columns = end - begin;
  const bool is_short = columns < (program.is_one_loop() ? kStripUnit / 2 : kShortRow);
  Strip strip = {begin, end};
  bool is_transposed = false;
  bool fills_buffers = !program.buffers().empty();
  for (int slot = 0; slot < std::ssize(runs); ++slot) {
    Staged staged = {slot, {}, slot < inputs && !is_short};
    for (ColumnRun run : runs[slot]) {
      run.begin = std::max(run.begin, begin);
      run.end = std::min(run.end, end);
      if (run.begin >= run.end) continue;
      const int64_t row_step = std::abs(run.leading_steps.back());
      staged.is_one_row &= row_step == 0;
      is_transposed |= row_step != 0 && row_step < std::abs(run.step);
      staged.runs.push_back(run);
    }
    const ColumnRun& first = strip.runs.emplace_back(staged.runs[0]);
    if (slot >= inputs) strip.total_steps.push_back(first.step);
    if (program.is_total(slot)) continue;

    const DType dtype = program.dtype_of_slot(slot);
    const int64_t item = item_size(dtype);
    const bool is_consecutive =
        staged.runs.size() == 1 && first.step == item && first.array != ColumnRun::kPositions;
    const bool has_gaps = is_short && first.leading_steps.back() != columns * item;
    // Machine code would run past the last of these bools.
    const bool is_ragged =
        dtype == DType::kBool && program.has_machine_code() && (columns % kStripUnit != 0);
    // Only one loop with one output is sure to read an element before it writes that.
    const bool is_read_later = slot >= inputs && overwrites_input_[slot - inputs] &&
                               !(program.is_one_loop() && overwrites_input_.size() == 1);
    if (is_consecutive && !has_gaps && !is_ragged && !is_read_later) continue;
    fills_buffers |= !staged.is_one_row;
    strip.staged.push_back(std::move(staged));
  }
  const bool has_buffers = fills_buffers || !strip.staged.empty();
  strip.tile_columns =
      has_buffers ? std::min(columns, is_transposed ? kShortRow : capacity_) : columns;
  strip.tile_rows = fills_buffers ? capacity_ / strip.tile_columns : INT64_MAX;
  return strip;
}

void FusedSweep::add_block(const Shape& leading, int64_t columns, Runs runs, int first_late_array) {
  Shape merged = leading;
  merge_dimensions(merged, columns, runs);
  Shape planes;
  for (int dim = 0; dim + 1 < merged.size(); ++dim) planes.push_back(merged[dim]);
  const int64_t unit_rows =
      std::max(kUnitBytes / program_->widest_item() / columns, kLeastUnitRows);
  Block early = {Phase::kEarly, planes,    merged[planes.size()],
                 columns,       unit_rows, kMostUnitColumns};
  Block late = early;
  late.phase = Phase::kLate;

  const std::vector<int64_t> bounds = strip_bounds(runs, columns);
  for (size_t index = 0; index + 1 < bounds.size(); ++index) {
    bool is_late = false;
    for_each_run(runs, [&](const ColumnRun& run) {
      is_late |=
          run.array >= first_late_array && run.begin < bounds[index + 1] && run.end > bounds[index];
    });
    (is_late ? late : early).strips.push_back(make_strip(runs, bounds[index], bounds[index + 1]));
  }
  for (Block* block : {&early, &late}) {
    if (!block->strips.empty()) blocks_.push_back(std::move(*block));
  }
}

}  // namespace shardtensor::internal::cpu
