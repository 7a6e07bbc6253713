#include "shardtensor/io/checkpoint/checkpoint_write.h"

#include "shardtensor/collectives/world_state.h"
#include "shardtensor/io/checkpoint/packed_tensors.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/compression.h"

namespace shardtensor::internal {

CheckpointWrite::CheckpointWrite(const char* operation, const World& its_world,
                                 std::string its_path)
    : world(its_world),
      path(std::move(its_path)),
      ranks(operation, world.state().control(), subject_of(operation, path)) {}

ChunkGrid CheckpointWrite::grid_of(const std::string& name) const {
  const ManifestEntry& entry = manifest.at(name);
  if (!entry.offset) return writers.at(name).grid();
  return {entry.shape, even_chunks(entry.shape, item_size(entry.dtype), kMaxPackedBytes)};
}

void CheckpointWrite::write(const std::string& name, const std::vector<Chunk>& chunks) {
  ranks.attempt([&] {
    with_error_subject("has a tensor " + in_quotes(name) + " that", [&] {
      ManifestEntry& entry = manifest.at(name);
      if (!entry.offset) {
        entry.digest += writers.at(name).write(output->folder(), chunks);
        return;
      }
      const Tensor& values = chunks.at(0).values;
      packed->write(output->folder(), *entry.offset, values);
      const Region region = values.region();
      entry.digest = crc32c({region.data, region.data + region.bytes()});
    });
  });
}

void CheckpointWrite::finish_writing() {
  if (packed != nullptr) ranks.attempt([&] { packed->finish(); });
  packed = nullptr;
}

void CheckpointWrite::publish() {
  finish_writing();
  std::vector<uint64_t> digests;
  for (const auto& [name, entry] : manifest) digests.push_back(entry.digest);
  digests = ranks.sums(digests);
  for (size_t index = 0; auto& [name, entry] : manifest) entry.digest = digests[index++];
  ranks.attempt([&] {
    if (ranks.is_first())
      output->folder().write(joined_key(kStagedKey, "zarr.json"), format_manifest(manifest));
  });
  output->publish(ranks);
}

}  // namespace shardtensor::internal
