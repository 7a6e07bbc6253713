#include "shardtensor/core/halo_round.h"

#include <utility>

#include "shardtensor/base/assignments.h"
#include "shardtensor/base/hash.h"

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

// The transfers that fill the ghost cells.
Batch& batch_of(std::span<const TensorState* const> fields) {
  Batch& batch = fields[0]->mesh().empty_batch();
  for (const TensorState* field : fields) {
    const Region padded = field->padded.region();
    for (const HaloPlan::Send& send : field->halo->plan.sends) {
      batch.sends.push_back({send.peer, cells_of(padded, send.owned)});
    }
    for (const HaloPlan::Receive& receive : field->halo->plan.receives) {
      batch.receives.push_back({receive.peer, padded.subregion(receive.ghosts)});
    }
  }
  return batch;
}

void send_copies(const char* operation, const MeshState& mesh, Batch& batch,
                 std::vector<Tensor>& copies) {
  Assignments packing;
  for (Transfer& send : batch.sends) {
    copies.push_back(allocate_local(operation, mesh.members.get(), send.region.shape,
                                    send.region.dtype, mesh.device));
    packing.assign(copies.back().region(), send.region);
    send.region = copies.back().region();
  }
  packing.finish();
}

}  // namespace

Region cells_of(const Region& array, const SourceCells& cells) {
  Region region = array.subregion(cells.box);
  for (int dim = 0; dim < cells.steps.size(); ++dim) region.strides[dim] *= cells.steps[dim];
  return region;
}

void reverse_into_sums(Batch& batch) {
  std::swap(batch.sends, batch.receives);
  for (Transfer& receive : batch.receives) receive.combine = ReduceOp::kSum;
}

ProcessGroup::Ticket start_filling_ghosts(const char* operation,
                                          std::span<const TensorState* const> fields,
                                          std::vector<Tensor>* snapshots) {
  const MeshState& mesh = fields[0]->mesh();
  Batch& batch = batch_of(fields);
  if (snapshots != nullptr) send_copies(operation, mesh, batch, *snapshots);
  const ProcessGroup::Ticket ticket = mesh.members->start(signature_of(operation, fields), batch);
  Assignments local;
  for (const TensorState* field : fields) {
    const Region padded = field->padded.region();
    for (const HaloPlan::Copy& own : field->halo->plan.copies) {
      local.assign(padded.subregion(own.ghosts), cells_of(padded, own.owned));
    }
    for (const HaloPlan::Fill& edge : field->halo->plan.fills) {
      local.fill(padded.subregion(edge.ghosts), edge.value);
    }
  }
  local.finish();
  return ticket;
}

void add_ghosts_to_owners(const char* operation, std::span<const TensorState* const> fields) {
  Batch& batch = batch_of(fields);
  reverse_into_sums(batch);
  fields[0]->mesh().members->exchange(signature_of(operation, fields), batch);
  Assignments local;
  for (const TensorState* field : fields) {
    const Region padded = field->padded.region();
    for (const HaloPlan::Copy& own : field->halo->plan.copies) {
      local.assign(cells_of(padded, own.owned), padded.subregion(own.ghosts), ReduceOp::kSum);
    }
  }
  local.finish();
}

void clear_ghosts(const TensorState& field) {
  const HaloPlan& plan = field.halo->plan;
  for_each_shell(plan.managed, plan.owned,
                 [&](const Box& ghosts) { field.padded.slice(ghosts).fill(0); });
}

}  // namespace shardtensor::internal
