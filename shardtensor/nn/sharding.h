#pragma once

// These calls spread the parameters of a module over the ranks. They change only layouts: every
// parameter keeps its global shape and values, and the module computes what it did before.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor::nn {

/// While this guard lives, each rank keeps only a shard of each parameter that this thread
/// registers, so that a model can be built that no rank could hold. The values are the same as
/// without it.
///
/// Those layouts are provisional. `shard_module` replaces them along its axis, and `DataParallel`
/// along all that are left. Build the module on the mesh that it is to run on.
class sharded_construction {  // NOLINT(readability-identifier-naming): it is named like no_grad.
 public:
  [[nodiscard]] sharded_construction();
  sharded_construction(const sharded_construction&) = delete;
  sharded_construction& operator=(const sharded_construction&) = delete;
  ~sharded_construction();

 private:
  bool was_in_force_;
};

struct ShardRuleOptions {
  /// The sharded dimension consists of this many equal blocks, such as heads, and is cut only
  /// between them. By default it may be cut anywhere.
  std::optional<int64_t> blocks = {};
  /// This says whether a weight is stored as [inputs, outputs]. By default those of the library's
  /// layers are taken as they are, and all others as [outputs, inputs].
  std::optional<bool> is_transposed = {};
};

/// A rule says how to shard the parameters that its pattern matches. The functions below make one.
///
/// The pattern is compared with the whole name of each parameter, and with that of its layer. In
/// it, `*` stands for any characters but dots, and `**` for any characters at all.
struct ShardRule {
  enum class Kind : uint8_t { kColumns, kRows, kHeads, kDim };

  std::string pattern = {};
  Kind kind = Kind::kColumns;
  int dim = 0;
  ShardRuleOptions options = {};
};

/// Shards a layer's outputs: that dimension of its weight, and its bias. From a replicated input,
/// each rank computes its own outputs, and sends nothing.
ShardRule column_parallel(std::string pattern, const ShardRuleOptions& options = {});
/// Shards the inputs of a layer's weight, and replicates its bias. From the outputs of a layer that
/// is `column_parallel` with as many blocks, each rank computes one term of the result.
ShardRule row_parallel(std::string pattern, const ShardRuleOptions& options = {});
/// Gives each rank whole key heads of a `MultiheadAttention`, and the query heads that use them.
ShardRule head_parallel(std::string pattern);
/// Shards one dimension of each parameter, which counts from the end if it is negative.
ShardRule shard_along(std::string pattern, int dim, const ShardRuleOptions& options = {});

/// Shards the parameters that the rules match along one axis of their mesh, which needs no name if
/// it is the only one. Every handle on such a parameter then stands for the sharded tensor, which
/// has no gradient yet. Call this before wrapping the module in `DataParallel`.
///
/// Every rank of the world calls this. It throws, and changes nothing, if a rule matches no
/// parameter, does not fit one, or disagrees with another rule about one.
void shard_module(Module& module, const std::vector<ShardRule>& rules,
                  const std::string& axis = {});

}  // namespace shardtensor::nn
