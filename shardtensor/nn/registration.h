#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardtensor/core/handle_group.h"

namespace shardtensor::internal {

/// A parameter or buffer of a module. The subclass keeps a handle of its own in a member: the one
/// that it registered, or the one that it was handed. This notices when that member is pointed at
/// another tensor, which the module's state would then lack.
class Registration {
 public:
  Registration(std::string name, const ShardTensor& value);

  const std::string& name() const { return name_; }
  const ShardTensor& tensor() const { return tensor_; }
  /// The handle for the subclass to keep. It is called once.
  ShardTensor hand_out();

  // These come before and after each call of the module.
  void begin_call() { moves_before_call_ = events_->moves; }
  void end_call() { was_swapped_ = was_swapped_ || events_->moves != moves_before_call_; }

  /// Throws in the name of `operation` if the member has been pointed at another tensor.
  void check(const char* operation, const std::string& prefix) const;

 private:
  std::string name_;
  ShardTensor tensor_;
  std::weak_ptr<const TensorState> registered_;
  std::weak_ptr<const TensorState> handed_out_;
  std::shared_ptr<HandleEvents> events_ = std::make_shared<HandleEvents>();
  int64_t moves_before_call_ = 0;
  bool was_swapped_ = false;
};

}  // namespace shardtensor::internal
