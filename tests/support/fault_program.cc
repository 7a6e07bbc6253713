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

constexpr int kCulprit = 1;
constexpr int64_t kManyChunks = 3 << 20;  // Elements.

struct Leave {};

void wait_for_release() {
  for (int step = 0; step < 6000 && !std::filesystem::exists("release"); ++step) usleep(10000);
}

struct Job {
  const st::World& world;
  st::DeviceMesh mesh;
  int rank = world.rank();
  bool is_odd = rank == kCulprit;

  st::ShardTensor rows(int64_t columns = 6, st::DType dtype = st::DType::kFloat32,
                       const st::Cuts& cuts = {}) const {
    return st::zeros(st::ShardSpec(mesh, {2 * mesh.size(), columns}, {st::Shard(0)}, cuts), dtype);
  }
  st::Cuts odd_cuts() const {
    std::vector<int64_t> lengths(mesh.size(), 2);
    if (is_odd) {
      ++lengths.front();
      --lengths.back();
    }
    return {lengths, {}};
  }
  int next() const { return (rank + 1) % mesh.size(); }
};

using Fault = std::function<void(const Job&)>;

std::map<std::string, Fault> disagreements() {
  return {
      {"operation", [](const Job& job) { job.is_odd ? max(job.rows()) : sum(job.rows()); }},
      {"reduction",
       [](const Job& job) {
         const st::Placement terms = job.is_odd ? st::Partial(st::ReduceOp::kMax) : st::Partial();
         st::zeros(st::ShardSpec(job.mesh, {8}, {terms})).full_tensor();
       }},
      {"each-is-root", [](const Job& job) { job.rows().gather(job.rank); }},
      {"none-is-root", [](const Job& job) { job.rows().gather(job.next()); }},
      {"none-is-root-large", [](const Job& job) { job.rows(kManyChunks).gather(job.next()); }},
      {"none-is-root-then-agree",
       [](const Job& job) {
         job.rows().gather(job.next());
         job.world.agree([] {});
       }},
      {"src",
       [](const Job& job) {
         scatter_tensor(job.rows().local(), job.rank, job.mesh, {st::Shard(0)});
       }},
      {"dtype",
       [](const Job& job) {
         job.rows(6, job.is_odd ? st::DType::kInt32 : st::DType::kFloat32).full_tensor();
       }},
      {"shape", [](const Job& job) { job.rows(job.is_odd ? kManyChunks : 1).full_tensor(); }},
      {"placements",
       [](const Job& job) {
         job.rows().redistribute({job.is_odd ? st::Shard(1) : st::Replicate()});
       }},
      {"nothing-to-move",
       [](const Job& job) {
         job.rows().redistribute({job.is_odd ? st::Shard(0) : st::Replicate()});
       }},
      {"cuts",
       [](const Job& job) { job.rows(6, st::DType::kFloat32, job.odd_cuts()).full_tensor(); }},
      {"halo", [](const Job& job) { with_halo(job.rows(), {.width = {job.is_odd ? 2 : 1, 0}}); }},
      {"skipped-call",
       [](const Job& job) {
         if (!job.is_odd) max(job.rows());
       }},
      {"bad-argument",
       [](const Job& job) {
         try {
           job.rows().gather(job.is_odd ? 99 : 0);
         } catch (const st::Error& error) {
           if (error.code() != st::ErrorCode::kInvalidArgument) throw;
         }
         job.rows().gather(0);
       }},
      {"skipped-move",
       [](const Job& job) {
         // The last rank gets snapshots from the others, and must not mix two of them.
         const st::DeviceMesh senders(job.world, {job.mesh.size() - 1},
                                      {.backend = job.mesh.backend()});
         const auto receiver = st::DeviceMesh::from_ranks(job.world, {1}, {senders.size()},
                                                          {.backend = job.mesh.backend()});
         for (int step = 0; step < 3; ++step) {
           const st::ShardTensor x = st::full(st::ShardSpec(senders, {8}, {st::Shard(0)}), step);
           sum(x);
           if (job.is_odd && step == 1) continue;
           const st::ShardTensor got = x.redistribute(st::ShardSpec(receiver, {8}, {st::Shard(0)}));
           if (receiver.is_member() && min(got).item<int>() != max(got).item<int>()) std::abort();
         }
       }},
      {"agree",
       [](const Job& job) {
         if (job.is_odd) job.world.agree([] {});
       }},
      {"new-mesh",
       [](const Job& job) {
         if (job.is_odd) st::DeviceMesh(job.world, {-1});
       }},
      {"other-backend",
       [](const Job& job) {
         const bool is_mpi = job.mesh.backend() == st::Backend::kMpi;
         const st::DeviceMesh other(job.world, {-1},
                                    {.backend = is_mpi ? st::Backend::kGloo : st::Backend::kMpi});
         job.is_odd ? max(st::zeros(st::ShardSpec(other, {9}, {st::Shard(0)}))) : sum(job.rows());
       }},
  };
}

std::map<std::string, Fault> lone_failures() {
  // Leaves the culprit room for small things only.
  const auto restrict_memory = [](const Job& job, int mebibytes = 16) {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const auto bytes = static_cast<rlim_t>(pages * getpagesize() + (mebibytes << 20));
    const rlimit limit = {bytes, bytes};
    if (job.is_odd) setrlimit(RLIMIT_AS, &limit);
  };
  return {
      {"allocate",
       [=](const Job& job) {
         const st::ShardTensor x = job.rows(kManyChunks);
         restrict_memory(job);
         x.full_tensor();
       }},
      {"allocate-on-other-mesh",
       [=](const Job& job) {
         const st::ShardTensor x = job.rows(kManyChunks);
         const auto lone = st::DeviceMesh::from_ranks(job.world, {1}, {kCulprit});
         restrict_memory(job);
         x.redistribute(st::ShardSpec(lone, x.shape(), {st::Replicate()}));
       }},
      // These two fail within the operator, and not where it makes its result.
      {"index_select",
       [=](const Job& job) {
         const st::ShardTensor x = job.rows(1);
         const st::ShardTensor index = st::zeros(
             st::ShardSpec(job.mesh, {job.mesh.size() << 20}, {st::Shard(0)}), st::DType::kInt64);
         restrict_memory(job);
         index_select(x, 0, index);
       }},
      {"fft",
       [=](const Job& job) {
         constexpr int64_t kPrime = 262147;
         const st::ShardTensor x = job.rows(kPrime, st::DType::kComplex64);
         restrict_memory(job);
         fft(x);
       }},
      {"DeviceMesh",
       [=](const Job& job) {
         restrict_memory(job, 2);
         st::DeviceMesh(job.world, {-1}, {.network_interface = "lo"});
       }},
      {"read",
       [](const Job& job) {
         job.world.agree([&] { return job.is_odd ? st::load_npy("absent.npy") : st::Tensor(); });
       }},
  };
}

// Each also has the forms "amid-", with some chunks of a transfer sent, and "timed-", at any moment
// of a run of transfers.
std::map<std::string, Fault> departures() {
  const std::map<std::string, std::function<void()>> ways = {
      {"skip",
       [] {
         wait_for_release();
         std::exit(0);
       }},
      {"return", [] { throw Leave(); }},
      {"throw", [] { throw std::runtime_error("the culprit gives up"); }},
      {"exit", [] { std::exit(0); }},
      {"crash", [] { _exit(3); }},
      {"kill", [] { kill(getpid(), SIGKILL); }},
      {"stop", [] { kill(getpid(), SIGSTOP); }},
  };
  std::map<std::string, Fault> faults;
  faults["sink"] = [](const Job& job) {
    if (job.is_odd) throw Leave();
    for (;; usleep(100000)) job.rows().gather(kCulprit);
  };
  for (const auto& [name, way] : ways) {
    faults[name] = [depart = way](const Job& job) {
      if (job.is_odd) depart();
    };
    faults["amid-" + name] = [depart = way](const Job& job) {
      const st::ShardTensor field = with_halo(job.rows(kManyChunks), {.width = {1, 0}});
      st::HaloExchange exchange = start_halo_exchange(field);
      if (job.is_odd) depart();
      exchange.wait();
    };
    faults["timed-" + name] = [depart = way](const Job& job) {
      const st::ShardTensor x = job.rows(kManyChunks);
      if (job.is_odd) {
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
  const Job job = {world,
                   st::DeviceMesh(world, {-1},
                                  {.backend = st::parse_backend(words.at(1)),
                                   .timeout = std::chrono::duration<double>(stod(words.at(2)))})};
  const st::ShardTensor sound = job.rows();
  std::string report = outcome([&] {
    faults.at(words.at(0))(job);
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
