#include "shardtensor/core/shard_tensor.h"

#include <algorithm>
#include <ostream>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/handle_group.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor {

ShardTensor& ShardTensor::operator=(const ShardTensor& other) & {
  if (this == &other) return *this;
  note_assignment(other);
  state_ = other.state_;
  return *this;
}

ShardTensor& ShardTensor::operator=(ShardTensor&& other) & noexcept {
  if (this == &other) return *this;
  note_assignment(other);
  if (std::exchange(other.is_registered_, false)) {
    if (internal::HandleEvents* events = internal::events_of(other.state_)) ++events->replacements;
    is_registered_ = true;
  }
  state_ = std::move(other.state_);
  return *this;
}

void ShardTensor::note_assignment(const ShardTensor& other) {
  internal::HandleEvents* events = internal::events_of(state_);
  if (events == nullptr || state_ == other.state_) return;
  events->was_assigned = true;
  if (std::exchange(is_registered_, false)) ++events->replacements;
}

void ShardTensor::fail_undefined(const char* operation) {
  internal::fail_argument("%s: the ShardTensor is undefined; assign one to it first", operation);
}

const ShardSpec& ShardTensor::spec() const { return state("spec").spec; }

DType ShardTensor::dtype() const { return state("dtype").local.dtype(); }

const Tensor& ShardTensor::local() const& {
  const internal::TensorState& self = state("local");
  if (self.grad_edge.node != nullptr) internal::note_leaving_graph(*this);
  self.complete();
  return self.local;
}

const Tensor& ShardTensor::local_with_halo() const& {
  const internal::TensorState& self = state("local_with_halo");
  internal::note_leaving_graph(*this);
  self.complete();
  return self.halo != nullptr ? self.padded : self.local;
}

const Tensor& ShardTensor::replicated_local() const {
  const internal::TensorState& self = state("item");
  if (shape().numel() != 1) {
    internal::fail_argument(
        "item: shape %s has %d elements, not one; reduce it, or use full_tensor()",
        to_string(shape()), shape().numel());
  }
  if (!std::ranges::all_of(placements(), &Placement::is_replicate)) {
    internal::fail_argument(
        "item: the tensor is placed %s, and item never communicates; redistribute it to "
        "Replicate() first, or use full_tensor()",
        to_string(placements()));
  }
  self.mesh().require_member("item");
  if (!self.local.device().is_cpu()) self.mesh().members->check("item");
  return local();
}

std::string to_string(const ShardTensor& tensor) {
  if (!tensor.defined()) return "ShardTensor(undefined)";
  return absl::StrFormat("ShardTensor(%s, %s)", to_string(tensor.dtype()),
                         to_string(tensor.spec()));
}

std::ostream& operator<<(std::ostream& out, const ShardTensor& tensor) {
  return out << to_string(tensor);
}

}  // namespace shardtensor
