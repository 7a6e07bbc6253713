#include "tools/bench/bench_command.h"

#include <absl/flags/flag.h>
#include <absl/strings/str_join.h>
#include <cblas.h>
#include <omp.h>

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/base/fail.h"
#include "shardtensor/base/file.h"
#include "shardtensor/collectives/gloo/connect.h"
#include "shardtensor/collectives/world_state.h"
#include "tools/bench/cases.h"
#include "tools/common/program.h"

ABSL_FLAG(int32_t, rounds, 21, "the number of samples of each contender");
ABSL_FLAG(int64_t, size, 4096, "the large matrices' side, which the other sizes follow");
ABSL_FLAG(std::string, only, "", "a part of the names of the cases to run");
ABSL_FLAG(std::string, report, "",
          "a file to write the times to, as JSON and in seconds, or bytes");

namespace shardtensor::tools {
namespace {

constexpr const char* kUsage =
    "usage: mpirun -n 2 shardtensor bench [OPTIONS]\n"
    "Times shardtensor beside hand-written code. Targets are for the default size on 2 ranks, or "
    "on 4 with --only memory.";

constexpr int64_t kTargetSize = 4096;
constexpr int64_t kLargestSize = 32768;  // The baselines count elements in an int.
constexpr int64_t kSmallSize = 64;
constexpr double kPlanningTarget = 1e-3;

struct Comparison {
  const char* ours;
  const char* baseline;
  // The most that our time may be over the baseline's, or in seconds.
  std::optional<double> ratio_target = {};
  std::optional<double> time_target = {};
  int target_ranks = 2;
};

struct Case {
  std::string name;
  std::function<Times(const Arena&)> race;
  std::vector<Comparison> comparisons;
  // Whether its figures are bytes instead.
  bool is_memory = false;
};

std::vector<Case> domain_cases(int64_t size) {
  constexpr double kLeastSpeedUp = 1.7;
  const int64_t side = internal::ceil_div(size, 4);
  const int64_t tokens = 2 * size;
  const int64_t points = std::max<int64_t>(size * size / 16, 64);
  const std::string image = absl::StrFormat("1x32x%dx%d float32", side, side);
  const std::string sequence = absl::StrFormat("1x8x%dx64 float32", tokens);
  const auto of_size = [](Times (*run)(const Arena&, int64_t), int64_t its_size) {
    return [=](const Arena& arena) { return run(arena, its_size); };
  };
  const std::vector<Comparison> speed_up = {{kOursMpi, kOneRank, 1 / kLeastSpeedUp},
                                            {kOursGloo, kOneRank, 1 / kLeastSpeedUp}};
  const Comparison share = {kOursGloo, kOneRank, 0.3, {}, /*target_ranks=*/4};
  return {{"conv and backward, " + image, of_size(race_convolution, side), speed_up},
          {"attention, " + sequence, of_size(race_attention, tokens), speed_up},
          {absl::StrFormat("knn, 8 of %d points", points),
           of_size(race_knn, points),
           {{kOursMpi, kNLogN, 1.25}}},
          {"memory of conv and backward, " + image,
           of_size(weigh_convolution, side),
           {share},
           /*is_memory=*/true},
          {"memory of attention, " + sequence,
           of_size(weigh_attention, tokens),
           {share, {kOneRank, kLinear, 1.0}},
           /*is_memory=*/true}};
}

std::vector<Case> training_cases(int64_t size) {
  const int64_t side = internal::ceil_div(size, 128) * 4;
  const std::vector<Comparison> speed_up = {{kOursMpi, kOneRank}, {kOursGloo, kOneRank}};
  std::vector<Case> cases;
#ifdef SHARDTENSOR_WITH_FFTW
  const int64_t rows = std::max<int64_t>(8640 * size / kTargetSize, 1000);
  cases.push_back({absl::StrFormat("FITS epoch, 7x%d float32", rows),
                   [=](const Arena& arena) { return race_fits(arena, rows); }, speed_up});
#endif
  cases.push_back({absl::StrFormat("U-Net step, 8x1x%dx%d float32", side, side),
                   [=](const Arena& arena) { return race_unet(arena, side); }, speed_up});
  cases.push_back({"memory of Adam's sharded state, U-Net",
                   weigh_optimizer,
                   {{kOursGloo, kReplicated, 0.3, {}, /*target_ranks=*/4}},
                   /*is_memory=*/true});
  return cases;
}

std::vector<Case> all_cases(int64_t size, int ranks) {
  const auto even = [=](int64_t side) { return internal::ceil_div(side, ranks) * ranks; };
  const auto square = [](const char* name, const char* dtype, int64_t side,
                         const std::function<Times(const Arena&, int64_t)>& race,
                         std::vector<Comparison> comparisons) {
    return Case{absl::StrFormat("%s, %dx%d %s", name, side, side, dtype),
                [=](const Arena& arena) { return race(arena, side); }, std::move(comparisons)};
  };
  const auto move = [&](const char* name, Pattern pattern, int64_t side, double mpi_target,
                        std::optional<double> gloo_target) {
    return square(name, "float32", side,
                  [=](const Arena& arena, int64_t n) { return race_move(arena, pattern, n); },
                  {{kOursMpi, kPlainMpi, mpi_target},
                   {kOursGloo, gloo_target ? kPlainGloo : kPlainMpi, gloo_target}});
  };
  std::vector<Case> cases = {
      move("S0 to S1", Pattern::kS0ToS1, even(size), 0.8, 1.1),
      move("S0 to R", Pattern::kS0ToR, even(size), 1.05, 1.1),
      move("P to R", Pattern::kPToR, even(size), 0.6, 1.0),
      move("P to S0", Pattern::kPToS0, even(size), 0.4, std::nullopt),
      move("S0 to S1", Pattern::kS0ToS1, even(kSmallSize), 1.5, 1.25),
      square("heat step", "float64", even(size / 2), race_heat,
             {{kOursMpi, kPlainMpi, 1.05}, {kOursGloo, kPlainMpi}}),
      square("a + b", "float32", 8, race_add, {{kOurs, kPlainLoop, {}, 1e-6}}),
      square("a + b", "float32", even(size), race_add, {{kOurs, kPlainLoop, 1.1}}),
      square("a * 0.5", "float32", even(size), race_scale, {{kOurs, kPlainLoop, 1.1}}),
      square("sum", "float32", even(size), race_sum, {{kOursMpi, kPlainLoop, 1.1}}),
      square("matmul", "float32", even(size / 2), race_matmul, {{kOurs, kPlainBlas, 1.15}})};
#ifdef SHARDTENSOR_WITH_FFTW
  const int64_t side = even(std::max<int64_t>(size / 16, 2));
  cases.push_back({absl::StrFormat("fftn, %dx%dx%d complex128", side, side, side / 2),
                   [=](const Arena& arena) { return race_fft(arena, {side, side, side / 2}); },
                   {{kOursMpi, kFftwMpi, 0.9}, {kOursGloo, kFftwMpi}}});
#endif
  std::ranges::copy(domain_cases(size), std::back_inserter(cases));
  std::ranges::copy(training_cases(size), std::back_inserter(cases));
  return cases;
}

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
               times.contains(kFloor) ? " (floor " + duration_text(times.at(kFloor)) + ")" : "");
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
  omp_set_num_threads(1);
  openblas_set_num_threads(1);
  const Arena arena = {
      DeviceMesh(world, {-1}, {.backend = Backend::kMpi}), DeviceMesh(world, {-1}),
      internal::connect_gloo(internal::meeting_of(world.state().control(), "bench"),
                             kDefaultTimeout, {}, internal::IoThread::kDefault),
      rounds};
  const bool is_root = world.rank() == 0;
  std::vector<std::string> members;
  for (const Case& test : all_cases(size, world.size())) {
    if (test.name.find(only) == std::string::npos) continue;
    const Times times = test.race(arena);
    if (is_root) print_case(test, times, world.size(), size);
    members.push_back(json_member(test.name, times));
  }
  if (const std::string name = "halo planning, 65,536 ranks";
      name.find(only) != std::string::npos) {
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
  // Agreeing also keeps plain Gloo from hanging up on a slower rank.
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
  return run_program(Job::kLaunched, argc, argv, kUsage, bench);
}

}  // namespace shardtensor::tools
