#include "shardtensor/stencil/checked_sweep.h"

#include <algorithm>

#include "shardtensor/stencil/stray_reads.h"

namespace shardtensor::internal {
namespace {

// This exception unwinds the user's function. It is not a `std::exception`, which that function
// might catch.
struct EndlessStrayReads {};

// This flag is volatile because `probed_cell` tells the compiler that it writes nothing.
thread_local volatile bool probe_needed_value = false;

Reach reach_of(const TensorState& field, int input) {
  const int ndim = field.local.ndim();
  Reach reach = {{}, {}, {}, ndim, input, field.halo == nullptr || field.halo->options.corners};
  for (int dim = 0; dim < ndim; ++dim) {
    const Sides<int64_t> width = field.halo != nullptr ? field.halo->options.width[dim] : 0;
    const int slot = kMaxDims - ndim + dim;
    reach.strides[slot] = field.local.strides()[dim];
    reach.before[slot] = width.before;
    reach.span[slot] = width.before + width.after;
  }
  return reach;
}

bool covers(const Reach& reach, const OffsetBounds& bounds) {
  if (reach.ndim > OffsetBounds::kDims || bounds.offsets > reach.ndim ||
      bounds.spare_dims > OffsetBounds::kDims - reach.ndim ||
      (bounds.moves > 1 && !reach.has_corners))
    return false;
  for (int dim = 0; dim < reach.ndim; ++dim) {
    const int slot = kMaxDims - reach.ndim + dim;
    if (std::cmp_greater(bounds.before[dim], reach.before[slot]) ||
        std::cmp_greater(bounds.after[dim], reach.span[slot] - reach.before[slot]))
      return false;
  }
  return true;
}

}  // namespace

void leave_stencil_function() { throw EndlessStrayReads(); }

__attribute__((noinline)) const void* probed_cell(const void* cell) noexcept {
  probe_needed_value = true;
  return cell;
}

CheckedSweep::CheckedSweep(const ShardTensor& out, const KernelInputs& inputs, RowKernel kernel)
    : inputs_(inputs), kernel_(kernel), locals_(locals_of(out, inputs)) {
  for (int input = 0; input < std::ssize(inputs); ++input)
    reaches_.push_back(reach_of(inputs[input].state("stencil"), input));
}

void CheckedSweep::compute(const Box& box) {
  const Tensor& out = *locals_[0];
  if (box.empty()) return;
  if (!out.device().is_cpu()) {
    Neighbors neighbors = {.reaches = reaches_.data(),
                           .gpu_report = stray_read_report(out.device())};
    const auto launch = [&](const Rows& rows) { kernel_(rows, neighbors); };
    return sweep(locals_, box, /*may_stream=*/false, KernelRef<>(launch));
  }
  // Writing past the cache makes a stencil over several planes 1.4 to 1.75 times slower.
  const auto run = [this](const Rows& rows) { run_on_cpu(rows); };
  sweep(locals_, box, /*may_stream=*/out.ndim() <= 2, KernelRef<>(run));
}

void CheckedSweep::run_on_cpu(const Rows& rows) {
  if (!is_safe_) is_safe_ = is_proved_safe(rows);
  if (!*is_safe_) return run_checked(rows);
  Neighbors neighbors = {.reaches = reaches_.data()};
  kernel_(rows, neighbors);
}

void CheckedSweep::run_checked(const Rows& rows) const {
  StrayRead stray;
  Neighbors neighbors = {.reaches = reaches_.data(), .stray = &stray};
  try {
    kernel_(rows, neighbors);
  } catch (...) {
    // What the function throws after a stray read is only a consequence of it.
    if (stray.reads == 0) throw;
  }
  if (stray.reads != 0) throw_stray_read(stray, inputs_[stray.input].state("stencil"));
}

bool CheckedSweep::is_proved_safe(const Rows& rows) const {
  // The probe's own reads are unchecked, so its cell goes through the checked loop first.
  Rows first_cell = rows;
  first_cell.count = first_cell.length = 1;
  run_checked(first_cell);

  absl::InlinedVector<ProbedOffsets, 8> probed(reaches_.size());
  Neighbors neighbors = {.reaches = reaches_.data(), .probed = probed.data()};
  probe_needed_value = false;
  kernel_(first_cell, neighbors);
  const bool is_same_for_all_cells = neighbors.is_pure && !probe_needed_value;
  return std::ranges::equal(
      reaches_, probed, covers, {},
      is_same_for_all_cells ? &ProbedOffsets::seen : &ProbedOffsets::possible);
}

}  // namespace shardtensor::internal
