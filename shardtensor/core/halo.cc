#include "shardtensor/core/halo.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <span>
#include <utility>

#include "shardtensor/base/fail.h"
#include "shardtensor/core/halo_round.h"
#include "shardtensor/core/move.h"

namespace shardtensor {
namespace internal {
namespace {

using Fields = absl::InlinedVector<const TensorState*, 8>;

// Each lap of a repeating edge is a box of the plan.
constexpr int64_t kMostLaps = 1024;

HaloOptions checked_options(HaloOptions options, const Shape& shape, DType dtype) {
  if (options.boundary.empty()) options.boundary.resize(shape.size());
  const bool has_all_widths = std::ssize(options.width) == shape.size();
  if (!has_all_widths || std::ssize(options.boundary) != shape.size()) {
    fail_argument(
        "with_halo: got %d %s for shape %s; give one per dimension, with width 0 where there is no "
        "halo",
        has_all_widths ? options.boundary.size() : options.width.size(),
        has_all_widths ? "boundaries" : "widths", to_string(shape));
  }
  Shape padded = shape;
  const auto add_side = [&](int64_t width, Edge& edge, int dim) {
    if (width < 0 || __builtin_add_overflow(padded[dim], width, &padded[dim])) {
      fail_argument("with_halo: width %d on dimension %d %s; use a width of 0 or a few cells",
                    width, dim, width < 0 ? "is negative" : "overflows 64 bits");
    }
    const bool repeats = edge.kind == Edge::Kind::kPeriodic || edge.kind == Edge::Kind::kReflect;
    if (repeats && shape[dim] > 1 && width / shape[dim] >= kMostLaps) {
      fail_argument(
          "with_halo: width %d would repeat the %d cells of dimension %d at least %d "
          "times; use a smaller width",
          width, shape[dim], dim, kMostLaps);
    }
    edge.value = edge.value.to(dtype, "with_halo");
  };
  for (int dim = 0; dim < shape.size(); ++dim) {
    add_side(options.width[dim].before, options.boundary[dim].before, dim);
    add_side(options.width[dim].after, options.boundary[dim].after, dim);
  }
  check_shape("with_halo", padded, item_size(dtype));
  return options;
}

// The distinct fields, or none on a rank outside their mesh.
Fields checked_fields(const char* operation, std::span<const ShardTensor> tensors) {
  Fields fields;
  for (const ShardTensor& tensor : tensors) {
    const TensorState* field = &tensor.state(operation);
    if (field->halo == nullptr) {
      fail_argument("%s: %s has no ghost cells; make it with with_halo", operation,
                    to_string(tensor));
    }
    if (tensor.mesh() != tensors[0].mesh()) {
      fail_argument("%s: the fields are on %s and %s; use one call per mesh", operation,
                    to_string(tensors[0].mesh()), to_string(tensor.mesh()));
    }
    if (field->mesh().coordinate && std::ranges::count(fields, field) == 0) fields.push_back(field);
  }
  return fields;
}

void exchange(const char* operation, std::span<const ShardTensor> tensors) {
  const Fields fields = checked_fields(operation, tensors);
  if (!fields.empty()) fields[0]->mesh().members->wait(start_filling_ghosts(operation, fields));
}

void accumulate(std::span<const ShardTensor> tensors) {
  const Fields fields = checked_fields("accumulate_halo", tensors);
  if (!fields.empty()) add_ghosts_to_owners("accumulate_halo", fields);
  for (const TensorState* field : fields) clear_ghosts(*field);
}

}  // namespace
}  // namespace internal

ShardTensor with_halo(const ShardTensor& tensor, const HaloOptions& options) {
  constexpr const char* kOperation = "with_halo";
  const internal::TensorState& source = tensor.state(kOperation);
  const ShardSpec spec(
      tensor.mesh(), source.layout().with_placements(
                         kOperation, internal::replace_partial(tensor.placements(), Replicate())));
  ShardTensor field = internal::move_to(
      kOperation, tensor, spec,
      internal::make_halo(spec,
                          internal::checked_options(options, tensor.shape(), tensor.dtype())));
  if (spec.mesh().is_member() && !options.corners) internal::clear_ghosts(field.state(kOperation));
  internal::exchange(kOperation, {&field, 1});
  return field;
}

void exchange_halo(const ShardTensor& field) { internal::exchange("exchange_halo", {&field, 1}); }

void exchange_halo(const std::vector<ShardTensor>& fields) {
  internal::exchange("exchange_halo", fields);
}

HaloExchange start_halo_exchange(const ShardTensor& field) {
  return start_halo_exchange(std::vector<ShardTensor>{field});
}

HaloExchange start_halo_exchange(const std::vector<ShardTensor>& fields) {
  return HaloExchange(fields);
}

void accumulate_halo(const ShardTensor& field) { internal::accumulate({&field, 1}); }

void accumulate_halo(const std::vector<ShardTensor>& fields) { internal::accumulate(fields); }

HaloExchange::HaloExchange(std::vector<ShardTensor> fields) {
  // Under the name of the blocking form, which other ranks may be using.
  const internal::Fields own = internal::checked_fields("start_halo_exchange", fields);
  if (own.empty()) return;
  ticket_ = internal::start_filling_ghosts("exchange_halo", own);
  fields_ = std::move(fields);
}

HaloExchange::HaloExchange(HaloExchange&& other) noexcept
    : fields_(std::exchange(other.fields_, {})), ticket_(other.ticket_) {}

HaloExchange& HaloExchange::operator=(HaloExchange&& other) noexcept {
  wait_quietly();
  fields_ = std::exchange(other.fields_, {});
  ticket_ = other.ticket_;
  return *this;
}

HaloExchange::~HaloExchange() { wait_quietly(); }

void HaloExchange::wait() {
  const std::vector<ShardTensor> fields = std::exchange(fields_, {});
  if (!fields.empty()) fields[0].mesh().state().members->wait(ticket_);
}

void HaloExchange::wait_quietly() noexcept {
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The mesh has failed, and says so in the next call.
  }
}

}  // namespace shardtensor
