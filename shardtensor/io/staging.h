#pragma once

#include <string>

#include "shardtensor/io/folder.h"

namespace shardtensor::internal {

/// A hidden folder beside a path, in which the path's replacement is built under the key
/// `kStagedKey`. One rank creates it, which locks out other saves and clears what a killed job left
/// there. The destructor removes whatever has not been published.
class Staging {
 public:
  explicit Staging(const std::string& path);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// Moves the staged content to the path. At any moment, `recovered_path` finds either the old
  /// content or the new.
  void publish() const;

 private:
  bool try_lock();
  void clear() const;

  std::string target_;
  std::string folder_;
  FileDescriptor lock_;
};

inline constexpr const char* kStagedKey = "new";

/// Returns the folder that `Staging` uses for `path`.
std::string staging_path(const std::string& path);

/// Throws if `path` is a mount point, which `Staging` cannot replace.
void check_not_mounted(const std::string& path);

/// Returns whether file managers or file systems leave files of this name unasked, as with
/// ".DS_Store".
bool is_system_file(std::string_view name);

/// Returns whether there is anything at `path` other than a folder that is empty but for system
/// files. It throws if it cannot tell.
bool has_content(const std::string& path);

/// Returns where the content that was last saved to `path` is. That is `path` itself, unless a job
/// was killed between the two renames that a file system needs if it cannot swap two names.
std::string recovered_path(const std::string& path);

}  // namespace shardtensor::internal
