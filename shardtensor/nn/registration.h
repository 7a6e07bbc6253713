#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/core/handle_group.h"
#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Tracks a parameter or buffer of a module. The subclass keeps a handle of its own in a member:
/// the one that it registered, or the one that it was handed. This notices when that member is
/// pointed at another tensor, which the module's state would then lack.
class Registration {
 public:
  /// `value` is what is registered: the subclass's `argument`, or a copy of that.
  Registration(std::string name, const ShardTensor& value, const ShardTensor& argument);

  const std::string& name() const { return name_; }
  const ShardTensor& tensor() const { return tensor_; }
  /// Returns the handle for the subclass to keep. It is called once.
  ShardTensor hand_out();

  // These come before and after each call of the module, and throw as `check` does.
  void begin_call();
  void end_call();
  /// Records that the module has been moved, and its members with it.
  void note_move() { replacements_at_first_call_ = std::nullopt; }

  /// Throws if the member has been pointed at another tensor. `prefix` goes before the name.
  void check(const std::string& prefix) const;

  /// Returns the parameters that `module` has registered itself, without those of its children.
  static std::vector<Registration>& parameters_of(nn::Module& module) { return module.parameters_; }

  /// Along these axes of its mesh, a parameter still has the provisional layout that it got from
  /// `nn::sharded_construction`. Of tied parameters, only the first registration has any.
  std::vector<int>& provisional_axes() { return provisional_axes_; }

 private:
  bool is_replaced() const;
  int64_t replacements_of_argument() const;

  std::string name_;
  ShardTensor tensor_;
  std::weak_ptr<const TensorState> registered_;
  std::weak_ptr<const TensorState> handed_out_;
  /// This is the argument, if a copy of it was registered. It is reset once the result is seen to
  /// be kept.
  std::weak_ptr<const TensorState> copied_argument_;
  std::shared_ptr<HandleEvents> events_ = std::make_shared<HandleEvents>();
  // A constructor may move handles about, so the count starts later.
  std::optional<int64_t> replacements_at_first_call_;
  int64_t replacements_of_argument_before_call_ = 0;
  bool was_argument_replaced_ = false;
  std::vector<int> provisional_axes_;
};

}  // namespace shardtensor::internal
