#pragma once

#include <absl/functional/function_ref.h>
#include <unistd.h>

#include <exception>
#include <functional>
#include <future>
#include <thread>

namespace shardtensor::internal {

/// Something that writes files on a thread, and that all ranks then have to finish together. Work
/// that is still under way when the program calls `exit` is finished then.
class BackgroundWork {
 public:
  BackgroundWork(const BackgroundWork&) = delete;
  BackgroundWork& operator=(const BackgroundWork&) = delete;
  /// The destructor of a derived class has to call `mark_finished` first.
  virtual ~BackgroundWork() = default;

  /// Waits for the thread, and makes what it wrote visible. It does nothing if no work is under
  /// way. Collective.
  virtual void finish() = 0;

  /// Returns whether an exception that was thrown after this object was made is unwinding the
  /// stack.
  bool is_unwinding() const { return std::uncaught_exceptions() > exceptions_before_; }
  /// Returns whether this object is a copy in a forked child, which must leave the files alone.
  bool is_inherited() const { return getpid() != process_; }

 protected:
  /// `operation` names the call that starts the work, for error messages.
  explicit BackgroundWork(const char* operation) : operation_(operation) {}

  /// Runs `write` on a new thread. The work is under way from now until `mark_finished`.
  [[nodiscard]] std::future<void> start(std::function<void()> write);
  void mark_finished();

  /// Returns the earliest work under way that `matches`, or null. The order is the same on all
  /// ranks.
  static BackgroundWork* find(absl::FunctionRef<bool(const BackgroundWork*)> matches);

 private:
  static void finish_all_at_exit();

  const char* operation_;
  int exceptions_before_ = std::uncaught_exceptions();
  pid_t process_ = getpid();
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace shardtensor::internal
