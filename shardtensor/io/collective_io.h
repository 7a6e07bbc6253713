#pragma once

// These types keep the ranks of one file operation in step, so that they succeed or fail together.

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "shardtensor/collectives/process_group.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/io/staging.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Runs the steps of one call on every rank of a group, and makes any rank's error that of all.
/// Each error's message starts with `subject`.
class CollectiveIo {
 public:
  CollectiveIo(const char* operation, ProcessGroup& group, std::string subject)
      : operation_(operation), group_(&group), subject_(std::move(subject)) {}

  bool is_first() const { return group_->index() == 0; }

  /// Runs `fn` unless an earlier step has failed on this rank, and keeps its error for `agree`. It
  /// does not communicate.
  void attempt(absl::FunctionRef<void()> fn);
  /// Attempts `fn`, and then throws on every rank the error of the lowest rank that has failed.
  void agree(absl::FunctionRef<void()> fn = [] {});
  /// Throws unless all ranks have the same `text`.
  void require_same(const std::string& text) const;
  /// Throws unless the members of each tensor's mesh have computed it alike, as their lineages
  /// show.
  void require_same_lineages(const std::map<std::string, ShardTensor>& tensors) const;
  /// Returns the elementwise sums of all ranks' `terms`, modulo 2^64.
  std::vector<uint64_t> sums(const std::vector<uint64_t>& terms) const;
  /// Compares the overall checksum of `array`, if it has one. The ranks share the work.
  void verify(const StoreNode& array);

 private:
  const char* operation_;
  ProcessGroup* group_;
  std::string subject_;
  std::optional<Error> error_;
};

/// A file or folder that the ranks build together under the key `kStagedKey` of `folder()`, and
/// then move to its path with `publish`.
class CollectiveOutput {
 public:
  /// A check throws if what is at the given path must not be replaced.
  using Check = std::function<void(const std::string& path)>;

  /// The first rank runs `check` before it touches anything, and again before it publishes. It also
  /// runs `create` before the other ranks go on.
  CollectiveOutput(CollectiveIo& ranks, const std::string& path, Check check,
                   absl::FunctionRef<void(const Folder&)> create);

  const Folder& folder() const { return folder_; }
  void publish(CollectiveIo& ranks);

 private:
  Check check_;
  // The path is absolute, since the program may change its working folder while a save is under
  // way.
  std::string path_;
  std::unique_ptr<Staging> staging_;
  Folder folder_;
};

/// Reads this rank's shard of the part of `array` that starts at `origin` and is laid out by
/// `spec`. It does not communicate.
ShardTensor read_own_shard(const StoreNode& array, const Shape& origin, const ShardSpec& spec);

}  // namespace shardtensor::internal
