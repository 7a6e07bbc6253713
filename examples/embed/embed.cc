// This example is an MPI solver that hands shardtensor its array, with no copy. shardtensor fills
// the ghost cells, and now and then moves the field to other ranks, which analyse it while the
// solver goes on.

#include <mpi.h>
#include <shardtensor/mpi.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "solver.h"

namespace st = shardtensor;

namespace {

constexpr int kSteps = 400;
constexpr int kStepsPerReport = 100;

// Wraps the solver's array as a sharded tensor. It is collective over the world, and ranks without
// a solver get a tensor that is only metadata.
st::ShardTensor wrap_solver_array(const st::World& world, std::optional<Solver>& solver,
                                  const st::MeshOptions& options) {
  st::Box box;
  st::Tensor array = st::Tensor::empty({0}, st::DType::kFloat64);
  if (solver) {
    box = {{solver->start()[0], solver->start()[1]}, {solver->count()[0], solver->count()[1]}};
    const st::Shape padded = {box.shape[0] + 2, box.shape[1] + 2};
    array = st::borrow(solver->data(), padded, st::column_major_strides(padded));
  }
  const st::ShardSpec spec = st::ShardSpec::from_boxes(world, box, options);
  return st::from_local_with_halo(array, spec,
                                  {.width = {1, 1}, .boundary = {st::Periodic(), st::Keep()}});
}

// Prints the field's sum and peak, and returns the sum. It is collective over the ranks that hold
// the field.
double analyze(int step, const st::ShardTensor& field) {
  const auto total = st::sum(field).item<double>();
  const auto peak = st::max(field).item<double>();
  if (field.mesh().coordinate()[0] == 0) {
    std::printf("step %d: total %.9f, peak %.9f\n", step, total, peak);
  }
  return total;
}

void run(st::Backend backend) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  // A third of the ranks analyse, and the others solve. A lone rank does both.
  std::vector<int> analysis_ranks(std::max(size / 3, 1));
  std::iota(analysis_ranks.begin(), analysis_ranks.end(),
            size - static_cast<int>(analysis_ranks.size()));
  const bool solves = rank < std::max(analysis_ranks.front(), 1);
  MPI_Comm solver_comm = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, solves ? 0 : 1, rank, &solver_comm);
  std::optional<Solver> solver;
  if (solves) solver.emplace(solver_comm);

  const st::World world = st::world_from_mpi(MPI_COMM_WORLD);
  const st::ShardTensor u = wrap_solver_array(world, solver, {.backend = backend});
  const auto mesh = st::DeviceMesh::from_ranks(world, {-1}, analysis_ranks, {.backend = backend});
  const st::ShardSpec in_rows(mesh, u.shape(), {st::Shard(0)});
  if (rank == analysis_ranks.front()) {
    std::printf("solving on %s\nanalysing on %s\n", to_string(u.spec()).c_str(),
                to_string(in_rows).c_str());
  }

  double total = 0;
  for (int step = 1; step <= kSteps; ++step) {
    st::exchange_halo(u);
    if (solver) solver->step();
    if (step % kStepsPerReport != 0) continue;
    const st::ShardTensor snapshot = u.redistribute(in_rows);
    if (mesh.is_member()) total = analyze(step, snapshot);
  }

  // The program's own MPI calls work as before.
  MPI_Bcast(&total, 1, MPI_DOUBLE, size - 1, MPI_COMM_WORLD);
  if (solver && std::abs(solver->total_heat() - total) > 1e-9) {
    throw std::runtime_error("embed: the analysis saw another field than the solver has");
  }
  const st::Tensor result = u.gather(/*dst=*/analysis_ranks.front());
  if (rank == analysis_ranks.front()) {
    st::save_npy("embed.npy", result);
    std::printf("wrote embed.npy\n");
  }
  MPI_Comm_free(&solver_comm);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string backend = words.size() == 2 && words[0] == "--backend" ? words[1]
                              : words.size() == 1 && words[0].starts_with("--backend=")
                                  ? words[0].substr(words[0].find('=') + 1)
                                  : "";
  if (!words.empty() && backend.empty()) {
    std::fputs("usage: embed [--backend gloo|mpi]\n", stderr);
    return words[0] == "--help" ? 0 : 1;
  }
  MPI_Init(&argc, &argv);
  try {
    run(backend.empty() ? st::Backend::kMpi : st::parse_backend(backend));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
