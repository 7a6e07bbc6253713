#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardtensor/io/array_writer.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/collective_io.h"

namespace shardtensor::internal {

/// One rank's part in writing a checkpoint. Destroying it unpublished leaves what was at the path.
struct CheckpointWrite {
  CheckpointWrite(const char* operation, const World& its_world, std::string its_path);

  /// Does not communicate, and keeps any error for `publish`.
  void write(const std::string& name, const std::vector<Chunk>& chunks);
  /// Collective. Throws on all ranks if any has failed.
  void publish();

  World world;
  std::string path;
  CollectiveIo ranks;
  std::map<std::string, ArrayWriter> writers;
  /// Until `publish`, its digests are of this rank's chunks only.
  Manifest manifest;
  std::unique_ptr<JointOutput> output;
};

}  // namespace shardtensor::internal
