// This is a simulation code that runs MPI itself, and gives shardtensor its even ranks, in reverse
// order.

#include <mpi.h>
#include <shardtensor/mpi.h>
#include <shardtensor/shardtensor.h>

#include <csignal>
#include <cstdio>

#include "mesh/mesh.h"

namespace st = shardtensor;

namespace {

st::ShardTensor outlives_main;

// Returns the sum over a ring of cells of (left neighbour) * (right neighbour).
double run_on_communicator(MPI_Comm half, Mesh& mesh, st::Backend backend) {
  const st::World world = st::world_from_mpi(half);
  mesh = Mesh(world.rank());
  const st::ShardSpec spec = st::ShardSpec::from_boxes(
      world, {{world.rank() * Mesh::kCellsPerRank}, {Mesh::kCellsPerRank}}, {.backend = backend});
  const st::ShardTensor u =
      st::from_local_with_halo(st::borrow(mesh.cells.data(), {mesh.cells.size()}), spec,
                               {.width = {1}, .boundary = {st::Periodic()}});

  // The program's own messages on the communicator that it passed in must not mix with the
  // library's.
  int token = 0;
  MPI_Request anything = MPI_REQUEST_NULL;
  MPI_Irecv(&token, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &anything);
  outlives_main = st::from_function<double>(spec, [](const st::Shape&) { return 0; });
  st::stencil<double>(outlives_main, u, [](st::At<double> at) { return at(-1) * at(1); });
  const int answer = 42;
  MPI_Send(&answer, 1, MPI_INT, (world.rank() + 1) % world.size(), 0, half);
  MPI_Wait(&anything, MPI_STATUS_IGNORE);

  st::map<double>(outlives_main, outlives_main, [=](double x) { return token == answer ? x : 0; });
  return st::sum(outlives_main).item<double>();
}

bool is_left_as_found(MPI_Comm comm) {
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(comm, &handler);
  struct sigaction on_sigpipe = {};
  sigaction(SIGPIPE, nullptr, &on_sigpipe);
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return handler == MPI_ERRORS_ARE_FATAL && on_sigpipe.sa_handler == SIG_DFL &&
         sigismember(&blocked, SIGPIPE) == 0;
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  Mesh mesh(0);
  const st::Backend backend = st::parse_backend(argv[1]);
  double total = rank % 2 == 0 ? run_on_communicator(half, mesh, backend) : 0;
  const bool is_untouched = is_left_as_found(half);
  MPI_Comm_free(&half);
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  MPI_Finalize();

  if (rank == 0) std::printf("total %g, ghost %g\n", total, mesh.cells.front());
  try {
    if (outlives_main.defined()) st::sum(outlives_main);
  } catch (const st::Error& error) {
    if (rank == 0) std::printf("%s\n", error.what());
  }
  return is_untouched ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
