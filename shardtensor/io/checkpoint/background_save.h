#pragma once

#include <unistd.h>

#include <exception>
#include <future>
#include <thread>

#include "shardtensor/io/checkpoint/checkpoint_write.h"

namespace shardtensor::internal {

/// The state behind a `PendingSave`: a checkpoint that a thread is writing. A save that is still
/// under way when the program calls `exit` is published then.
class BackgroundSave {
 public:
  /// A snapshot holds copies of one rank's chunks, with the name of their tensor.
  using Snapshot = std::vector<std::pair<std::string, std::vector<Chunk>>>;

  BackgroundSave(std::unique_ptr<CheckpointWrite> write, Snapshot snapshot);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  /// Abandons the save without communicating, if it is still under way.
  ~BackgroundSave();

  // `publish` and `abandon` are collective, and do nothing once either has been called.
  void publish();
  void abandon();

  /// Returns whether an exception that was thrown after the save began is unwinding the stack.
  bool is_unwinding() const { return std::uncaught_exceptions() > exceptions_before_; }
  /// Returns whether this object is a copy in a forked child, which must leave the parent's save
  /// alone.
  bool is_inherited() const { return getpid() != process_; }

  /// Publishes the save to `path` that `world` has under way, if there is one. Collective.
  static void publish_earlier(const World& world, const std::string& path);

 private:
  static void publish_at_exit();
  void unregister();
  std::unique_ptr<CheckpointWrite> finish(const char* outcome);

  int exceptions_before_ = std::uncaught_exceptions();
  pid_t process_ = getpid();
  std::thread::id thread_ = std::this_thread::get_id();
  std::string normalized_path_;
  std::unique_ptr<CheckpointWrite> write_;
  // This member comes last, so that the thread ends before the other members are destroyed.
  std::future<void> writing_;
};

}  // namespace shardtensor::internal
