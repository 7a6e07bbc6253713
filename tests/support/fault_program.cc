// fault_program FAULT BACKEND TIMEOUT [hosted]: provokes a fault among real processes.
//
// Each rank makes the faulty call and one more, and writes in rank-N.txt the first error's code and
// message, and what a further call says. It then stays alive until the test makes the file
// "release", so that no rank learns of the fault from another's exit. With `hosted`, the program
// starts and ends MPI itself.

#include <shardtensor/mpi.h>
#include <shardtensor/shardtensor.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace st = shardtensor;

namespace {

constexpr int kFaultyRank = 1;
constexpr int64_t kManyChunks = 3 << 20;  // This counts elements.

struct Leave {};

void wait_for_release() {
  for (int step = 0; step < 6000 && !std::filesystem::exists("release"); ++step) usleep(10000);
}

struct FaultContext {
  const st::World& world;
  st::DeviceMesh mesh;
  int rank = world.rank();
  bool is_faulty = rank == kFaultyRank;

  st::ShardTensor rows(int64_t columns = 6, st::DType dtype = st::DType::kFloat32,
                       const st::Cuts& cuts = {}) const {
    return st::zeros(st::ShardSpec(mesh, {2 * mesh.size(), columns}, {st::Shard(0)}, cuts), dtype);
  }
  st::Cuts faulty_cuts() const {
    std::vector<int64_t> lengths(mesh.size(), 2);
    if (is_faulty) {
      ++lengths.front();
      --lengths.back();
    }
    return {lengths, {}};
  }
  int next() const { return (rank + 1) % mesh.size(); }
};

using Fault = std::function<void(const FaultContext&)>;

std::map<std::string, Fault> disagreements() {
  return {
      {"operation",
       [](const FaultContext& context) {
         context.is_faulty ? max(context.rows()) : sum(context.rows());
       }},
      {"reduction",
       [](const FaultContext& context) {
         const st::Placement terms =
             context.is_faulty ? st::Partial(st::ReduceOp::kMax) : st::Partial();
         st::zeros(st::ShardSpec(context.mesh, {8}, {terms})).full_tensor();
       }},
      {"each-is-root", [](const FaultContext& context) { context.rows().gather(context.rank); }},
      {"none-is-root", [](const FaultContext& context) { context.rows().gather(context.next()); }},
      {"none-is-root-large",
       [](const FaultContext& context) { context.rows(kManyChunks).gather(context.next()); }},
      {"none-is-root-then-agree",
       [](const FaultContext& context) {
         context.rows().gather(context.next());
         context.world.agree([] {});
       }},
      {"src",
       [](const FaultContext& context) {
         scatter_tensor(context.rows().local(), context.rank, context.mesh, {st::Shard(0)});
       }},
      {"dtype",
       [](const FaultContext& context) {
         context.rows(6, context.is_faulty ? st::DType::kInt32 : st::DType::kFloat32).full_tensor();
       }},
      {"shape",
       [](const FaultContext& context) {
         context.rows(context.is_faulty ? kManyChunks : 1).full_tensor();
       }},
      {"placements",
       [](const FaultContext& context) {
         context.rows().redistribute({context.is_faulty ? st::Shard(1) : st::Replicate()});
       }},
      {"nothing-to-move",
       [](const FaultContext& context) {
         context.rows().redistribute({context.is_faulty ? st::Shard(0) : st::Replicate()});
       }},
      {"cuts",
       [](const FaultContext& context) {
         context.rows(6, st::DType::kFloat32, context.faulty_cuts()).full_tensor();
       }},
      {"halo",
       [](const FaultContext& context) {
         with_halo(context.rows(), {.width = {context.is_faulty ? 2 : 1, 0}});
       }},
      {"skipped-call",
       [](const FaultContext& context) {
         if (!context.is_faulty) max(context.rows());
       }},
      {"bad-argument",
       [](const FaultContext& context) {
         try {
           context.rows().gather(context.is_faulty ? 99 : 0);
         } catch (const st::Error& error) {
           if (error.code() != st::ErrorCode::kInvalidArgument) throw;
         }
         context.rows().gather(0);
       }},
      {"skipped-move",
       [](const FaultContext& context) {
         // The last rank gets snapshots from the others, and must not mix two of them.
         const st::DeviceMesh senders(context.world, {context.mesh.size() - 1},
                                      {.backend = context.mesh.backend()});
         const auto receiver = st::DeviceMesh::from_ranks(context.world, {1}, {senders.size()},
                                                          {.backend = context.mesh.backend()});
         for (int step = 0; step < 3; ++step) {
           const st::ShardTensor x = st::full(st::ShardSpec(senders, {8}, {st::Shard(0)}), step);
           sum(x);
           if (context.is_faulty && step == 1) continue;
           const st::ShardTensor got = x.redistribute(st::ShardSpec(receiver, {8}, {st::Shard(0)}));
           if (receiver.is_member() && min(got).item<int>() != max(got).item<int>()) std::abort();
         }
       }},
      {"agree",
       [](const FaultContext& context) {
         if (context.is_faulty) context.world.agree([] {});
       }},
      {"new-mesh",
       [](const FaultContext& context) {
         if (context.is_faulty) st::DeviceMesh(context.world, {-1});
       }},
      {"other-backend",
       [](const FaultContext& context) {
         const bool is_mpi = context.mesh.backend() == st::Backend::kMpi;
         const st::DeviceMesh other(context.world, {-1},
                                    {.backend = is_mpi ? st::Backend::kGloo : st::Backend::kMpi});
         context.is_faulty ? max(st::zeros(st::ShardSpec(other, {9}, {st::Shard(0)})))
                           : sum(context.rows());
       }},
  };
}

std::map<std::string, Fault> lone_failures() {
  // Leaves the faulty rank memory for small things only.
  const auto restrict_memory = [](const FaultContext& context, int mebibytes = 16) {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const auto bytes = static_cast<rlim_t>(pages * getpagesize() + (mebibytes << 20));
    const rlimit limit = {bytes, bytes};
    if (context.is_faulty) setrlimit(RLIMIT_AS, &limit);
  };
  return {
      {"allocate",
       [=](const FaultContext& context) {
         const st::ShardTensor x = context.rows(kManyChunks);
         restrict_memory(context);
         x.full_tensor();
       }},
      {"allocate-on-other-mesh",
       [=](const FaultContext& context) {
         const st::ShardTensor x = context.rows(kManyChunks);
         const auto lone = st::DeviceMesh::from_ranks(context.world, {1}, {kFaultyRank});
         restrict_memory(context);
         x.redistribute(st::ShardSpec(lone, x.shape(), {st::Replicate()}));
       }},
      // These two fail within the operator, and not where it makes its result.
      {"index_select",
       [=](const FaultContext& context) {
         const st::ShardTensor x = context.rows(1);
         const st::ShardTensor index =
             st::zeros(st::ShardSpec(context.mesh, {context.mesh.size() << 22}, {st::Shard(0)}),
                       st::DType::kInt64);
         restrict_memory(context);
         index_select(x, 0, index);
       }},
      {"fft",
       [=](const FaultContext& context) {
         constexpr int64_t kPrime = 262147;
         const st::ShardTensor x = context.rows(kPrime, st::DType::kComplex64);
         restrict_memory(context);
         fft(x);
       }},
      {"DeviceMesh",
       [=](const FaultContext& context) {
         restrict_memory(context, 2);
         st::DeviceMesh(context.world, {-1}, {.network_interface = "lo"});
       }},
      {"read",
       [](const FaultContext& context) {
         context.world.agree(
             [&] { return context.is_faulty ? st::load_npy("absent.npy") : st::Tensor(); });
       }},
  };
}

// Returns the faults in which a rank leaves. Each also has the form "amid-", with some chunks of a
// transfer sent, and the form "timed-", at any moment of a run of transfers.
std::map<std::string, Fault> departures() {
  const std::map<std::string, std::function<void()>> ways = {
      {"skip",
       [] {
         wait_for_release();
         std::exit(0);
       }},
      {"return", [] { throw Leave(); }},
      {"throw", [] { throw std::runtime_error("the faulty rank gives up"); }},
      {"exit", [] { std::exit(0); }},
      {"crash", [] { _exit(3); }},
      {"kill", [] { kill(getpid(), SIGKILL); }},
      {"stop", [] { kill(getpid(), SIGSTOP); }},
  };
  std::map<std::string, Fault> faults;
  faults["sink"] = [](const FaultContext& context) {
    if (context.is_faulty) throw Leave();
    for (;; usleep(100000)) context.rows().gather(kFaultyRank);
  };
  for (const auto& [name, way] : ways) {
    faults[name] = [depart = way](const FaultContext& context) {
      if (context.is_faulty) depart();
    };
    faults["amid-" + name] = [depart = way](const FaultContext& context) {
      const st::ShardTensor field = with_halo(context.rows(kManyChunks), {.width = {1, 0}});
      st::HaloExchange exchange = start_halo_exchange(field);
      if (context.is_faulty) depart();
      exchange.wait();
    };
    faults["timed-" + name] = [depart = way](const FaultContext& context) {
      const st::ShardTensor x = context.rows(kManyChunks);
      if (context.is_faulty) {
        std::thread([=] {
          usleep(200000);
          depart();
        }).detach();
      }
      while (true) x.redistribute({st::Shard(1)});
    };
  }
  return faults;
}

std::string outcome(const std::function<void()>& fn) {
  try {
    fn();
  } catch (const st::Error& error) {
    return std::to_string(static_cast<int>(error.code())) + " " + error.what() + "\n";
  }
  return "-1 no error\n";
}

int provoke(const st::World& world, const std::vector<std::string>& words) try {
  std::map<std::string, Fault> faults = disagreements();
  faults.merge(lone_failures());
  faults.merge(departures());
  const FaultContext context = {
      world, st::DeviceMesh(world, {-1},
                            {.backend = st::parse_backend(words.at(1)),
                             .timeout = std::chrono::duration<double>(stod(words.at(2)))})};
  const st::ShardTensor sound = context.rows();
  std::string report = outcome([&] {
    faults.at(words.at(0))(context);
    sum(sound);
  });
  report += outcome([&] { sum(sound); });
  const std::string name = "rank-" + std::to_string(world.rank());
  std::ofstream(name + ".part") << report;
  std::filesystem::rename(name + ".part", name + ".txt");
  wait_for_release();
  return 1;
} catch (const Leave&) {
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4) return provoke(st::World::init(), words);
  MPI_Init(&argc, &argv);
  const st::World world = st::world_from_mpi(MPI_COMM_WORLD);
  if (provoke(world, words) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << "error: " + std::string(error.what()) + "\n";
  return 2;
}
