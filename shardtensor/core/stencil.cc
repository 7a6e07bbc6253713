#include "shardtensor/core/stencil.h"
#include "shardtensor/core/operator_call.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstdlib>

#include "shardtensor/base/fail.h"
#include "shardtensor/core/halo_round.h"
#include "shardtensor/core/move.h"
#include "shardtensor/core/operands.h"
#include "shardtensor/mesh/mesh_call.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kStencil = "stencil";

void check_fields(const ShardTensor& out, std::span<const ShardTensor* const> inputs) {
  const TensorState& target = out.state(kStencil);
  bool has_halo = false;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorState& source = inputs[index]->state(kStencil);
    has_halo = has_halo || source.halo != nullptr;
    const bool is_same = &source == &target;
    if (!is_same &&
        !may_overlap(inputs[index]->local_with_halo().region(), target.local.region())) {
      continue;
    }
    // All ranks see that handles are the same, but those with empty shards see no overlap.
    const Error error(
        ErrorCode::kInvalidArgument,
        absl::StrFormat("stencil: the output shares memory with input %d, whose cells "
                        "it would overwrite while they are still needed; write to "
                        "empty_like(input) and swap the two",
                        index));
    if (is_same) throw Error(error);
    target.mesh().reject(error);
  }
  if (!has_halo) {
    fail_argument(
        "stencil: none of its %d inputs has ghost cells; make the field with with_halo, "
        "or use map",
        inputs.size());
  }
}

bool keeps_ghosts(const HaloOptions& options) {
  for (size_t dim = 0; dim < options.width.size(); ++dim) {
    const Sides<Edge>& edges = options.boundary[dim];
    if ((edges.before.kind == Edge::Kind::kKeep && options.width[dim].before > 0) ||
        (edges.after.kind == Edge::Kind::kKeep && options.width[dim].after > 0)) {
      return true;
    }
  }
  return false;
}

ShardTensor aligned_with(const ShardTensor& out, const ShardTensor& input) {
  if (input.spec() == out.spec()) return input;
  const std::shared_ptr<const Halo>& halo = input.state(kStencil).halo;
  if (halo != nullptr && keeps_ghosts(halo->options)) {
    fail_argument(
        "stencil: an input with a Keep() edge is under %s, and moving it to the output's %s would "
        "lose the ghost cells that it keeps; give both the same spec",
        to_string(input.spec()), to_string(out.spec()));
  }
  permit_move(kStencil, input.spec().layout(), out.spec().layout());
  return move_to(kStencil, input, out.spec(),
                 halo != nullptr ? make_halo(out.spec(), halo->options) : nullptr);
}

Reach reach_of(const TensorState& field) {
  Reach reach = {{}, field.local.ndim(), field.halo != nullptr ? &field.halo->options : nullptr};
  std::ranges::copy_backward(field.local.strides(), std::end(reach.strides));
  return reach;
}

}  // namespace

void check_offsets(const Reach& reach, std::span<const int64_t> offsets) {
  if (std::ssize(offsets) != reach.ndim) {
    fail_argument("stencil: at(%s) has %d offsets, but the field has %d dimensions; pass one each",
                  absl::StrJoin(offsets, ", "), offsets.size(), reach.ndim);
  }
  int moves = 0;
  for (int dim = 0; dim < reach.ndim; ++dim) {
    const Sides<int64_t> sides = reach.halo != nullptr ? reach.halo->width[dim] : 0;
    const int64_t width = offsets[dim] < 0 ? sides.before : sides.after;
    if (std::abs(offsets[dim]) > width) {
      fail_argument(
          "stencil: at(%s) exceeds ghost width %d on dimension %d; create the field with "
          "a ghost width of at least %d",
          absl::StrJoin(offsets, ", "), width, dim, std::abs(offsets[dim]));
    }
    moves += offsets[dim] != 0 ? 1 : 0;
  }
  if (moves > 1 && reach.halo != nullptr && !reach.halo->corners) {
    fail_argument(
        "stencil: at(%s) reads a corner, which this halo leaves out; create the field "
        "with .corners = true",
        absl::StrJoin(offsets, ", "));
  }
}

void run_stencil(DType dtype, const ShardTensor& out, std::span<const ShardTensor* const> inputs,
                 const Kernels& kernels) {
  const MeshCall call(out.state(kStencil).mesh(), kStencil, out);
  check_operands(kStencil, dtype, out, inputs);
  check_fields(out, inputs);
  const KernelRef<const Reach*> kernel = kernel_for(kStencil, kernels, out);
  Inputs aligned;
  for (const ShardTensor* input : inputs) aligned.push_back(aligned_with(out, *input));
  out.state(kStencil).storage().note_write();
  if (!out.mesh().is_member()) return;

  const Box all = whole(out.local().shape());
  Box interior = all;
  absl::InlinedVector<Reach, 8> reaches;
  absl::InlinedVector<const TensorState*, 8> fields;
  for (const ShardTensor& input : aligned) {
    const TensorState& field = input.state(kStencil);
    reaches.push_back(reach_of(field));
    if (field.halo == nullptr || std::ranges::count(fields, &field) != 0) continue;
    fields.push_back(&field);
    const HaloPlan& plan = field.halo->plan;
    interior = intersect(interior, relative_to(plan.independent, plan.owned.offset));
  }

  const Locals locals = locals_of(out, aligned);
  const auto on_rows = [&](const Rows& rows) { kernel(rows, reaches.data()); };
  const auto compute = [&](const Box& box) { sweep(locals, box, KernelRef<>(on_rows)); };
  const MeshState& mesh = fields[0]->mesh();
  const ProcessGroup::Ticket ticket = start_filling_ghosts(kStencil, fields);
  try {
    try {
      compute(interior);
    } catch (...) {
      mesh.members->wait(ticket);
      throw;
    }
    mesh.members->wait(ticket);
    for_each_shell(all, interior, compute);
  } catch (const Error& error) {
    // Ranks with empty shards never ran the function.
    mesh.reject(error);
  }
}

}  // namespace shardtensor::internal
