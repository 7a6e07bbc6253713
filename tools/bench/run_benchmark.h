#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace shardtensor::tools {

// These are the names of the variants.
inline constexpr const char* kOurs = "ours";
inline constexpr const char* kOursMpi = "ours on MPI";
inline constexpr const char* kOursGloo = "ours on Gloo";
inline constexpr const char* kPlainMpi = "plain MPI";
inline constexpr const char* kPlainGloo = "plain Gloo";
inline constexpr const char* kPlainLoop = "plain loop";
inline constexpr const char* kPlainBlas = "plain BLAS";
inline constexpr const char* kFftwMpi = "FFTW-MPI";
inline constexpr const char* kPlainAdd = "a + b";
inline constexpr const char* kAddRow = "a + row";
inline constexpr const char* kAddInPlace = "a += b";
inline constexpr const char* kAddIntegers = "integer a + b";
inline constexpr const char* kFloor = "floor";
inline constexpr const char* kOneRank = "one rank";
inline constexpr const char* kReplicated = "replicated";
/// These two name the times that a smaller run of ours predicts.
inline constexpr const char* kNLogN = "n log n";
inline constexpr const char* kLinear = "linear";
/// This figure is a loss and not a time. PyTorch has to get the same one if it does the same
/// training.
inline constexpr const char* kThirdLoss = "third loss";

/// One way to do a case's work. Every rank of MPI_COMM_WORLD calls both functions.
struct Variant {
  std::string name;
  std::function<void()> run;
  /// Returns whether this rank's latest result is right.
  std::function<bool()> check;
};

/// This maps each variant's name to its seconds per call.
using Times = std::map<std::string, double>;

/// Times the variants in turns, `rounds` times over in shuffled order, and returns each one's
/// median. A sample is the time of `calls` calls on the slowest rank. It throws on all ranks if a
/// check fails.
Times run_benchmark(const std::vector<Variant>& variants, int rounds, int calls);

}  // namespace shardtensor::tools
