#pragma once

#include "shardtensor/io/background_work.h"
#include "shardtensor/io/checkpoint/checkpoint_write.h"

namespace shardtensor::internal {

/// The state behind a `PendingSave`: a checkpoint that a thread is writing.
class BackgroundSave final : public BackgroundWork {
 public:
  /// A snapshot holds copies of one rank's chunks, with the name of their tensor.
  using Snapshot = std::vector<std::pair<std::string, std::vector<Chunk>>>;

  BackgroundSave(std::unique_ptr<CheckpointWrite> write, Snapshot snapshot);
  /// Abandons the save without communicating, if it is still under way.
  ~BackgroundSave() override;

  // `finish` and `abandon` are collective, and do nothing once either has been called.
  void finish() override;
  void abandon();

  /// Publishes the save to `path` that `world` has under way, if there is one. Collective.
  static void publish_earlier(const World& world, const std::string& path);

 private:
  std::unique_ptr<CheckpointWrite> take_written(const char* outcome);

  std::string normalized_path_;
  std::unique_ptr<CheckpointWrite> write_;
  // This member comes last, so that the thread ends before the other members are destroyed.
  std::future<void> writing_;
};

}  // namespace shardtensor::internal
