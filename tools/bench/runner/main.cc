// Runs the cases that the other files of a benchmark have registered.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <cstdio>
#include <fstream>
#include <map>

#include "examples/common/errors.h"
#include "examples/common/program.h"
#include "shardtensor/base/memory.h"
#include "tools/bench/runner/case.h"

ABSL_FLAG(std::string, only, "", "Runs only the cases whose names contain this text");
ABSL_FLAG(int, rounds, 11, "The number of samples of each variant");
ABSL_FLAG(std::string, report, "", "Writes the figures to this JSON file");

namespace shardtensor::tools {
namespace {

std::map<std::string, BenchCase>& all_cases() {
  static std::map<std::string, BenchCase> cases;
  return cases;
}

// Prints a case's times, and returns them as a member of a JSON object.
std::string report_case(const std::string& name, const Times& times, bool is_root) {
  std::string line = absl::StrFormat("%-48s %10.4f ms", name, times.at(kOurs) * 1e3);
  std::vector<std::string> figures;
  for (const auto& [variant, seconds] : times) {
    figures.push_back(absl::StrFormat(R"("%s": %.15g)", variant, seconds));
    if (variant == kOurs || variant == kChecksum) continue;
    if (variant == kBytesSent || variant == kMessagesSent || variant == kPeakBytes) {
      absl::StrAppendFormat(&line, "   %.0f %s", seconds, variant);
      continue;
    }
    absl::StrAppendFormat(&line, "   %.2f of %s (%.4f ms)", times.at(kOurs) / seconds, variant,
                          seconds * 1e3);
  }
  if (is_root) {
    absl::PrintF("%s\n", line);
    std::fflush(stdout);
  }
  return absl::StrFormat(R"("%s": {%s})", name, absl::StrJoin(figures, ", "));
}

void run_cases(World& world) {
  const int rounds = absl::GetFlag(FLAGS_rounds);
  if (rounds < 1) examples::fail_argument("--rounds has to be 1 or more");
  const std::string only = absl::GetFlag(FLAGS_only);
  const DeviceMesh mesh(world, {-1}, {.backend = Backend::kMpi});
  std::vector<std::string> members;
  for (const auto& [name, one] : all_cases()) {
    if (name.find(only) == std::string::npos) continue;
    members.push_back(report_case(name, one.time(mesh, rounds), world.rank() == 0));
    release_cached_memory();
  }
  if (members.empty()) examples::fail_argument("no case has \"%s\" in its name", only);

  const std::string report = absl::GetFlag(FLAGS_report);
  world.agree([&] {
    if (world.rank() != 0 || report.empty()) return;
    if (!(std::ofstream(report) << "{\n" << absl::StrJoin(members, ",\n") << "\n}\n" << std::flush))
      throw Error(ErrorCode::kIo, "cannot write the report to \"" + report + "\"");
  });
}

}  // namespace

RegisteredCases::RegisteredCases(const std::vector<BenchCase>& cases) {
  for (const BenchCase& one : cases) all_cases().emplace(one.name, one);
}

}  // namespace shardtensor::tools

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: mpirun -n 2 BENCHMARK [OPTIONS]\nTimes the cases of this benchmark.",
      shardtensor::tools::run_cases);
}
