// A program with a main of its own, for what one test process cannot show.
//
//   copy IN OUT        loads a .npy file and saves it again
//   borrow BACKEND     runs MPI itself and lends half of its ranks
//   stall BACKEND      rank 1 never makes its call
//   quit BACKEND       rank 1 exits with status 7 instead

#include <shardtensor/mpi.h>
#include <shardtensor/shardtensor.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <string>
#include <vector>

namespace st = shardtensor;

namespace {

st::ShardTensor ramp(const st::DeviceMesh& mesh) {
  return st::from_function<double>(st::ShardSpec(mesh, {10}, {st::Shard(0)}),
                                   [](const st::Shape& i) { return i[0]; });
}

void borrow(st::Backend backend) {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  st::ShardTensor outlives_mpi;
  double total = 0;
  if (rank % 2 == 0) {
    const st::World world = st::world_from_mpi(half);
    MPI_Comm_free(&half);
    outlives_mpi = ramp(st::DeviceMesh(world, {-1}, {.backend = backend}));
    total = st::sum(outlives_mpi).item<double>() + 1000 * world.rank() * (rank + 1);
  }
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  MPI_Finalize();
  if (rank == 0) std::cout << "total " << total << '\n';
}

int abandon(bool quits, st::Backend backend) {
  const st::World world = st::World::init();
  const st::ShardTensor x = ramp(st::DeviceMesh(
      world, {-1}, {.backend = backend, .timeout = std::chrono::seconds(quits ? 200 : 1)}));
  if (world.rank() == 1) {
    if (quits) return 7;
    sleep(200);
  }
  std::cout << st::sum(x).item<double>() << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "copy") {
    st::save_npy(words.at(2), st::load_npy(words.at(1)));
  } else if (words.at(0) == "borrow") {
    borrow(st::parse_backend(words.at(1)));
  } else {
    return abandon(words.at(0) == "quit", st::parse_backend(words.at(1)));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " + std::string(error.what()) + "\n";
  return 1;
}
