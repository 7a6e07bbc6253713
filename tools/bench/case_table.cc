#include "tools/bench/case_table.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "shardtensor/build_options.h"

namespace shardtensor::tools {
namespace {

const char* name_of(MoveKind kind) {
  return std::array{"S0 to S1", "S0 to R", "P to R", "P to S0"}[static_cast<size_t>(kind)];
}

std::vector<Comparison> on_both(const char* baseline, std::optional<double> target) {
  return {{kOursMpi, baseline, target}, {kOursGloo, baseline, target}};
}

std::vector<Case> domain_cases(int64_t size) {
  constexpr double kLeastSpeedUp = 1.7;
  const int64_t side = internal::ceil_div(size, 4);
  const int64_t tokens = 2 * size;
  const int64_t points = std::max<int64_t>(size * size / 16, 64);
  const std::string image = absl::StrFormat("1x32x%dx%d float32", side, side);
  const std::string sequence = absl::StrFormat("1x8x%dx64 float32", tokens);
  const auto of_size = [](Times (*run)(const BenchContext&, int64_t), int64_t its_size) {
    return [=](const BenchContext& context) { return run(context, its_size); };
  };
  const std::vector<Comparison> speed_up = {{kOursMpi, kOneRank, 1 / kLeastSpeedUp},
                                            {kOursGloo, kOneRank, 1 / kLeastSpeedUp}};
  const Comparison share = {kOursGloo, kOneRank, 0.3, {}, /*target_ranks=*/4};
  return {{"conv and backward, " + image, of_size(time_convolution, side), speed_up},
          {"attention, " + sequence, of_size(time_attention, tokens), speed_up},
          {absl::StrFormat("knn, 8 of %d points", points),
           of_size(time_knn, points),
           {{kOursMpi, kNLogN, 1.25}}},
          {"memory of conv and backward, " + image,
           of_size(measure_memory_of_convolution, side),
           {share},
           /*is_memory=*/true},
          {"memory of attention, " + sequence,
           of_size(measure_memory_of_attention, tokens),
           {share, {kOneRank, kLinear, 1.0}},
           /*is_memory=*/true}};
}

std::vector<Case> training_cases(int64_t size) {
  const int64_t side = internal::ceil_div(size, 128) * 4;
  const std::vector<Comparison> speed_up = {{kOursMpi, kOneRank}, {kOursGloo, kOneRank}};
  std::vector<Case> cases;
  const int64_t rows = std::max<int64_t>(8640 * size / kTargetSize, 1000);
  cases.push_back({absl::StrFormat("FITS epoch, 7x%d float32", rows),
                   [=](const BenchContext& context) { return time_fits(context, rows); },
                   speed_up});
  cases.push_back({absl::StrFormat("U-Net step, 8x1x%dx%d float32", side, side),
                   [=](const BenchContext& context) { return time_unet(context, side); },
                   speed_up});
  cases.push_back({"memory of Adam's sharded state, U-Net",
                   measure_memory_of_optimizer,
                   {{kOursGloo, kReplicated, 0.3, {}, /*target_ranks=*/4}},
                   /*is_memory=*/true});
  return cases;
}

}  // namespace

std::vector<Case> all_cases(int64_t size, int ranks, bool is_within_host) {
  const auto even = [=](int64_t side) { return internal::round_up(side, ranks); };
  const auto square = [](const char* name, const char* dtype, int64_t side,
                         const std::function<Times(const BenchContext&, int64_t)>& run_benchmark,
                         std::vector<Comparison> comparisons) {
    return Case{absl::StrFormat("%s, %dx%d %s", name, side, side, dtype),
                [=](const BenchContext& context) { return run_benchmark(context, side); },
                std::move(comparisons)};
  };
  // Without the same-host path, each backend is compared with hand-written code on that backend.
  const auto move = [&](MoveKind kind, int64_t side, const std::vector<Comparison>& within_host,
                        std::optional<double> mpi_target, std::optional<double> gloo_target) {
    return square(
        name_of(kind), "float32", side,
        [=](const BenchContext& context, int64_t n) { return time_move(context, kind, n); },
        is_within_host ? within_host
                       : std::vector<Comparison>{
                             {kOursMpi, kPlainMpi, mpi_target},
                             {kOursGloo, gloo_target ? kPlainGloo : kPlainMpi, gloo_target}});
  };
  const auto against = [&](const char* baseline, double within_host,
                           std::optional<double> mpi_target) {
    return is_within_host
               ? on_both(baseline, within_host)
               : std::vector<Comparison>{{kOursMpi, baseline, mpi_target}, {kOursGloo, baseline}};
  };
  const auto wave = [&](int64_t wanted) {
    const int64_t side = even(std::max<int64_t>(wanted, 8 * ranks));
    return Case{absl::StrFormat("wave step, %dx%dx%d float32", side, side, side),
                [=](const BenchContext& context) { return time_wave(context, side); },
                against(kPlainMpi, 1.1, 1.1)};
  };
  std::vector<Case> cases = {
      move(MoveKind::kS0ToS1, even(size), on_both(kFloor, 1.25), 0.8, 1.1),
      move(MoveKind::kS0ToR, even(size), on_both(kPlainMpi, 0.95), 1.05, 1.1),
      move(MoveKind::kPToR, even(size), on_both(kPlainMpi, 0.45), 0.6, 1.0),
      move(MoveKind::kPToS0, even(size), on_both(kPlainMpi, 0.2), 0.4, std::nullopt),
      // Plain MPI's messages have a handshake at 64x64, and none at the smaller sizes.
      move(MoveKind::kS0ToS1, even(64), on_both(kPlainMpi, 0.75), 1.5, 1.25),
      move(MoveKind::kS0ToS1, even(is_within_host ? 62 : 60), on_both(kPlainMpi, 1.1), 1.5, 1.25),
      move(MoveKind::kS0ToS1, even(16), on_both(kPlainMpi, 1.6), std::nullopt, 1.25),
      square("heat step", "float64", even(std::max<int64_t>(size / 16, 2 * ranks)), time_heat,
             against(kPlainMpi, 1.05, std::nullopt)),
      square("heat step", "float64", even(size / 2), time_heat, against(kPlainMpi, 1.0, 1.05)),
      wave(size / 41),
      wave(size / 16),
      square("a + b", "float32", 8, time_add, {{kOurs, kPlainLoop, {}, 1e-6}}),
      square("small operators", "float32", 8, time_small_operators,
             {{kAddRow, kPlainAdd, 2}, {kAddInPlace, kPlainAdd, 2}, {kAddIntegers, kPlainAdd, 2}}),
      {absl::StrFormat("backward through %d slices", size),
       [=](const BenchContext& context) { return time_slice_gradients(context, size); },
       {{kOurs, kLinear, 1.5}}},
      square("a + b", "float32", even(size), time_add, {{kOurs, kPlainLoop, 1.1}}),
      square("a * 0.5", "float32", even(size), time_scale, {{kOurs, kPlainLoop, 1.1}}),
      square("sum", "float32", even(size), time_sum, {{kOursMpi, kPlainLoop, 1.1}})};
#if SHARDTENSOR_WITH_OPENBLAS
  cases.push_back(
      square("matmul", "float32", even(size / 2), time_matmul, {{kOurs, kPlainBlas, 1.15}}));
#endif
#if SHARDTENSOR_WITH_FFTW && SHARDTENSOR_WITH_FFTW_MPI
  const int64_t side = even(std::max<int64_t>(size / 16, 2));
  cases.push_back(
      {absl::StrFormat("fftn, %dx%dx%d complex128", side, side, side / 2),
       [=](const BenchContext& context) { return time_fft(context, {side, side, side / 2}); },
       against(kFftwMpi, 0.8, 0.9)});
#endif
  std::ranges::copy(domain_cases(size), std::back_inserter(cases));
  std::ranges::copy(training_cases(size), std::back_inserter(cases));
  return cases;
}

std::vector<Case> sweep_cases(int64_t size, int ranks, bool is_within_host) {
  constexpr double kNoise = 1.1;
  std::vector<Case> cases;
  for (const MoveKind kind :
       {MoveKind::kS0ToS1, MoveKind::kS0ToR, MoveKind::kPToR, MoveKind::kPToS0}) {
    for (int64_t elements = 256; elements <= 16 * size * size; elements *= 2) {
      const int64_t side = internal::round_up(std::llround(std::sqrt(elements)), ranks);
      for (const Input input : {Input::kPooled, Input::kBorrowed}) {
        cases.push_back(
            {absl::StrFormat("%s, %s, %dx%d float32",
                             input == Input::kPooled ? "pooled" : "borrowed", name_of(kind), side,
                             side),
             [=](const BenchContext& context) {
               return time_move_against_mpi(context, kind, side, input);
             },
             on_both(kPlainMpi, is_within_host ? std::optional(kNoise) : std::nullopt)});
      }
    }
  }
  return cases;
}

}  // namespace shardtensor::tools
