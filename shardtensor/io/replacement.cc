#include "shardtensor/io/replacement.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/staging.h"

namespace shardtensor::internal {
namespace {

// Throws if `path` is within a Zarr store that a new member would damage, or would be hidden in.
void check_enclosing_stores(const std::string& path) {
  std::filesystem::path parent = std::filesystem::path(staging_path(path)).parent_path();
  for (; parent.has_relative_path(); parent = parent.parent_path()) {
    const char* what = nullptr;
    if (const std::optional<std::string> text = Folder().text(parent / "zarr.json")) {
      const ZarrRole role = zarr3_role(*text, in_quotes((parent / "zarr.json").string()));
      if (role == ZarrRole::kConsolidatedGroup)
        what = "a group whose consolidated metadata would no longer be true";
      if (role == ZarrRole::kNotGroup || is_manifest(*text)) what = "an array or a checkpoint";
    } else if (std::filesystem::exists(parent / ".zgroup") ||
               std::filesystem::exists(parent / ".zarray")) {
      what = "of Zarr v2";
    } else {
      return;
    }
    if (what != nullptr)
      fail_io("would be within %s, which is %s; write it elsewhere", in_quotes(parent.string()),
              what);
  }
}

// Returns whether `key` names a chunk or a folder of chunks, as "c/0/1" does, or as "0.1" does if
// keys have no prefix.
bool is_chunk_key(const std::string& key, bool has_prefix) {
  const std::vector<std::string> parts = absl::StrSplit(key, absl::ByAnyChar("./"));
  const auto is_index = [](const std::string& part) {
    return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
  };
  return (has_prefix ? parts[0] == "c" : is_index(parts[0])) &&
         std::all_of(parts.begin() + 1, parts.end(), is_index);
}

// Throws if the folder has, at any depth, something whose key is not `is_own`.
void check_no_stray_files(const std::filesystem::path& folder,
                          absl::FunctionRef<bool(const std::string& key)> is_own) {
  std::vector<std::string> strays;
  for (std::filesystem::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    const std::string key = entry->path().lexically_relative(folder);
    if (is_own(key)) continue;
    if (is_system_file(entry->path().filename().string()) && !entry->is_directory()) continue;
    strays.push_back(key);
    entry.disable_recursion_pending();
  }
  std::ranges::sort(strays);
  if (!strays.empty())
    fail_io("also holds %s, which replacing it would delete; move those out of it",
            quoted_list(strays));
}

}  // namespace

void check_array_replaceable(const std::string& path, Format format) {
  if (format == Format::kZarr) check_enclosing_stores(path);
  if (format == Format::kNpy
          ? !std::filesystem::exists(path) || std::filesystem::is_regular_file(path)
          : !has_content(path))
    return;
  if (format == Format::kZarr && std::filesystem::is_directory(path)) {
    const std::optional<std::string> text = Folder(path).text("zarr.json");
    const ZarrMetadata metadata = text ? parse_zarr3(*text) : ZarrMetadata{};
    if (text ? metadata.entry.is_array : Folder(path).open(".zarray") != nullptr) {
      return check_no_stray_files(path, [&](const std::string& key) {
        return key == "zarr.json" || key == ".zarray" || key == ".zattrs" || key == ".zmetadata" ||
               is_chunk_key(key, metadata.has_key_prefix);
      });
    }
  }
  fail_io("exists, and is not an array of that format; remove it, or choose another name");
}

void check_checkpoint_replaceable(const std::string& path) {
  check_enclosing_stores(path);
  if (!has_content(path)) return;
  const std::string text =
      std::filesystem::is_directory(path) ? Folder(path).text("zarr.json").value_or("") : "";
  if (!is_manifest(text))
    fail_io("exists, and is not a checkpoint; remove it, or choose another name");
  std::set<std::string> arrays;
  for (const auto& [name, entry] : parse_manifest(text)) arrays.insert(array_key(name));
  check_no_stray_files(path, [&](const std::string& key) {
    const size_t slash = key.find('/');
    if (slash == std::string::npos) return key == "zarr.json" || arrays.contains(key);
    const std::string within = key.substr(slash + 1);
    return within == "zarr.json" || is_chunk_key(within, /*has_prefix=*/true);
  });
}

}  // namespace shardtensor::internal
