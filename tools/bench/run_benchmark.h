#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace shardtensor::tools {

// The contenders' names.
inline constexpr const char* kOurs = "ours";
inline constexpr const char* kOursMpi = "ours on MPI";
inline constexpr const char* kOursGloo = "ours on Gloo";
inline constexpr const char* kPlainMpi = "plain MPI";
inline constexpr const char* kPlainGloo = "plain Gloo";
inline constexpr const char* kPlainLoop = "plain loop";
inline constexpr const char* kPlainBlas = "plain BLAS";
inline constexpr const char* kFftwMpi = "FFTW-MPI";
inline constexpr const char* kFloor = "floor";
inline constexpr const char* kOneRank = "one rank";
inline constexpr const char* kReplicated = "replicated";
/// What a smaller run of ours predicts.
inline constexpr const char* kNLogN = "n log n";
inline constexpr const char* kLinear = "linear";
/// No time, but what PyTorch has to get too if it does the same training.
inline constexpr const char* kThirdLoss = "third loss";

/// One way to do a case's work. Every rank of MPI_COMM_WORLD calls both functions.
struct Variant {
  std::string name;
  std::function<void()> run;
  /// Whether this rank's latest result is right.
  std::function<bool()> check;
};

/// Seconds per call, by contender.
using Times = std::map<std::string, double>;

/// Times the contenders in turns, `rounds` times over in shuffled order. A sample is `calls`
/// calls on the slowest rank; the result is the median. Throws on all ranks if a check fails.
Times run_benchmark(const std::vector<Variant>& variants, int rounds, int calls);

}  // namespace shardtensor::tools
