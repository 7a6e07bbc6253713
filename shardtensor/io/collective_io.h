#pragma once

// What the ranks of one call do in step.

#include <functional>
#include <memory>
#include <optional>

#include "shardtensor/collectives/process_group.h"
#include "shardtensor/io/staging.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

class CollectiveIo {
 public:
  CollectiveIo(const char* operation, ProcessGroup& group, std::string subject)
      : operation_(operation), group_(&group), subject_(std::move(subject)) {}

  bool is_first() const { return group_->index() == 0; }

  /// Runs `fn` unless something has failed here, and keeps its error for `agree`.
  void attempt(absl::FunctionRef<void()> fn);
  /// Likewise, and then throws the first of any rank's errors.
  void agree(absl::FunctionRef<void()> fn = [] {});
  /// Throws unless all ranks have the same `text`.
  void require_same(const std::string& text) const;
  /// Of all ranks' `terms`, modulo 2^64.
  std::vector<uint64_t> sums(const std::vector<uint64_t>& terms) const;
  /// Compares the overall checksum of `array`, if it has one. The ranks share the work.
  void verify(const Stored& array);

 private:
  const char* operation_;
  ProcessGroup* group_;
  std::string subject_;
  std::optional<Error> error_;
};

/// A file or folder that the ranks build under `kStagedKey` of `folder()`, and then publish.
class JointOutput {
 public:
  /// Throws if what is at the path that it is given must not be replaced.
  using Check = std::function<void(const std::string& path)>;

  /// The first rank runs `check` before it touches anything and again before it publishes, and
  /// `create` before others go on.
  JointOutput(CollectiveIo& ranks, const std::string& path, Check check,
              absl::FunctionRef<void(const Folder&)> create);

  const Folder& folder() const { return folder_; }
  void publish(CollectiveIo& ranks);

 private:
  Check check_;
  // It is absolute, since the program may change its folder while a save is under way.
  std::string path_;
  std::unique_ptr<Staging> staging_;
  Folder folder_;
};

/// `array`, from `origin` on, under `spec`. Does not communicate.
ShardTensor read_own_part(const Stored& array, const Shape& origin, const ShardSpec& spec);

}  // namespace shardtensor::internal
