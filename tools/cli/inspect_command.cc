#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include "examples/common/program.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/io/arrays.h"
#include "tools/cli/file_commands.h"

namespace shardtensor::tools {
namespace {

void print_entry(const std::string& path, const StoredEntry& entry) {
  constexpr size_t kLongestAttributes = 400;
  absl::PrintF("%s: ", absl::Utf8SafeCEscape(entry.name.empty() ? path : entry.name));
  if (!entry.problem.empty() && !entry.is_text) {
    absl::PrintF("%s\n", entry.problem);
    return;
  }
  if (entry.is_text) {
    absl::PrintF("text %s", to_string(entry.shape));
  } else if (entry.is_array) {
    absl::PrintF("%s %s, %d bytes", to_string(entry.dtype), to_string(entry.shape),
                 entry.shape.numel() * item_size(entry.dtype));
    if (!entry.chunks.empty()) absl::PrintF(", in chunks of %s", to_string(entry.chunks));
  } else {
    absl::PrintF("group");
  }
  absl::PrintF(" (%s)\n", entry.format);
  if (!entry.dimension_names.empty())
    absl::PrintF("  dimensions: %s\n",
                 absl::Utf8SafeCEscape(absl::StrJoin(entry.dimension_names, ", ")));
  if (entry.attributes != "{}")
    absl::PrintF("  %s%s\n", entry.attributes.substr(0, kLongestAttributes),
                 entry.attributes.size() > kLongestAttributes ? "..." : "");
}

}  // namespace

int inspect_command(int argc, char** argv) {
  constexpr const char* kUsage =
      "usage: shardtensor inspect PATH\nLists the arrays, groups and attributes of a Zarr, NetCDF, "
      "HDF5, safetensors, .npy or .npz file.";
  std::vector<std::string> paths;
  const auto body = [&](World& /*world*/) {
    if (paths.size() != 1) internal::fail_argument("inspect: got %d paths; give one", paths.size());
    for (const StoredEntry& entry : inspect(paths[0])) print_entry(paths[0], entry);
  };
  return examples::run_program(examples::WorldKind::kAlone, argc, argv, kUsage, body, {}, &paths);
}

}  // namespace shardtensor::tools
