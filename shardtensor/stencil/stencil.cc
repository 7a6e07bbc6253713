#include "shardtensor/core/stencil.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/halo_round.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/mesh/mesh_call.h"
#include "shardtensor/stencil/checked_sweep.h"
#include "shardtensor/stencil/operands.h"
#include "shardtensor/stencil/stray_reads.h"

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
    fail_argument("stencil: %s has no ghost cells%s; %s. For offset 0 alone, use map",
                  inputs.empty() ? "a call without inputs" : "input 0",
                  inputs.size() > 1 ? ", and nor has any other" : "", kHowToKeepGhosts);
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

void begin_writing_owned_cells(const TensorState& field) {
  const bool has_constant_ghosts = field.constant_ghosts_at == field.storage().version();
  field.storage().begin_write(kStencil);
  if (has_constant_ghosts) field.constant_ghosts_at = field.storage().version();
}

ShardTensor reshard_with_halo(const ShardTensor& out, const ShardTensor& input) {
  if (input.spec() == out.spec()) return input;
  const std::shared_ptr<const Halo>& halo = input.state(kStencil).halo;
  if (halo != nullptr && keeps_ghosts(halo->options)) {
    fail_argument(
        "stencil: an input with a Keep() edge is under %s, and moving it to the output's %s would "
        "lose the ghost cells that it keeps; give both the same spec",
        to_string(input.spec()), to_string(out.spec()));
  }
  permit_move(kStencil, input.spec().layout(), out.spec().layout());
  return redistribute_as(kStencil, input, out.spec(),
                         halo != nullptr ? make_halo(out.spec(), halo->options) : nullptr);
}

}  // namespace

void run_stencil(DType dtype, const ShardTensor& out, std::span<const ShardTensor* const> inputs,
                 const Kernels& kernels) {
  const OperatorCall call(kStencil, out);
  check_operands(kStencil, dtype, out, inputs);
  check_fields(out, inputs);
  const RowKernel kernel = kernel_for(kStencil, kernels, out);
  KernelInputs aligned;
  for (const ShardTensor* input : inputs) aligned.push_back(reshard_with_halo(out, *input));
  begin_writing_owned_cells(out.state(kStencil));
  note_lineage_of_write(out, inputs, kernels.function_hash);
  if (!out.mesh().is_member()) return;

  const Box all = whole(out.local().shape());
  Box interior = all;
  absl::InlinedVector<const TensorState*, 8> fields;
  for (const ShardTensor& input : aligned) {
    const TensorState& field = input.state(kStencil);
    if (field.halo == nullptr || std::ranges::count(fields, &field) != 0) continue;
    fields.push_back(&field);
    const HaloPlan& plan = field.halo->plan;
    interior = intersect(interior, relative_to(plan.independent, plan.owned.offset));
  }

  CheckedSweep checked(out, aligned, kernel);
  const auto compute = [&](const Box& box) { checked.compute(box); };
  const MeshState& mesh = fields[0]->mesh();
  GhostFill fill(kStencil, fields);
  try {
    try {
      compute(interior);
    } catch (...) {
      fill.wait();
      throw;
    }
    fill.wait();
    for_each_shell(all, interior, compute);
  } catch (const Error& error) {
    // Ranks with empty shards never ran the function.
    mesh.reject(error);
  }
}

}  // namespace shardtensor::internal
