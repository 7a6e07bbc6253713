#include "shardtensor/io/checkpoint/checkpoint_write.h"

#include "shardtensor/collectives/world_state.h"
#include "shardtensor/io/errors.h"

namespace shardtensor::internal {

CheckpointWrite::CheckpointWrite(const char* operation, const World& its_world,
                                 std::string its_path)
    : world(its_world),
      path(std::move(its_path)),
      ranks(operation, world.state().control(), subject_of(operation, path)) {}

void CheckpointWrite::write(const std::string& name, const std::vector<Chunk>& chunks) {
  ranks.attempt([&] {
    with_error_subject("has a tensor " + in_quotes(name) + " that", [&] {
      manifest.at(name).digest += writers.at(name).write(output->folder(), chunks);
    });
  });
}

void CheckpointWrite::publish() {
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
