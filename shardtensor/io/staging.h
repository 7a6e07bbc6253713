#pragma once

#include <string>

#include "shardtensor/io/folder.h"

namespace shardtensor::internal {

/// A hidden folder beside a path, in which its replacement is built under the key `kStagedKey`. One
/// rank makes it, which locks out other saves and clears what a killed job left there. Whatever is
/// not published is removed.
class Staging {
 public:
  explicit Staging(const std::string& path);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// At any moment, `surviving_path` finds the old content or the new.
  void publish() const;

 private:
  bool try_lock();
  void clear() const;

  std::string target_;
  std::string folder_;
  Descriptor lock_;
};

inline constexpr const char* kStagedKey = "new";

/// The folder that `Staging` uses for `path`.
std::string staging_path(const std::string& path);

/// Throws if `path` is a mount point, which `Staging` cannot replace.
void check_not_mounted(const std::string& path);

/// Whether file managers or file systems leave files of this name unasked, as with ".DS_Store".
bool is_system_file(std::string_view name);

/// Whether there is anything but a folder that is empty, system files aside. Throws if it cannot
/// tell.
bool has_content(const std::string& path);

/// `path`, unless a job was killed between two renames, on a file system that cannot swap two
/// names.
std::string surviving_path(const std::string& path);

}  // namespace shardtensor::internal
