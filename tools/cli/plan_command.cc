#include "tools/cli/plan_command.h"

#include <absl/flags/flag.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <iostream>
#include <string>
#include <vector>

#include "examples/common/program.h"
#include "shardtensor/base/util/fail.h"
#include "tools/cli/plan_report.h"
#include "tools/doctor/backend_flag.h"

ABSL_FLAG(std::string, shape, "", "the tensor's shape, such as 48x48");
ABSL_FLAG(std::string, mesh, "", "the mesh's shape, such as 2x2");
ABSL_FLAG(std::string, from, "", "one placement per mesh axis: S0, S1, ..., R, P or P(max)");
ABSL_FLAG(std::string, to, "", "the placements to move to");
ABSL_FLAG(std::string, dtype, "float32", "the element type");
ABSL_FLAG(int32_t, ranks_per_host, 1, "how many consecutive ranks share a host");
ABSL_FLAG(bool, json, false, "print JSON instead of text");

namespace shardtensor::tools {
namespace {

using internal::fail_argument;

constexpr const char* kPlanUsage =
    "usage: shardtensor plan --shape 48x48 --mesh 2x2 --from S0,S1 --to S1,S0 [OPTIONS]\n"
    "Shows who holds what before and after a redistribution, and its steps, messages, bytes and "
    "memory.";

constexpr int64_t kMaxRanks = 1 << 20;

Shape parse_extents(const char* option, const std::string& text, int64_t least) {
  if (text.empty()) fail_argument("plan: %s is missing; give extents, such as 4x6", option);
  Shape shape;
  for (const absl::string_view word : absl::StrSplit(text, absl::ByAnyChar("xX,"))) {
    int64_t extent = 0;
    if (!absl::SimpleAtoi(word, &extent) || extent < least) {
      fail_argument("plan: %s is \"%s\"; give whole numbers of %d or more joined by x, such as 4x6",
                    option, text, least);
    }
    shape.push_back(extent);
  }
  return shape;
}

std::vector<Placement> parse_placements(const char* option, const std::string& text) {
  if (text.empty()) fail_argument("plan: %s is missing; give placements, such as S0,R", option);
  std::vector<Placement> placements;
  for (const absl::string_view word : absl::StrSplit(text, ',')) {
    try {
      placements.push_back(
          internal::parse_placement(std::string(absl::StripAsciiWhitespace(word))));
    } catch (const Error& error) {
      fail_argument("plan %s: %s", option, error.what());
    }
  }
  return placements;
}

void plan(World& /*alone*/) {
  const Shape shape = parse_extents("--shape", absl::GetFlag(FLAGS_shape), 0);
  const Shape grid = parse_extents("--mesh", absl::GetFlag(FLAGS_mesh), 1);
  const DType dtype = internal::parse_dtype(absl::GetFlag(FLAGS_dtype));
  internal::check_shape("plan --shape", shape, item_size(dtype));
  internal::check_shape("plan --mesh", grid);
  if (grid.numel() > kMaxRanks) {
    fail_argument("plan: --mesh has %d ranks; use at most %d", grid.numel(), kMaxRanks);
  }
  const int ranks_per_host = absl::GetFlag(FLAGS_ranks_per_host);
  if (ranks_per_host < 1)
    fail_argument("plan: --ranks-per-host is %d; give 1 or more", ranks_per_host);
  const internal::MeshTopology topology(grid);
  const internal::Layout from("plan --from", topology, shape,
                              parse_placements("--from", absl::GetFlag(FLAGS_from)));
  const internal::Layout to("plan --to", topology, shape,
                            parse_placements("--to", absl::GetFlag(FLAGS_to)));
  const std::string name = absl::GetFlag(FLAGS_backend);
  const Backend backend = name.empty() ? Backend::kGloo : parse_backend(name);
  if (backend == kAutoBackend)
    fail_argument("plan: --backend is auto, which depends on the job; give gloo, mpi or nccl");
  const PlanReport report(from, to, dtype, ranks_per_host, backend);
  std::cout << (absl::GetFlag(FLAGS_json) ? to_json(report) : to_text(report));
}

}  // namespace

int plan_command(int argc, char** argv) {
  return examples::run_program(examples::WorldKind::kAlone, argc, argv, kPlanUsage, plan,
                               {__FILE__, backend_flag_file()});
}

}  // namespace shardtensor::tools
