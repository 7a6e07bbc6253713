#include "shardtensor/io/replacement.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/consolidated_group.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/staging.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {
namespace {

// Throws if `path` is within a Zarr store that a new member would damage, or would be hidden in.
void check_enclosing_stores(const std::string& path, bool updates_group = false) {
  std::filesystem::path parent = std::filesystem::path(staging_path(path)).parent_path();
  for (; parent.has_relative_path(); parent = parent.parent_path(), updates_group = false) {
    const char* what = nullptr;
    if (const std::optional<std::string> text = Folder().text(parent / "zarr.json")) {
      const ZarrRole role = zarr3_role(*text, in_quotes((parent / "zarr.json").string()));
      if (role == ZarrRole::kConsolidatedGroup) {
        const std::optional<ConsolidatedGroup> group = parse_consolidated(*text);
        if (!group || !updates_group)
          what = "a group whose consolidated metadata would no longer be true";
        if (group && group->written_by == kWrittenBySeries) what = "a series";
      }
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

// Throws if the group at `path` has anything but the arrays whose names are `is_own`.
void check_only_arrays(const std::string& path,
                       absl::FunctionRef<bool(const std::string& name)> is_own) {
  check_no_stray_files(path, [&](const std::string& key) {
    const size_t slash = key.find('/');
    if (slash == std::string::npos) return key == "zarr.json" || is_own(key);
    const std::string within = key.substr(slash + 1);
    return within == "zarr.json" || is_chunk_key(within, /*has_prefix=*/true);
  });
}

// Returns whether the folder `path` is a group that was `written_by` that call. It throws if other
// files have been put there since.
bool is_group_written_by(const std::string& path, std::string_view written_by) {
  const std::optional<ConsolidatedGroup> group =
      parse_consolidated(Folder(path).text("zarr.json").value_or(""));
  if (!group || group->written_by != written_by) return false;
  check_only_arrays(path, [&](const std::string& name) { return group->members.contains(name); });
  return true;
}

void check_arrays_replaceable_by(const std::string& path, Format format, bool is_save) {
  if (format == Format::kZarr) check_enclosing_stores(path, is_save);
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
    const std::optional<ConsolidatedGroup> group = parse_consolidated(text.value_or(""));
    const bool is_lone =
        group && (group->members.size() == 1 ||
                  (!is_save && names_of_data_arrays(entries_of(*open_stored(path))) ==
                                   std::vector<std::string>{kLoneArrayKey}));
    if ((is_save || is_lone) && is_group_written_by(path, kWrittenBySave)) return;
    // A group that only wraps a lone array of ours counts as that array.
    const std::optional<std::string> lone =
        Folder(path).has_folder(kLoneArrayKey)
            ? Folder(path).text(joined_key(kLoneArrayKey, "zarr.json"))
            : std::nullopt;
    if (text && metadata.entry.attributes == "{}" && lone && parse_zarr3(*lone).is_ours)
      return check_only_arrays(path, [](const std::string& name) { return name == kLoneArrayKey; });
  }
  fail_io("exists, and is not an array of that format%s; remove it, or choose another name",
          is_save ? ", or what one save has written" : "");
}

}  // namespace

std::string replaced_path(const std::string& path) {
  // The staging folder of NAME is ".NAME.part".
  std::filesystem::path staging = staging_path(path);
  return staging.replace_filename(staging.stem().string().substr(1));
}

void check_array_replaceable(const std::string& path, Format format) {
  check_arrays_replaceable_by(path, format, /*is_save=*/false);
}

void check_save_replaceable(const std::string& path, Format format) {
  check_arrays_replaceable_by(path, format, /*is_save=*/true);
}

void check_series_replaceable(const std::string& path) {
  check_enclosing_stores(path);
  if (has_content(path) &&
      !(std::filesystem::is_directory(path) && is_group_written_by(path, kWrittenBySeries))) {
    fail_io(
        "exists, and is not a series, or another program has changed it; remove it, or choose "
        "another name");
  }
}

void check_checkpoint_replaceable(const std::string& path) {
  check_enclosing_stores(path);
  if (!has_content(path)) return;
  const std::string text =
      std::filesystem::is_directory(path) ? Folder(path).text("zarr.json").value_or("") : "";
  if (!is_manifest(text))
    fail_io("exists, and is not a checkpoint; remove it, or choose another name");
  std::set<std::string> arrays;
  for (const auto& [name, entry] : parse_manifest(text)) {
    if (!entry.offset) arrays.insert(array_key(name));
  }
  check_only_arrays(path, [&](const std::string& name) { return arrays.contains(name); });
}

}  // namespace shardtensor::internal
