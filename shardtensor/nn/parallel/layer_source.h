#pragma once

#include <map>
#include <optional>
#include <vector>

#include "shardtensor/core/saved.h"
#include "shardtensor/nn/parallel/parameter_shards.h"

namespace shardtensor::internal {

/// Gathers again, for `backward`, the parameters that one call of a layer has saved.
class LayerSource final : public SavedSource {
 public:
  explicit LayerSource(int axis) : axis_(axis) {}

  /// Records that a gradient needs a gathered copy of `shard`, which it will fetch as `index`.
  void add(int index, const ShardTensor& shard);

  Tensor fetch(int index, const char* name) override;
  void prefetch() override;
  void release() noexcept override { gather_.reset(); }

 private:
  int axis_;
  std::map<int, Saved> shards_;
  /// This gathers all the shards, in order.
  std::optional<ParameterGather> gather_;
};

}  // namespace shardtensor::internal
