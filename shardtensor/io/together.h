#pragma once

// What the ranks of one call do in step.

#include <memory>
#include <optional>

#include "shardtensor/collectives/process_group.h"
#include "shardtensor/io/staging.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

class Together {
 public:
  Together(const char* operation, ProcessGroup& group, std::string subject)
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

 private:
  const char* operation_;
  ProcessGroup* group_;
  std::string subject_;
  std::optional<Error> error_;
};

/// A file or folder that the ranks build under `kStagedKey` of `folder()`, and then publish.
class JointOutput {
 public:
  /// The first rank runs `check` before it touches anything, and `create` before others go on.
  JointOutput(Together& ranks, const std::string& path, absl::FunctionRef<void()> check,
              absl::FunctionRef<void(const Folder&)> create);

  const Folder& folder() const { return folder_; }
  void publish(Together& ranks);

 private:
  std::unique_ptr<Staging> staging_;
  Folder folder_;
};

/// `array`, from `origin` on, under `spec`. Does not communicate.
ShardTensor read_own_part(const Stored& array, const Shape& origin, const ShardSpec& spec);

}  // namespace shardtensor::internal
