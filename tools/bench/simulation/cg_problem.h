#pragma once

#include <array>
#include <cstdint>

namespace shardtensor::tools {

/// The cases of `cg` take a fixed number of iterations on Poisson's equation, in a square or cube
/// that is 0 beyond its edges. A figure is the time of a whole solve, over that number. The
/// checksum is the norm of the last iterate.
struct PoissonProblem {
  const char* name;
  int dims;
  int64_t side;
};

inline constexpr std::array<PoissonProblem, 3> kPoissonProblems = {{
    {"cg, 7-point, 128^3", 3, 128},
    {"cg, 7-point, 75^3", 3, 75},
    {"cg, 5-point, 128^2", 2, 128},
}};
inline constexpr int kPoissonIterations = 60;

/// Returns the right-hand side. In two dimensions, `z` is 0.
inline double poisson_source(int64_t z, int64_t y, int64_t x) {
  return static_cast<double>((z * 53 + y * 31 + x * 7) % 101) / 101;
}

}  // namespace shardtensor::tools
