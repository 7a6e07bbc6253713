#include "shardtensor/core/halo.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/halo_options_check.h"
#include "shardtensor/core/halo_round.h"
#include "shardtensor/core/halo_walls.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/mesh/mesh_call.h"

namespace shardtensor {
namespace internal {
namespace {

using Fields = absl::InlinedVector<const TensorState*, 8>;

// Returns the distinct fields, or none on a rank outside their mesh.
Fields checked_fields(const char* operation, std::span<const ShardTensor> tensors) {
  Fields fields;
  for (const ShardTensor& tensor : tensors) {
    const TensorState* field = &tensor.state(operation);
    if (field->halo == nullptr) {
      fail_argument("%s: %s has no ghost cells; make it with with_halo or from_local_with_halo",
                    operation, to_string(tensor));
    }
    if (tensor.mesh() != tensors[0].mesh()) {
      fail_argument("%s: the fields are on %s and %s; use one call per mesh", operation,
                    to_string(tensors[0].mesh()), to_string(tensor.mesh()));
    }
    if (field->mesh().coordinate && std::ranges::count(fields, field) == 0) fields.push_back(field);
  }
  return fields;
}

void note_ghosts_filled(std::span<const ShardTensor> tensors) {
  for (const ShardTensor& tensor : tensors) {
    const TensorState& field = tensor.state("exchange_halo");
    field.ghosts_filled_at = field.storage().version();
  }
}

// This primitive adds a field's ghost cells to their owners. It takes the field twice, as what it
// reads and as what it overwrites. For derivatives, the ghost cells count as filled from the
// field's value. Apart from the values of edges, filling and then adding is its own adjoint.
class AccumulateHalo final : public Primitive {
 public:
  explicit AccumulateHalo(std::shared_ptr<const Halo> halo)
      : Primitive(Effect::kWrite), halo_(std::move(halo)) {}

  uint64_t hash() const override { return hash_of("AccumulateHalo"); }

  // The caller has done the exchange, for all its fields in one round.
  Tensors evaluate(Inputs inputs) const override {
    const TensorState& field = *inputs[1].shared_state();
    if (field.mesh().coordinate) clear_ghosts(field);
    return {inputs[1]};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return {linear_part(context.gradient(), context.spec_of(0)), {}};
  }
  Tensors jvp(const ForwardContext& context) const override {
    return {linear_part(context.tangent(), context.inputs[0].spec())};
  }

 private:
  ShardTensor linear_part(const ShardTensor& x, const ShardSpec& spec) const {
    ShardTensor field = with_halo(reshard_if_needed(x, spec), without_constants(halo_->options));
    accumulate_halo(field);
    return field;
  }

  std::shared_ptr<const Halo> halo_;
};

void require_filled_ghosts(const char* operation, const ShardTensor& tensor) {
  if (!is_differentiated(tensor)) return;
  require_writable(operation, tensor);
  const TensorState& field = tensor.state(operation);
  if (field.ghosts_filled_at == field.storage().version()) return;
  fail_argument(
      "%s: %s needs a gradient, but has changed since its ghost cells were filled; call "
      "exchange_halo first, or pass its detach()",
      operation, to_string(tensor));
}

// Ghost cells that have been filled hold the values of the walls, which `AccumulateHalo` takes as
// constants.
void require_constant_walls(const char* operation, const ShardTensor& tensor) {
  const TensorState& field = tensor.state(operation);
  if (field.ghosts_filled_at != field.storage().version()) return;
  for (const WallFace& face : faces_of(field.halo.get())) {
    if (!is_differentiated(face.values)) continue;
    fail_argument(
        "%s: the ghost cells hold the values of a wall of dimension %d, whose gradient would be "
        "lost; give the wall their detach(), or deposit in zeros_like(field)",
        operation, face.dim);
  }
}

std::string describe_field(const TensorState& field) {
  std::string text = to_string(field.spec) + " with halo widths";
  for (const Sides<int64_t>& width : field.halo->options.width)
    absl::StrAppendFormat(&text, " {%d, %d}", width.before, width.after);
  return text;
}

void fill_ghosts(const char* operation, std::span<const TensorState* const> fields) {
  const auto describe = [&] { return describe_field(*fields[0]); };
  // The ghost cells reach the graph only through `local_map`, which follows the walls' values.
  const no_grad guard;
  GhostFill(operation, fields, PendingPlan::Reads::kUntilComplete, describe).wait(describe);
}

void exchange(std::span<const ShardTensor> tensors) {
  constexpr const char* kOperation = "exchange_halo";
  if (tensors.empty()) return;
  const MeshCall call(tensors[0].state(kOperation).mesh(), kOperation, tensors[0]);
  const Fields fields = checked_fields(kOperation, tensors);
  if (!fields.empty()) fill_ghosts(kOperation, fields);
  note_ghosts_filled(tensors);
}

void accumulate(std::span<const ShardTensor> tensors) {
  constexpr const char* kOperation = "accumulate_halo";
  if (tensors.empty()) return;
  const OperatorCall call(kOperation, tensors[0]);
  const Fields fields = checked_fields(kOperation, tensors);
  for (const ShardTensor& tensor : tensors) {
    require_filled_ghosts(kOperation, tensor);
    require_constant_walls(kOperation, tensor);
  }
  for (const ShardTensor& tensor : tensors)
    tensor.state(kOperation).storage().begin_write(kOperation);
  if (!fields.empty()) add_ghosts_to_owners(kOperation, fields);
  std::set<const TensorState*> done;
  for (const ShardTensor& tensor : tensors) {
    const TensorState& field = tensor.state(kOperation);
    if (done.insert(&field).second)
      dispatch(AccumulateHalo(field.halo), std::array{tensor, tensor});
  }
}

}  // namespace
}  // namespace internal

ShardTensor with_halo(const ShardTensor& tensor, const HaloOptions& options) {
  constexpr const char* kOperation = "with_halo";
  const internal::TensorState& source = tensor.state(kOperation);
  const internal::OperatorCall call(kOperation, tensor);
  const ShardSpec spec(
      tensor.mesh(), source.layout().with_placements(
                         kOperation, internal::replace_partial(tensor.placements(), Replicate())));
  ShardTensor field = internal::redistribute_as(
      kOperation, tensor, spec,
      internal::make_halo(
          spec, internal::checked_halo_options(kOperation, options, spec, tensor.dtype())));
  if (spec.mesh().is_member()) {
    const internal::TensorState* state = &field.state(kOperation);
    const internal::HaloPlan& plan = state->halo->plan;
    internal::for_each_shell(internal::whole(plan.padded_shape),
                             options.corners ? plan.managed : plan.owned,
                             [&](const Box& unfilled) { state->padded.slice(unfilled).fill(0); });
    internal::fill_ghosts(kOperation, {&state, 1});
  }
  internal::note_ghosts_filled({&field, 1});
  return field;
}

void exchange_halo(const ShardTensor& field) { internal::exchange({&field, 1}); }

void exchange_halo(const std::vector<ShardTensor>& fields) { internal::exchange(fields); }

HaloExchange start_halo_exchange(const ShardTensor& field) {
  return start_halo_exchange(std::vector<ShardTensor>{field});
}

HaloExchange start_halo_exchange(const std::vector<ShardTensor>& fields) {
  return HaloExchange(fields);
}

void accumulate_halo(const ShardTensor& field) { internal::accumulate({&field, 1}); }

void accumulate_halo(const std::vector<ShardTensor>& fields) { internal::accumulate(fields); }

HaloExchange::HaloExchange(std::vector<ShardTensor> fields) {
  constexpr const char* kOperation = "start_halo_exchange";
  if (fields.empty()) return;
  const internal::MeshCall call(fields[0].state(kOperation).mesh(), kOperation, fields[0]);
  const internal::Fields own = internal::checked_fields(kOperation, fields);
  internal::note_ghosts_filled(fields);
  if (own.empty()) return;
  // Fields may share a storage, and an earlier exchange may still be using it.
  std::set<const internal::Storage*> storages;
  for (const internal::TensorState* field : own) storages.insert(&field->storage());
  for (const internal::Storage* storage : storages) storage->finish_before_writing(nullptr);
  const no_grad guard;
  // The call has the name of the blocking form, which other ranks may be using.
  fill_ = std::make_shared<internal::GhostFill>("exchange_halo", own,
                                                internal::PendingPlan::Reads::kAtStart);
  const auto finish = [pending = std::weak_ptr(fill_)] {
    if (const std::shared_ptr<internal::GhostFill> fill = pending.lock()) fill->wait();
  };
  for (const internal::Storage* storage : storages) storage->finish_before_writing(finish);
  fields_ = std::move(fields);
}

HaloExchange::HaloExchange(HaloExchange&& other) noexcept
    : fields_(std::exchange(other.fields_, {})), fill_(std::move(other.fill_)) {}

HaloExchange& HaloExchange::operator=(HaloExchange&& other) noexcept {
  wait_quietly();
  fields_ = std::exchange(other.fields_, {});
  fill_ = std::move(other.fill_);
  return *this;
}

HaloExchange::~HaloExchange() { wait_quietly(); }

void HaloExchange::wait() {
  const std::vector<ShardTensor> fields = std::exchange(fields_, {});
  const std::shared_ptr<internal::GhostFill> fill = std::move(fill_);
  if (fields.empty()) return;
  const internal::TracedCall call(fields[0].mesh().world(), "HaloExchange::wait", fields[0]);
  fill->wait();
}

void HaloExchange::wait_quietly() noexcept {
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The mesh has failed, and says so in the next call.
  }
}

}  // namespace shardtensor
