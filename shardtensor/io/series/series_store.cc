#include "shardtensor/io/series/series_store.h"

#include <absl/strings/numbers.h>
#include <fcntl.h>

#include <cstdio>
#include <filesystem>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {

void replace_series_file(const SeriesTarget& target, const std::string& path,
                         std::span<const std::byte> bytes) {
  const std::string staged = joined_key(staging_path(target.path), kStagedKey);
  const FileDescriptor file(::open(staged.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (file.number() < 0) fail_system("cannot be written through " + in_quotes(staged));
  write_or_fail(file, 0, bytes);
  sync_or_fail(file);
  if (std::rename(staged.c_str(), path.c_str()) != 0)
    fail_system("cannot be written at " + in_quotes(path));
  Folder(std::filesystem::path(path).parent_path()).sync();
}

std::vector<std::string> numbered_paths_from(const std::string& folder, int64_t first) {
  std::vector<std::string> paths;
  if (!Folder().has_folder(folder)) return paths;
  for (const std::string& name : Folder(folder).names_in("")) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number) && number >= first)
      paths.push_back(joined_key(folder, name));
  }
  return paths;
}

}  // namespace shardtensor::internal
