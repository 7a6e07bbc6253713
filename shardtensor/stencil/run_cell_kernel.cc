#include <algorithm>
#include <optional>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/halo_round.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/stencil/alignment.h"
#include "shardtensor/stencil/cell_kernel.h"
#include "shardtensor/stencil/checked_loops.h"

namespace shardtensor::internal {
namespace {

using FieldMemories = absl::InlinedVector<FieldMemory, 8>;
using HaloFields = absl::InlinedVector<const TensorState*, 8>;

// Returns whether the kernel may communicate even if no field has to move. If not, one rank may
// call it alone, and an exception on one rank is no concern of the others.
bool is_collective(const CellKernel& kernel, std::span<const FieldArgument> fields) {
  return std::ranges::count(kernel.parameters, Role::kReadAround, &Parameter::role) != 0 ||
         std::ranges::count(kernel.parameters, Role::kReduce, &Parameter::role) != 0 ||
         std::ranges::count(fields, Resolution::kCoarser, &FieldArgument::resolution) != 0;
}

void require_loops_for_device(const char* operation, const CellKernel& kernel, Device device) {
  if (device.is_cpu() || kernel.on_gpu) return;
  fail_argument(
      "%s: the function runs on the CPU only, but the mesh is on %s; pass a lambda marked "
      "SHARDTENSOR_FN, in a file that includes <shardtensor/cuda.h> and is compiled with nvcc "
      "--extended-lambda",
      operation, to_string(device));
}

// Returns a hash of the function, the cells and the inputs. The outputs' past is left out, since
// the function may not read them, and then one rank may have used them for work of its own.
uint64_t lineage_of_kernel(const CellSpace& space, const CellKernel& kernel) {
  Hash lineage = Hash().add(kernel.function_hash);
  if (!space.has_all_cells())
    lineage.add(hash_of("Cells", space.box.offset, space.box.shape, space.step, space.color));
  for (const KernelField& field : space.fields) {
    const ShardTensor& given = *field.argument->tensor;
    if (!is_output(field.parameter.role) && given.mesh() == space.lead().tensor.mesh())
      lineage.add(lineage_of(given));
  }
  return lineage.value();
}

void begin_writing_outputs(const CellSpace& space) {
  for (const KernelField& field : space.fields) {
    if (is_output(field.parameter.role)) field.state().begin_writing_owned_cells(space.operation);
  }
}

// Throws if the memory of the caller's tensors does not allow the call. Only ranks that hold cells
// can see that two tensors overlap, and one rank alone may have written to a constant.
void check_memory(const CellSpace& space) {
  for (const KernelField& field : space.fields) {
    if (!field.uses_ghosts && !is_output(field.parameter.role)) continue;
    const TensorState& state = field.state();
    if (field.argument->is_constant && field.uses_ghosts && state.ghosts_filled_at &&
        *state.ghosts_filled_at != state.storage().version()) {
      fail_argument(
          "%s: %s is marked as constant, but has been written to since its ghost cells were "
          "filled; "
          "call exchange_halo on it after each change",
          space.operation, name_of(field));
    }
    for (const KernelField& output : space.fields) {
      if (!is_output(output.parameter.role) || &output.state() == &state ||
          !may_overlap((field.uses_ghosts ? state.padded : state.local).region(),
                       output.state().local.region()))
        continue;
      fail_argument(
          "%s: %s shares memory with %s, whose cells it would overwrite while they are still "
          "needed; "
          "write to empty_like(input) and swap the two",
          space.operation, name_of(output), name_of(field));
    }
  }
}

// Returns this rank's part of a field, or a copy of it if the kernel could overwrite that before
// reading it.
Tensor part_to_use(const CellSpace& space, const KernelField& field) {
  const Tensor& part = field.tensor.local();
  if (field.uses_ghosts || is_output(field.parameter.role)) return part;
  for (const KernelField& output : space.fields) {
    if (!is_output(output.parameter.role) || &output.state() == &field.state()) continue;
    const Tensor& written = output.tensor.local();
    if (!may_overlap(part.region(), written.region())) continue;
    const bool has_same_cells =
        part.raw_data() == written.raw_data() && part.strides() == written.strides() &&
        part.dtype() == written.dtype() && field.tensor.spec() == output.tensor.spec() &&
        field.component_dim == output.component_dim &&
        field.argument->resolution == Resolution::kSame;
    if (!has_same_cells) return part.clone();
  }
  return part;
}

// Returns the cells of `own` that need none of the ghost cells which other ranks send to `field`.
Box cells_before_exchange(const Box& own, const KernelField& field) {
  const HaloPlan& plan = field.state().halo->plan;
  // The exchange may still be reading cells that the kernel is about to change.
  if (plan.independent.empty() || field.is_also_output)
    return {own.offset, Shape::filled(own.shape.size(), 0)};
  const Shape& origin = field.own_box.offset;
  Box ready = own;
  for (int dim = 0; dim < own.shape.size(); ++dim) {
    const FieldDim& along = field.dims[dim];
    if (along.is_broadcast()) continue;
    const int64_t start =
        origin[along.dim] + plan.independent.offset[along.dim] - plan.owned.offset[along.dim];
    const int64_t stop = start + plan.independent.shape[along.dim] +
                         field.ghost_width(along).after - along.reach.after;
    ready.offset[dim] = along.first_cell_from(start);
    ready.shape[dim] = std::max<int64_t>(along.first_cell_from(stop) - ready.offset[dim], 0);
  }
  return intersect(own, ready);
}

// Fills the inputs' ghost cells and computes the box `own`.
void compute_own_cells(const CellSpace& space, const CellKernel& kernel, const Box& own,
                       const RunningTotals& totals) {
  absl::InlinedVector<Tensor, 8> parts;
  HaloFields exchanged;
  Box early = own;
  for (const KernelField& field : space.fields) {
    parts.push_back(part_to_use(space, field));
    if (!field.uses_ghosts) continue;
    if (field.argument->is_constant && field.state().ghosts_filled_at) {
      // The exchange that fills the ghost cells may still be in flight.
      field.state().storage().finish_before_writing(nullptr);
      continue;
    }
    early = cells_before_exchange(early, field);
    if (std::ranges::count(exchanged, &field.state()) == 0) exchanged.push_back(&field.state());
  }
  begin_writing_outputs(space);
  FieldMemories memories;
  for (const KernelField& field : space.fields)
    memories.emplace_back(field, parts[memories.size()]);

  const Sweep sweep(space, kernel.parameters, memories, totals);
  CheckedLoops loops(space, kernel, memories, totals);
  const auto compute = [&](const Box& box) {
    sweep.run(box, [&](const Rows& rows) { loops.run(rows); });
  };
  if (exchanged.empty()) return compute(own);
  GhostFill fill(space.operation, exchanged);
  try {
    compute(early);
  } catch (...) {
    fill.wait();
    throw;
  }
  fill.wait();
  for_each_shell(own, early, compute);
}

// Records what the kernel has done to its fields. All ranks do this, even outside the mesh.
void note_effects(const CellSpace& space, uint64_t lineage) {
  for (const KernelField& field : space.fields) {
    const TensorState& state = *field.argument->tensor->shared_state();
    if (is_output(field.parameter.role)) {
      state.lineage.note_write(hash_of("Output", lineage, field.number,
                                       space.has_all_cells() ? 0 : state.lineage.value()));
    } else if (field.uses_ghosts && !field.is_also_output && !is_copy(field)) {
      state.ghosts_filled_at = state.storage().version();
    }
  }
}

}  // namespace

void run_cell_kernel(const char* operation, const Cells& cells,
                     std::span<const FieldArgument> fields, const CellKernel& kernel,
                     std::span<ShardTensor> reductions) {
  const ShardTensor& lead = *fields[find_lead(operation, fields, kernel.parameters)].tensor;
  const MeshState& mesh = lead.state(operation).mesh();
  std::optional<OperatorCall> collective_call;
  std::optional<TracedCall> local_call;
  if (is_collective(kernel, fields)) {
    collective_call.emplace(operation, lead);
  } else {
    local_call.emplace(mesh.world, operation, lead);
    thread_context.kernel_cores = mesh.world.state().cores();
  }

  CellSpace space = checked_cell_space(operation, cells, fields, kernel.parameters);
  require_loops_for_device(operation, kernel, mesh.device);
  const uint64_t lineage = lineage_of_kernel(space, kernel);
  try {
    if (mesh.coordinate) check_memory(space);
  } catch (const Error& error) {
    mesh.reject(error);
  }
  align_fields(space);
  const Box own = mesh.coordinate ? space.own_box() : whole({0});
  const RunningTotals totals(space, kernel.parameters, own.shape.numel());
  try {
    mesh.coordinate ? compute_own_cells(space, kernel, own, totals) : begin_writing_outputs(space);
  } catch (const std::exception&) {
    // Other ranks may not meet this error, since the function ran on other cells there or not at
    // all.
    if (mesh.members != nullptr && (collective_call || std::ranges::any_of(space.fields, is_copy)))
      mesh.members->reject(current_error());
    throw;
  }
  store_copied_outputs(space);
  note_effects(space, lineage);
  totals.finish(lineage, reductions);
}

}  // namespace shardtensor::internal
