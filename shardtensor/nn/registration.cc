#include "shardtensor/nn/registration.h"

#include <utility>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

Registration::Registration(std::string name, const ShardTensor& value, const ShardTensor& argument)
    : name_(std::move(name)),
      tensor_(new_handle_group(value, std::make_shared<HandleEvents>())),
      registered_(value.shared_state()) {
  events_of(value.shared_state())->was_assigned = false;
  if (value.shared_state() == argument.shared_state()) {
    argument.mark_as_registered();
  } else {
    copied_argument_ = argument.shared_state();
  }
}

ShardTensor Registration::hand_out() {
  ShardTensor handle = new_handle_group(tensor_, events_);
  handle.mark_as_registered();
  handed_out_ = handle.shared_state();
  return handle;
}

int64_t Registration::replacements_of_argument() const {
  return events_of(registered_.lock())->replacements;
}

void Registration::begin_call() {
  check("");
  if (!handed_out_.expired()) copied_argument_.reset();
  if (!copied_argument_.expired()) {
    fail_argument(
        "Module: \"%s\" was registered as a copy, but the module has kept the original instead, "
        "which would never be updated; keep the result, as in weight_ = register_parameter(name, "
        "value)",
        name_);
  }
  if (!replacements_at_first_call_) replacements_at_first_call_ = events_->replacements;
  replacements_of_argument_before_call_ = replacements_of_argument();
}

// Outside a call, the argument may be a variable of the program's, which it is free to reuse.
void Registration::end_call() {
  if (handed_out_.expired() && replacements_of_argument() != replacements_of_argument_before_call_)
    was_argument_replaced_ = true;
  check("");
}

// Assigning to a copy of the member is harmless, and leaves the member in its group.
bool Registration::is_replaced() const {
  if (was_argument_replaced_ ||
      replacements_at_first_call_.value_or(events_->replacements) != events_->replacements)
    return true;
  const bool is_argument_gone = registered_.use_count() == 1;
  return handed_out_.expired() &&
         (events_->was_assigned ||
          (is_argument_gone && events_of(registered_.lock())->was_assigned));
}

void Registration::check(const std::string& prefix) const {
  if (!is_replaced()) return;
  fail_argument(
      "Module: it has assigned another tensor to its handle on \"%s%s\", which leaves the "
      "registered one behind; write in place, as in assign(handle, value) or handle += value, "
      "under no_grad for a parameter",
      prefix, name_);
}

}  // namespace shardtensor::internal
