#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardtensor/io/array_writer.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/formats/safetensors_writer.h"

namespace shardtensor::internal {

/// One rank's state while it writes a checkpoint. If this is destroyed before `publish`, what was
/// at the path stays.
struct CheckpointWrite {
  CheckpointWrite(const char* operation, const World& its_world, std::string its_path);

  /// Returns the chunks into which the tensor `name` is cut. A packed tensor is one chunk.
  ChunkGrid grid_of(const std::string& name) const;
  /// Writes chunks of the tensor `name`. It does not communicate, and keeps any error for `publish`
  /// to throw.
  void write(const std::string& name, const std::vector<Chunk>& chunks);
  /// Returns once all that this rank has written is on the disk. It keeps any error, as `write`
  /// does.
  void finish_writing();
  /// Writes the manifest and moves the checkpoint to its path. It is collective, and throws on all
  /// ranks if any has failed.
  void publish();

  World world;
  std::string path;
  CollectiveIo ranks;
  /// Each tensor that is not packed has a writer.
  std::map<std::string, ArrayWriter> writers;
  /// Until `publish`, the manifest's digests cover this rank's chunks only.
  Manifest manifest;
  std::unique_ptr<CollectiveOutput> output;
  /// This is null if no tensor is packed. It closes its file before `output` is removed, which NFS
  /// needs.
  std::unique_ptr<SafetensorsWriter> packed;
};

}  // namespace shardtensor::internal
