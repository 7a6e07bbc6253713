#include "shardtensor/core/handle_group.h"

#include <utility>

#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {
namespace {

// This is the deleter of a group's reference count.
struct GroupRelease {
  void operator()(const TensorState* /*state*/) { original.reset(); }

  std::shared_ptr<const TensorState> original;
  std::shared_ptr<HandleEvents> events;
};

}  // namespace

ShardTensor new_handle_group(const ShardTensor& tensor, std::shared_ptr<HandleEvents> events) {
  const std::shared_ptr<const TensorState>& state = tensor.shared_state();
  if (state->ungrouped_events == nullptr)
    state->ungrouped_events = std::make_shared<HandleEvents>();
  return ShardTensor(
      std::shared_ptr<const TensorState>(state.get(), GroupRelease{state, std::move(events)}));
}

HandleEvents* events_of(const std::shared_ptr<const TensorState>& handle) {
  if (handle == nullptr || handle->ungrouped_events == nullptr) return nullptr;
  const auto* group = std::get_deleter<GroupRelease>(handle);
  return (group != nullptr ? group->events : handle->ungrouped_events).get();
}

}  // namespace shardtensor::internal
