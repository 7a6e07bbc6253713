#pragma once

// The programs petsc_*.cc time PETSc on cases of simulation_bench. The script `run` builds them
// outside Bazel, and passes them the names of the cases that it has run. Each program ignores the
// names that it does not know.

#include <petscsys.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shardtensor::tools {

/// Ends the job if a call of PETSc has failed.
inline void check(PetscErrorCode code) {
  if (code != 0) MPI_Abort(MPI_COMM_WORLD, 1);
}

/// Returns the median seconds per call of `run`, measured as `run_benchmark` does.
inline double median_seconds(const std::function<void()>& run, int rounds, int calls) {
  constexpr int kWarmUpRounds = 2;
  std::vector<double> samples;
  for (int round = -kWarmUpRounds; round < rounds; ++round) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int call = 0; call < calls; ++call) run();
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (round >= 0) samples.push_back(seconds);
  }
  std::ranges::sort(samples);
  return samples[rounds / 2];
}

/// Prints one line for simulation_peers.py, which compares the checksum with the case's
/// `kChecksum`.
inline void print_figures(const std::string& name, const char* peer, double seconds,
                          double checksum) {
  check(PetscPrintf(PETSC_COMM_WORLD, "%s\t%s\t%.9e\t%.17e\n", name.c_str(), peer, seconds,
                    checksum));
}

/// Starts PETSc, and calls `time_case` with the name of each case.
inline int run_peer(int argc, char** argv,
                    const std::function<void(const std::string& name)>& time_case) {
  check(PetscInitializeNoArguments());
  for (const char* name : std::span(argv, argc).subspan(1)) time_case(name);
  return PetscFinalize();
}

}  // namespace shardtensor::tools
