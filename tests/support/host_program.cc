// A program with a main of its own, for what one test process cannot show.
//
//   copy IN OUT            loads a .npy file and saves it again
//   tour BACKEND NAME      makes a few calls on a mesh whose axis has that name
//   send BACKEND           rank 0 scatters a long tensor and calls exit at once
//   move BACKEND SIDE COLUMNS PLACEMENTS...
//                          moves a matrix on a mesh of so many columns, and prints each rank's
//                          messages, bytes, bytes within the host, and peak memory
//   idle BACKEND           each rank prints a line, and then all wait for rank 0 to read one
//   cramped BACKEND        moves a matrix with no addresses left to map another rank's tensors
//   fork                   moves a matrix among threads, and then forks a child that uses a tensor
//   child BACKEND TASK     forks a child that does its task and returns from main, and goes on
//   place START            prints the rank and size of a world from World::init ("init"), or after
//                          MPI_Init from that ("hosted") or a communicator ("world", "self",
//                          "split")
//   choose BACKEND [INTERFACE]
//                          prints the backend of a mesh with these options
//   recover BACKEND START THEN
//                          catches a mismatch that leaves large sends unmatched, and then makes a
//                          new mesh ("goes-on") or not. START is "init" or "hosted"
//   soak BACKEND WHAT N    repeats "operations", "meshes" or "worlds" N times, and prints
//                          the heap, resident bytes, descriptors and threads at each tenth

#include <absl/strings/str_format.h>
#include <malloc.h>
#include <shardtensor/mpi.h>
#include <shardtensor/shardtensor.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace st = shardtensor;

namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

st::ShardTensor ramp(const st::DeviceMesh& mesh, int64_t rows, int64_t columns) {
  return st::from_function<double>(st::ShardSpec(mesh, {rows, columns}, {st::Shard(0)}),
                                   [=](const st::Shape& i) { return i[0] * columns + i[1]; });
}

void require_ramp(const st::ShardTensor& x) {
  const int64_t count = x.shape().numel();
  require(st::sum(x).item<int64_t>() == count * (count - 1) / 2, "a sum is wrong");
}

void tour(st::Backend backend, const std::string& name) {
  const st::World world = st::World::init();
  const st::DeviceMesh mesh(world, {-1}, {.names = {name}, .backend = backend});
  const st::ShardTensor x = ramp(mesh, 6, 6);
  for (int repeat = 0; repeat < 2; ++repeat) require_ramp(x.redistribute({st::Shard(1)}));
  st::exchange_halo(st::with_halo(x, {.width = {1, 0}}));
  std::cout << "rank " + std::to_string(world.rank()) + " sent " +
                   std::to_string(world.traffic().bytes_sent) + "\n";
}

[[noreturn]] void send(st::Backend backend) {
  constexpr int64_t kLength = 300000;
  const st::World world = st::World::init();
  const st::DeviceMesh mesh(world, {-1}, {.backend = backend});
  const st::Tensor sevens = st::from_vector(std::vector<int>(kLength, 7), {kLength});
  const st::ShardTensor x = st::scatter_tensor(sevens, 0, mesh, {st::Replicate()});
  require(world.rank() == 0 || x.local().to_vector<int>() == sevens.to_vector<int>(), "lost data");
  std::exit(0);
}

void move(const std::vector<std::string>& words) {
  const st::World world = st::World::init();
  const st::DeviceMesh mesh(world, {-1, std::stoi(words.at(3))},
                            {.backend = st::parse_backend(words.at(1))});
  const int64_t side = std::stoi(words.at(2));
  const auto placements = [&](size_t first) {
    return std::vector{st::internal::parse_placement(words.at(first)),
                       st::internal::parse_placement(words.at(first + 1))};
  };
  const st::ShardTensor x = st::full(st::ShardSpec(mesh, {side, side}, placements(4)), 1.0F);
  const st::ShardTensor moved = x.redistribute(placements(6));
  const st::Traffic traffic = world.traffic();
  std::cout << absl::StrFormat("%d %d %d %d\n", traffic.messages_sent, traffic.bytes_sent,
                               traffic.bytes_sent_within_host,
                               st::memory_stats().peak_bytes_in_use);
  require(st::min(moved).item<int>() == 1 && st::max(moved).item<int>() == 1, "a value is wrong");
}

void idle(st::Backend backend) {
  const st::World world = st::World::init();
  const st::ShardTensor x = ramp(st::DeviceMesh(world, {-1}, {.backend = backend}), 1000, 1000);
  require_ramp(x.redistribute({st::Shard(1)}));
  std::cout << "ready\n" << std::flush;
  if (std::string line; world.rank() == 0) std::getline(std::cin, line);
  require_ramp(x);
}

void cramped(st::Backend backend) {
  const st::World world = st::World::init();
  const st::ShardTensor x = ramp(st::DeviceMesh(world, {-1}, {.backend = backend}), 2000, 2000);
  st::empty_like(x);  // Leaves the result's block in the pool.
  rlimit limit = {};
  getrlimit(RLIMIT_AS, &limit);
  const rlimit before = limit;
  std::ifstream("/proc/self/statm") >> limit.rlim_cur;
  limit.rlim_cur = limit.rlim_cur * getpagesize() + (2 << 20);
  setrlimit(RLIMIT_AS, &limit);
  const st::ShardTensor moved = x.redistribute({st::Shard(1)});
  setrlimit(RLIMIT_AS, &before);
  require_ramp(moved);
}

void fork_after_threads() {
  st::run_ranks(3, [](st::World& world) {
    require_ramp(ramp(st::DeviceMesh(world, {-1}), 30, 9000).redistribute({st::Shard(1)}));
  });
  const st::Tensor zeros = st::Tensor::zeros({1 << 16}, st::DType::kInt32);
  const pid_t child = fork();
  if (child == 0) _exit(zeros.data<int32_t>()[5]);
  int status = -1;
  waitpid(child, &status, 0);
  require(status == 0, "the child could not read its tensor");
}

void do_childs_task(const std::string& task, const st::ShardTensor& x,
                    const std::vector<st::Tensor>& gathered) {
  if (task == "read") {
    for (const st::Tensor& whole : gathered) {
      const std::vector<double> values = whole.clone().to_vector<double>();
      for (int64_t at = 0; at < whole.numel(); ++at)
        require(values[at] == static_cast<double>(at), "the child read a wrong value");
    }
  } else if (task == "compute") {
    require(st::max(x + 1).item<int64_t>() == x.shape().numel(), "the child's result is wrong");
  } else if (task == "communicate") {
    std::string message;
    try {
      st::sum(ramp(x.mesh(), 4, 4));
    } catch (const st::Error& error) {
      message = error.what();
    }
    require(message.find("child of a fork") != std::string::npos, "the child was not refused");
  }
}

void fork_child(st::Backend backend, const std::string& task) {
  const st::World world = st::World::init();
  const st::ShardTensor x = ramp(st::DeviceMesh(world, {-1}, {.backend = backend}), 600, 600);
  require_ramp(x + 0);
  std::vector<st::Tensor> gathered;
  gathered.push_back(x.full_tensor());
  if (const st::Tensor whole = x.gather(0); whole.defined()) gathered.push_back(whole);
  const st::ShardTensor field = st::with_halo(x, {.width = {4, 0}});
  std::optional<st::HaloExchange> exchange;
  if (task == "amid") exchange.emplace(st::start_halo_exchange(field));

  std::array<int, 2> signal = {};
  require(pipe(signal.data()) == 0, "there is no pipe");
  const pid_t child = fork();
  if (child == 0) {
    alarm(100);
    close(signal[1]);
    char none = 0;
    require(read(signal[0], &none, 1) == 0, "the pipe was not closed");
    return do_childs_task(task, x, gathered);
  }
  for (const st::Tensor& whole : gathered) whole.fill(-1);
  close(signal[1]);
  int status = -1;
  waitpid(child, &status, 0);
  require(status == 0, "the child failed");
  if (exchange) exchange->wait();
  require_ramp(x.redistribute({st::Shard(1)}));
  world.agree([] {});
}

void print_backend(const std::vector<std::string>& words) {
  const st::DeviceMesh mesh(st::World::init(), {-1},
                            {.backend = st::parse_backend(words.at(1)),
                             .network_interface = words.size() > 2 ? words[2] : ""});
  require_ramp(ramp(mesh, 5, 3));
  std::cout << to_string(mesh.backend()) + "\n";
}

// Each rank sends its array to the next, which expects none, and then makes the array unreadable.
void gather_on_the_wrong_rank(const st::DeviceMesh& mesh, bool is_borrowed) {
  constexpr int64_t kLength = 1 << 20;
  constexpr size_t kBytes = kLength * sizeof(float);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "mmap failed");
  bool has_thrown = false;
  try {
    const st::Tensor own = is_borrowed ? st::borrow(static_cast<float*>(memory), {kLength})
                                       : st::Tensor::zeros({kLength}, st::DType::kFloat32);
    const st::ShardTensor x = st::from_local(own, mesh, {st::Shard(0)}, {kLength * mesh.size()});
    x.gather((mesh.world().rank() + 1) % mesh.size());
    st::sum(x);
  } catch (const st::Error& error) {
    has_thrown = error.code() == st::ErrorCode::kMismatch;
  }
  mprotect(memory, kBytes, PROT_NONE);
  require(has_thrown, "the mismatch went unnoticed");
}

void recover(st::Backend backend, bool is_hosted, bool goes_on) {
  if (is_hosted) MPI_Init(nullptr, nullptr);
  const st::World world = st::World::init();
  const auto make_mesh = [&] { return st::DeviceMesh(world, {-1}, {.backend = backend}); };
  const st::DeviceMesh failed = make_mesh();
  gather_on_the_wrong_rank(failed, /*is_borrowed=*/true);
  if (goes_on) {
    world.agree([] {});
    gather_on_the_wrong_rank(make_mesh(), /*is_borrowed=*/false);
    world.agree([] {});
    require_ramp(ramp(make_mesh(), 600, 600).redistribute({st::Shard(1)}));
  }
  if (is_hosted) MPI_Finalize();
}

void print_place(const std::string& start) {
  const auto print = [](const st::World& world) {
    require_ramp(ramp(st::DeviceMesh(world, {-1}), 5, 3));
    std::cout << absl::StrFormat("rank %d of %d\n", world.rank(), world.size());
  };
  if (start == "init") return print(st::World::init());
  MPI_Init(nullptr, nullptr);
  MPI_Comm comm = start == "self" ? MPI_COMM_SELF : MPI_COMM_WORLD;
  if (start == "split") MPI_Comm_split(MPI_COMM_WORLD, getpid(), 0, &comm);
  print(start == "hosted" ? st::World::init() : st::world_from_mpi(comm));
  MPI_Finalize();
}

void one_of_many_operations(const st::DeviceMesh& mesh, std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  // Now and then, one that goes in chunks.
  const int scale = below(500) == 0 ? 400 : 40;
  const int rows = below(scale);
  const st::ShardTensor x = ramp(mesh, rows, 1 + below(scale));
  const int root = below(mesh.size());
  switch (below(7)) {
    case 0:
      return require_ramp(x.redistribute({st::Shard(1)}));
    case 1:
      return require_ramp(st::scatter_tensor(x.gather(root), root, mesh, {st::Shard(1)}));
    case 2:
      return require_ramp(st::from_local(x.local(), mesh, {st::Shard(0)}));
    case 3:
      return require_ramp(st::with_halo(x, {.width = {below(3), 1}}));
    case 4:
      return require_ramp(x.redistribute({st::Partial()}));
    case 5:
      return require(x.full_tensor().shape() == x.shape(), "a shape is wrong");
    default:
      try {
        st::from_local(st::Tensor::empty({1}, st::DType::kInt8), x.spec());
      } catch (const st::Error&) {
        return require_ramp(x);
      }
      require(false, "a bad shape got through");
  }
}

void print_footprint() {
  const auto count = [](const char* folder) {
    return std::to_string(std::ranges::distance(std::filesystem::directory_iterator(folder)));
  };
  st::release_cached_memory();
  const struct mallinfo2 heap = mallinfo2();
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  std::cout << std::to_string(heap.uordblks + heap.hblkhd) + " " +
                   std::to_string(pages * getpagesize()) + " " + count("/proc/self/fd") + " " +
                   count("/proc/self/task") + "\n";
}

void soak(st::Backend backend, const std::string& what, int repeats) {
  const st::World world = st::World::init();
  const st::MeshOptions options = {.backend = backend};
  const st::DeviceMesh mesh(world, {-1}, options);
  std::mt19937 random(1);
  for (int repeat = 1; repeat <= repeats; ++repeat) {
    if (what == "operations") {
      one_of_many_operations(mesh, random);
    } else if (what == "meshes") {
      const st::DeviceMesh grid(world, {1, -1}, {.names = {"y", "x"}, .backend = backend});
      require_ramp(ramp(grid["x"], repeat % 50, 3));
    } else {
      require_ramp(ramp(st::DeviceMesh(st::World::init(), {-1}, options), repeat % 50, 3));
    }
    if (repeat % (repeats / 10) == 0 && world.rank() == 0) print_footprint();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "copy") {
    st::save_npy(words.at(2), st::load_npy(words.at(1)));
  } else if (words.at(0) == "tour") {
    tour(st::parse_backend(words.at(1)), words.at(2));
  } else if (words.at(0) == "move") {
    move(words);
  } else if (words.at(0) == "idle") {
    idle(st::parse_backend(words.at(1)));
  } else if (words.at(0) == "cramped") {
    cramped(st::parse_backend(words.at(1)));
  } else if (words.at(0) == "fork") {
    fork_after_threads();
  } else if (words.at(0) == "child") {
    fork_child(st::parse_backend(words.at(1)), words.at(2));
  } else if (words.at(0) == "place") {
    print_place(words.at(1));
  } else if (words.at(0) == "choose") {
    print_backend(words);
  } else if (words.at(0) == "recover") {
    recover(st::parse_backend(words.at(1)), words.at(2) == "hosted", words.at(3) == "goes-on");
  } else if (words.at(0) == "send") {
    send(st::parse_backend(words.at(1)));
  } else {
    soak(st::parse_backend(words.at(1)), words.at(2), std::stoi(words.at(3)));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " + std::string(error.what()) + "\n";
  return 1;
}
