#include "shardtensor/core/halo_round.h"

#include <absl/container/inlined_vector.h>

#include <array>
#include <utility>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/core/halo_walls.h"

namespace shardtensor::internal {
namespace {

Signature signature_of(const char* operation, std::span<const TensorState* const> fields) {
  Fingerprint specs;
  for (const TensorState* field : fields) {
    specs.add(field->layout().fingerprint());
    specs.whole = Hash().add(specs.whole).add(field->halo->hash).add(field->local.dtype()).value();
    for (const WallFace& face : faces_of(field->halo.get())) {
      specs.add(face.values.spec().layout().fingerprint());
      specs.whole = hash_of("Face", specs.whole, face.dim, face.is_after, face.values.dtype());
    }
  }
  return {.operation = operation, .dtype = fields[0]->local.dtype(), .specs = specs};
}

LineageScope scope_of(std::span<const TensorState* const> fields) {
  Hash lineage;
  for (const TensorState* field : fields) {
    lineage.add(field->lineage.value());
    for (const WallFace& face : faces_of(field->halo.get())) lineage.add(lineage_of(face.values));
  }
  return {&fields[0]->mesh(), lineage.value()};
}

// Room for this many fields is on the stack, so that a steady time step allocates nothing.
constexpr size_t kUsualFields = 8;
// An exchange has room for this many arrays, which are the fields and the faces of their walls.
constexpr size_t kUsualArrays = 48;

void cast_cells(const Region& to, const Region& from, const ArrayCells& cells) {
  cast(region_of(to, cells), region_of(from, cells));
}

// Converts the owned cells that ghost cells are images of, between two padded arrays.
void cast_sources(const HaloPlan& plan, const Region& to, const Region& from) {
  for (const Message& send : plan.exchange.sends) cast_cells(to, from, send.cells);
  for (const LocalCopy& own : plan.exchange.copies) cast_cells(to, from, own.from);
}

// Returns the array to add ghost cells in. A cell may get many, so for halves that is one of
// float32, of which only the cells that take part are set.
Tensor array_for_sums(const char* operation, const TensorState& field) {
  if (!is_half(field.padded.dtype())) return field.padded;
  Tensor sums = allocate_local(operation, field.mesh().members.get(), field.padded.shape(),
                               DType::kFloat32, field.padded.device());
  const HaloPlan& plan = field.halo->plan;
  const Region to = sums.region();
  const Region from = field.padded.region();
  cast_sources(plan, to, from);
  for (const Message& receive : plan.exchange.receives) cast_cells(to, from, receive.cells);
  for (const LocalCopy& own : plan.exchange.copies) cast_cells(to, from, own.to);
  return sums;
}

}  // namespace

GhostFill::GhostFill(const char* operation, std::span<const TensorState* const> fields,
                     PendingPlan::Reads reads, const Describe& describe) {
  for (const TensorState* field : fields) {
    for (const WallFace& face : faces_of(field->halo.get()))
      refuse_gradient(operation, face.values);
    field->storage().begin_ghost_write();
    if (field->halo->walls == nullptr) continue;
    // An exchange that is still in flight would later run its walls on this one's ghost cells.
    field->storage().finish_before_writing(nullptr);
    with_walls_.push_back(field);
  }
  const LineageScope scope = scope_of(fields);
  absl::InlinedVector<const TensorState*, kUsualArrays> all(fields.begin(), fields.end());
  for (const TensorState* field : with_walls_) {
    field->halo->walls->load_faces(operation, *field,
                                   [&](const TensorState& face) { all.push_back(&face); });
  }
  absl::InlinedVector<Region, kUsualArrays> arrays;
  for (const TensorState* field : all) arrays.push_back(field->padded.region());
  absl::InlinedVector<PendingPlan::Part, kUsualArrays> parts;
  for (const TensorState* field : all)
    parts.push_back({&field->halo->plan.exchange, {&arrays[parts.size()], 1}});
  exchange_.emplace(*fields[0]->mesh().members, signature_of(operation, fields), parts, reads,
                    describe);

  Assignments local;
  for (size_t index = 0; index < fields.size(); ++index) {
    const TensorState* field = fields[index];
    // Refilling the ends of every row would cost a 3-D stencil a tenth of its time.
    const Storage& storage = field->storage();
    const bool is_unwritten =
        std::exchange(field->constant_ghosts_at, storage.version()) == storage.version();
    if (is_unwritten && !storage.is_exposed()) continue;
    for (const HaloPlan::Fill& edge : field->halo->plan.fills)
      local.fill(arrays[index].subregion(edge.ghosts), edge.value);
  }
  local.finish();
  for (const TensorState* field : with_walls_)
    field->halo->walls->apply(*field, HaloWalls::Phase::kEarly);
}

void GhostFill::wait(const Describe& describe) {
  exchange_->wait(describe);
  for (const TensorState* field : with_walls_)
    field->halo->walls->apply(*field, HaloWalls::Phase::kLate);
  with_walls_.clear();
}

void add_ghosts_to_owners(const char* operation, std::span<const TensorState* const> fields) {
  for (const TensorState* field : fields) {
    if (field->halo->walls != nullptr) field->halo->walls->negate(*field);
  }
  absl::InlinedVector<Tensor, kUsualFields> sums;
  absl::InlinedVector<Region, kUsualFields> arrays;
  for (const TensorState* field : fields)
    arrays.push_back(sums.emplace_back(array_for_sums(operation, *field)).region());
  absl::InlinedVector<PendingPlan::Part, kUsualFields> parts;
  for (const TensorState* field : fields)
    parts.push_back({&field->halo->plan.adjoint, {&arrays[parts.size()], 1}});
  const LineageScope scope = scope_of(fields);
  PendingPlan(*fields[0]->mesh().members, signature_of(operation, fields), parts).wait();

  for (size_t index = 0; index < fields.size(); ++index) {
    const TensorState& field = *fields[index];
    if (is_half(field.padded.dtype()))
      cast_sources(field.halo->plan, field.padded.region(), arrays[index]);
  }
}

void clear_ghosts(const TensorState& field) {
  const HaloPlan& plan = field.halo->plan;
  field.storage().begin_write("accumulate_halo");
  const Region padded = field.padded.region();
  const Scalar zero(padded.dtype, std::array<uint64_t, 2>().data());
  Assignments zeros;
  for_each_shell(plan.managed, plan.owned,
                 [&](const Box& ghosts) { zeros.fill(padded.subregion(ghosts), zero); });
  zeros.finish();
}

}  // namespace shardtensor::internal
