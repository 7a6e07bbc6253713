#include "shardtensor/nn/registration.h"

#include <utility>

#include "shardtensor/base/fail.h"

namespace shardtensor::internal {

Registration::Registration(std::string name, const ShardTensor& value)
    : name_(std::move(name)),
      tensor_(new_handle_group(value, std::make_shared<HandleEvents>())),
      registered_(value.shared_state()) {
  events_of(value.shared_state())->was_assigned = false;
}

ShardTensor Registration::hand_out() {
  ShardTensor handle = new_handle_group(tensor_, events_);
  handed_out_ = handle.shared_state();
  return handle;
}

// Assigning to a local copy of the member is harmless, and leaves the member in its group.
void Registration::check(const char* operation, const std::string& prefix) const {
  const auto is_registered_handle_lost = [&] {
    return registered_.use_count() == 1 && events_of(registered_.lock())->was_assigned;
  };
  if (!was_swapped_ &&
      !(handed_out_.expired() && (events_->was_assigned || is_registered_handle_lost())))
    return;
  fail_argument(
      "%s: the module has assigned another tensor to its handle on \"%s%s\", which leaves the "
      "registered one behind; write in place, as in assign(handle, value) or handle += value, "
      "under "
      "no_grad for a parameter",
      operation, prefix, name_);
}

}  // namespace shardtensor::internal
