#include "shardtensor/nn/parallel/layer_source.h"

#include <iterator>
#include <utility>

namespace shardtensor::internal {

void LayerSource::add(int index, const ShardTensor& shard) {
  if (shards_.contains(index)) return;
  release();
  shards_[index].keep(shard);
}

Tensor LayerSource::fetch(int index, const char* name) {
  const auto shard = shards_.find(index);
  // This throws if the parameter has been overwritten, as by an optimizer's step.
  shard->second.get(name);
  prefetch();
  return gather_->wait()[std::distance(shards_.begin(), shard)].local();
}

void LayerSource::prefetch() {
  if (gather_) return;
  std::vector<ShardTensor> shards;
  shards.reserve(shards_.size());
  for (const auto& [index, saved] : shards_) shards.push_back(saved.unchecked());
  gather_.emplace("backward", std::move(shards), axis_);
}

}  // namespace shardtensor::internal
