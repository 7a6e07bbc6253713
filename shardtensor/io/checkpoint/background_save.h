#pragma once

#include <unistd.h>

#include <exception>
#include <future>
#include <thread>

#include "shardtensor/io/checkpoint/checkpoint_write.h"

namespace shardtensor::internal {

/// A checkpoint that a thread is writing, which stands behind a `PendingSave`. One that is still
/// under way when the program calls `exit` is published then.
class BackgroundSave {
 public:
  /// This holds copies of a rank's chunks, by the tensor's name.
  using Snapshot = std::vector<std::pair<std::string, std::vector<Chunk>>>;

  BackgroundSave(std::unique_ptr<CheckpointWrite> write, Snapshot snapshot);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  /// Abandons the save without communicating, if it is still under way.
  ~BackgroundSave();

  // These two are collective, and do nothing once either has been called.
  void publish();
  void abandon();

  /// Whether an exception is unwinding the stack that was not when the save began.
  bool is_unwinding() const { return std::uncaught_exceptions() > exceptions_before_; }
  /// Whether this is a copy in a forked child, which must leave the parent's save alone.
  bool is_inherited() const { return getpid() != process_; }

  /// Publishes the save to `path` that `world` has under way, if there is one. Collective.
  static void publish_earlier(const World& world, const std::string& path);

 private:
  static void publish_at_exit();
  void unlist();
  std::unique_ptr<CheckpointWrite> finish(const char* outcome);

  int exceptions_before_ = std::uncaught_exceptions();
  pid_t process_ = getpid();
  std::thread::id thread_ = std::this_thread::get_id();
  std::string place_;
  std::unique_ptr<CheckpointWrite> write_;
  // This comes last, so that the thread ends before the rest.
  std::future<void> writing_;
};

}  // namespace shardtensor::internal
