#include "tools/bench/bench_command.h"

#include <absl/flags/flag.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "examples/common/program.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/file.h"
#include "shardtensor/build_options.h"
#include "shardtensor/collectives/transports/gloo/connect.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/kernels/cpu/openblas.h"
#include "shardtensor/mesh/mesh_state.h"
#include "tools/bench/case_table.h"

#if SHARDTENSOR_WITH_OPENMP
#include <omp.h>
#endif

ABSL_FLAG(int32_t, rounds, 21, "the number of samples of each variant");
ABSL_FLAG(int64_t, size, 4096, "the large matrices' side, which the other sizes follow");
ABSL_FLAG(std::string, only, "", "a part of the names of the cases to run");
ABSL_FLAG(bool, sweep, false, "time the moves at all sizes, instead of the usual cases");
ABSL_FLAG(std::string, report, "",
          "a file to write the times to, as JSON and in seconds, or bytes");

namespace shardtensor::tools {
namespace {

constexpr const char* kBenchUsage =
    "usage: mpirun -n 2 shardtensor bench [OPTIONS]\n"
    "Times shardtensor beside hand-written code. Targets are for the default size on 2 ranks, or "
    "on 4 with --only memory.";

constexpr int64_t kLargestSize = 32768;  // The baselines count elements in an int.
constexpr double kPlanningTarget = 1e-3;

std::string duration_text(double seconds) {
  return seconds < 1e-3 ? absl::StrFormat("%.2f us", seconds * 1e6)
                        : absl::StrFormat("%.2f ms", seconds * 1e3);
}

void print_case(const Case& test, const Times& times, int ranks, int64_t size) {
  const auto text_of = [&](const char* who) {
    return test.is_memory ? absl::StrFormat("%.2f MiB", times.at(who) / (1 << 20))
                          : duration_text(times.at(who));
  };
  absl::PrintF("%s%s\n", test.name,
               times.contains(kFloor) ? absl::StrFormat(" (floor %s, plain MPI %s)",
                                                        text_of(kFloor), text_of(kPlainMpi))
                                      : "");
  for (const auto& [ours, baseline, ratio_target, time_target, target_ranks] : test.comparisons) {
    const bool has_targets = ranks == target_ranks && size == kTargetSize;
    const double ratio = times.at(ours) / times.at(baseline);
    std::string verdict;
    if (has_targets && ratio_target)
      verdict = absl::StrFormat("   target %.2f %s", *ratio_target,
                                ratio <= *ratio_target ? "met" : "MISSED");
    if (has_targets && time_target)
      verdict = absl::StrFormat("   target %s %s", duration_text(*time_target),
                                times.at(ours) < *time_target ? "met" : "MISSED");
    absl::PrintF("  %-12s %10s   %-10s %10s   ratio %.2f%s\n", ours, text_of(ours), baseline,
                 text_of(baseline), ratio, verdict);
  }
  std::fflush(stdout);
}

std::string json_member(const std::string& name, const Times& times) {
  const auto format = [](std::string* out, const Times::value_type& time) {
    absl::StrAppendFormat(out, R"("%s": %.6g)", time.first, time.second);
  };
  return absl::StrFormat(R"(  "%s": {%s})", name, absl::StrJoin(times, ", ", format));
}

bool takes_same_host_path(const DeviceMesh& mesh) {
  return mesh.state().world_group->channel().link_state().shm != nullptr;
}

BenchContext make_context(const World& world, int rounds) {
  const DeviceMesh mpi_mesh(world, {-1}, {.backend = Backend::kMpi});
  if (!has_backend(Backend::kGloo)) return {mpi_mesh, mpi_mesh, nullptr, rounds};
  return {mpi_mesh, DeviceMesh(world, {-1}, {.backend = Backend::kGloo}),
          internal::connect_gloo(internal::ranks_to_connect(world.state().control(), "bench"),
                                 kDefaultTimeout, {}, internal::IoThread::kDefault),
          rounds};
}

// In a build without Gloo, the variant for Gloo runs on MPI. So it is reported under MPI's name if
// the case has no other, and otherwise not at all.
Case without_gloo(Case test) {
  const auto is_on = [](std::string_view variant) {
    return [=](const Comparison& comparison) { return comparison.ours == variant; };
  };
  if (std::ranges::any_of(test.comparisons, is_on(kOursMpi)))
    std::erase_if(test.comparisons, is_on(kOursGloo));
  for (Comparison& comparison : test.comparisons) {
    if (is_on(kOursGloo)(comparison)) comparison.ours = kOursMpi;
  }
  test.measure = [measure = test.measure](const BenchContext& context) {
    Times times = measure(context);
    if (const auto entry = times.extract(kOursGloo)) times.try_emplace(kOursMpi, entry.mapped());
    return times;
  };
  return test;
}

void bench(World& world) {
  const int rounds = absl::GetFlag(FLAGS_rounds);
  const int64_t size = absl::GetFlag(FLAGS_size);
  const std::string only = absl::GetFlag(FLAGS_only);
  if (world.size() < 2) {
    internal::fail_argument("bench: the job has 1 rank; start it with mpirun -n 2");
  }
  if (rounds < 1 || size < 2 || size > kLargestSize) {
    internal::fail_argument("bench: got --rounds %d and --size %d; use at least 1, and 2 to %d",
                            rounds, size, kLargestSize);
  }
  // Both sides of every case get one thread.
#if SHARDTENSOR_WITH_OPENMP
  omp_set_num_threads(1);
#endif
#if SHARDTENSOR_WITH_OPENBLAS
  internal::cpu::openblas_function<void(int)>("openblas_set_num_threads")(1);
#endif
  const BenchContext context = make_context(world, rounds);
  const bool is_root = world.rank() == 0;
  std::vector<std::string> members;
  const bool is_within_host = takes_same_host_path(context.gloo_mesh);
  if (is_root) absl::PrintF("same-host path: %s\n", is_within_host ? "on" : "off");
  const bool sweeps = absl::GetFlag(FLAGS_sweep);
  for (Case& test : (sweeps ? sweep_cases : all_cases)(size, world.size(), is_within_host)) {
    if (test.name.find(only) == std::string::npos) continue;
    if (!has_backend(Backend::kGloo)) test = without_gloo(std::move(test));
    const Times times = test.measure(context);
    if (is_root) print_case(test, times, world.size(), size);
    members.push_back(json_member(test.name, times));
  }
  if (const std::string name = "halo planning, 65,536 ranks";
      !sweeps && name.find(only) != std::string::npos) {
    const double seconds = time_halo_planning();
    if (is_root) {
      absl::PrintF("%s\n  one rank     %10s   target 1 ms %s\n", name, duration_text(seconds),
                   seconds < kPlanningTarget ? "met" : "MISSED");
    }
    members.push_back(json_member(name, {{"one rank", seconds}}));
  }
  if (members.empty()) {
    internal::fail_argument("bench: no case's name has \"%s\"; try \"P to R\" or \"heat\"", only);
  }
  // `agree` is a barrier too, which keeps plain Gloo from closing its connections to a slower rank.
  world.agree([&] {
    if (!is_root || absl::GetFlag(FLAGS_report).empty()) return;
    const std::string json = absl::StrFormat("{\n%s\n}\n", absl::StrJoin(members, ",\n"));
    internal::OutputFile file("bench", absl::GetFlag(FLAGS_report));
    file.write(json.data(), std::ssize(json));
    file.commit();
  });
}

}  // namespace

int bench_command(int argc, char** argv) {
  return examples::run_program(examples::WorldKind::kLaunched, argc, argv, kBenchUsage, bench);
}

}  // namespace shardtensor::tools
