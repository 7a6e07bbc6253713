#include <absl/flags/flag.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "examples/common/program.h"
#include "examples/common/progress.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/io/arrays.h"
#include "tools/cli/file_commands.h"

ABSL_FLAG(std::string, member, "", "the array or group to take from a file of several");
ABSL_FLAG(std::string, chunks, "", "the shape of Zarr's chunks, as in 512x512");
ABSL_FLAG(int32_t, zstd_level, 1, "Zarr's compression, from 1 to 22, or 0 for none");
ABSL_FLAG(bool, raw, false, "give a .npy file the stored values, with no scale, offset or NaN");

namespace shardtensor::tools {
namespace {

Shape chunks_in(const std::string& text) {
  std::vector<int64_t> extents;
  if (text.empty()) return {};
  for (const absl::string_view word : absl::StrSplit(text, absl::ByAnyChar("x,"))) {
    if (!absl::SimpleAtoi(word, &extents.emplace_back()))
      internal::fail_argument("--chunks cannot be \"%s\"; give extents as in 512x512", text);
  }
  return extents;
}

}  // namespace

int convert_command(int argc, char** argv) {
  constexpr const char* kUsage =
      "usage: [mpirun] shardtensor convert IN OUT [OPTIONS]\nCopies from Zarr, NetCDF, HDF5, "
      "safetensors, .npy or .npz\nto OUT, which ends in .zarr or .npy.";
  std::vector<std::string> paths;
  const auto members = std::count_if(
      argv, argv + argc, [](std::string_view word) { return word.starts_with("--member"); });
  const auto body = [&](World& world) {
    if (members > 1)
      internal::fail_argument("convert: got %d of --member; give one, or none to copy all",
                              members);
    if (paths.size() != 2)
      internal::fail_argument("convert: got %d paths; give IN and OUT", paths.size());
    std::optional<examples::Progress> progress;
    const auto show = [&](int64_t done, int64_t total) {
      if (!progress) progress.emplace(world, total);
      progress->update(done);
    };
    const std::vector<StoredEntry> left_out =
        convert(world, paths[0], paths[1],
                {absl::GetFlag(FLAGS_member), chunks_in(absl::GetFlag(FLAGS_chunks)),
                 absl::GetFlag(FLAGS_zstd_level), show, absl::GetFlag(FLAGS_raw)});
    if (world.rank() != 0) return;
    for (const StoredEntry& entry : left_out)
      absl::PrintF("left out \"%s\", which %s\n", absl::Utf8SafeCEscape(entry.name), entry.problem);
    absl::PrintF("wrote %s\n", paths[1]);
  };
  return examples::run_program(examples::WorldKind::kLaunched, argc, argv, kUsage, body, {__FILE__},
                               &paths);
}

}  // namespace shardtensor::tools
