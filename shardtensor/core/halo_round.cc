#include "shardtensor/core/halo_round.h"

#include <absl/container/inlined_vector.h>

#include <utility>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {
namespace {

Signature signature_of(const char* operation, std::span<const TensorState* const> fields) {
  Fingerprint specs;
  for (const TensorState* field : fields) {
    specs.add(field->layout().fingerprint());
    specs.whole = Hash().add(specs.whole).add(field->halo->hash).add(field->local.dtype()).value();
  }
  return {.operation = operation, .dtype = fields[0]->local.dtype(), .specs = specs};
}

LineageScope scope_of(std::span<const TensorState* const> fields) {
  Hash lineage;
  for (const TensorState* field : fields) lineage.add(field->lineage.value());
  return {&fields[0]->mesh(), lineage.value()};
}

// The transfers that fill the ghost cells, of the fields' own padded arrays or else of `arrays`.
P2POps& ghost_transfers(std::span<const TensorState* const> fields,
                        std::span<const Tensor> arrays = {}) {
  P2POps& ops = fields[0]->mesh().empty_p2p_ops();
  for (size_t index = 0; index < fields.size(); ++index) {
    const TensorState* field = fields[index];
    const Region padded = (arrays.empty() ? field->padded : arrays[index]).region();
    for (const HaloPlan::Send& send : field->halo->plan.sends) {
      ops.sends.push_back({send.peer, cells_of(padded, send.owned)});
    }
    for (const HaloPlan::Receive& receive : field->halo->plan.receives) {
      ops.receives.push_back({receive.peer, padded.subregion(receive.ghosts)});
    }
  }
  return ops;
}

void send_copies(const char* operation, const MeshState& mesh, P2POps& ops,
                 std::vector<Tensor>& copies) {
  Assignments packing;
  for (Transfer& send : ops.sends) {
    copies.push_back(allocate_local(operation, mesh.members.get(), send.region.shape,
                                    send.region.dtype, mesh.device));
    packing.assign(copies.back().region(), send.region);
    send.region = copies.back().region();
  }
  packing.finish();
}

// Converts the owned cells that ghost cells are images of, between two padded arrays.
void cast_sources(const HaloPlan& plan, const Region& to, const Region& from) {
  for (const HaloPlan::Send& send : plan.sends)
    cast(cells_of(to, send.owned), cells_of(from, send.owned));
  for (const HaloPlan::Copy& own : plan.copies)
    cast(cells_of(to, own.owned), cells_of(from, own.owned));
}

// The array to add ghost cells in. A cell may get many, so for halves that is one of float32, of
// which only the cells that take part are set.
Tensor array_for_sums(const char* operation, const TensorState& field) {
  if (!is_half(field.padded.dtype())) return field.padded;
  Tensor sums = allocate_local(operation, field.mesh().members.get(), field.padded.shape(),
                               DType::kFloat32, field.padded.device());
  const HaloPlan& plan = field.halo->plan;
  const Region to = sums.region();
  const Region from = field.padded.region();
  cast_sources(plan, to, from);
  for (const HaloPlan::Receive& receive : plan.receives)
    cast(to.subregion(receive.ghosts), from.subregion(receive.ghosts));
  for (const HaloPlan::Copy& own : plan.copies)
    cast(to.subregion(own.ghosts), from.subregion(own.ghosts));
  return sums;
}

}  // namespace

Region cells_of(const Region& array, const SourceCells& cells) {
  Region region = array.subregion(cells.box);
  for (int dim = 0; dim < cells.steps.size(); ++dim) region.strides[dim] *= cells.steps[dim];
  return region;
}

void reverse_into_sums(P2POps& ops) {
  std::swap(ops.sends, ops.receives);
  for (Transfer& receive : ops.receives) receive.combine = ReduceOp::kSum;
}

ProcessGroup::Request start_filling_ghosts(const char* operation,
                                           std::span<const TensorState* const> fields,
                                           std::vector<Tensor>* snapshots) {
  const MeshState& mesh = fields[0]->mesh();
  const LineageScope scope = scope_of(fields);
  P2POps& ops = ghost_transfers(fields);
  if (snapshots != nullptr) send_copies(operation, mesh, ops, *snapshots);
  const ProcessGroup::Request request = mesh.members->start(signature_of(operation, fields), ops);
  Assignments local;
  for (const TensorState* field : fields) {
    const Region padded = field->padded.region();
    for (const HaloPlan::Copy& own : field->halo->plan.copies) {
      local.assign(padded.subregion(own.ghosts), cells_of(padded, own.owned));
    }
    // Refilling the ends of every row would cost a 3-D stencil a tenth of its time.
    const Storage& storage = field->storage();
    const bool is_unwritten =
        std::exchange(field->constant_ghosts_at, storage.version()) == storage.version();
    if (is_unwritten && !storage.is_exposed()) continue;
    for (const HaloPlan::Fill& edge : field->halo->plan.fills) {
      local.fill(padded.subregion(edge.ghosts), edge.value);
    }
  }
  local.finish();
  return request;
}

void add_ghosts_to_owners(const char* operation, std::span<const TensorState* const> fields) {
  absl::InlinedVector<Tensor, 8> arrays;
  for (const TensorState* field : fields) arrays.push_back(array_for_sums(operation, *field));
  P2POps& ops = ghost_transfers(fields, arrays);
  reverse_into_sums(ops);
  const LineageScope scope = scope_of(fields);
  fields[0]->mesh().members->exchange(signature_of(operation, fields), ops);
  Assignments local;
  for (size_t index = 0; index < fields.size(); ++index) {
    const Region padded = arrays[index].region();
    for (const HaloPlan::Copy& own : fields[index]->halo->plan.copies) {
      local.assign(cells_of(padded, own.owned), padded.subregion(own.ghosts), ReduceOp::kSum);
    }
  }
  local.finish();
  for (size_t index = 0; index < fields.size(); ++index) {
    const TensorState& field = *fields[index];
    if (is_half(field.padded.dtype()))
      cast_sources(field.halo->plan, field.padded.region(), arrays[index].region());
  }
}

void clear_ghosts(const TensorState& field) {
  const HaloPlan& plan = field.halo->plan;
  for_each_shell(plan.managed, plan.owned,
                 [&](const Box& ghosts) { field.padded.slice(ghosts).fill(0); });
}

}  // namespace shardtensor::internal
