#include "tools/doctor/doctor_command.h"

#include <absl/flags/flag.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include "examples/common/program.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/bootstrap/interfaces.h"
#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/transports/shm/shm_context.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/tensor/tensor.h"
#include "tools/doctor/backend_flag.h"
#include "tools/doctor/collective_checks.h"
#include "tools/doctor/site.h"

namespace shardtensor::tools {
namespace {

using internal::ProcessGroup;
using internal::Seconds;

constexpr const char* kUsage =
    "usage: mpirun -n RANKS shardtensor doctor [OPTIONS]\n"
    "Describes the job, checks every collective, and measures latency and bandwidth.";

// These lengths count int64 elements. The first fits in one message, and the second takes many
// chunks.
constexpr std::array<int64_t, 2> kCheckedLengths = {8, 1 << 20};
constexpr int64_t kLargeMessage = 16 << 20;
constexpr size_t kMaxHostsMeasured = 16;
// Gloo connects every pair of ranks, and runs out of ports in jobs that MPI handles well.
constexpr int kMostRanksToTryGloo = 256;

void print(const World& world, const std::string& text) {
  if (world.rank() != 0) return;
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

bool check_collectives(const World& world, ProcessGroup& group) {
  bool are_all_right = true;
  for (const CollectiveCheck& check : collective_checks()) {
    uint8_t is_right = 1;
    for (const int64_t length : kCheckedLengths) {
      if (!check.passes(group, length)) is_right = 0;
    }
    const auto verdicts = internal::gather_values(world.state().control(), "doctor", is_right);
    const auto wrong = std::ranges::find(verdicts, 0);
    are_all_right = are_all_right && wrong == verdicts.end();
    print(world, absl::StrFormat("  %-15s %s\n", check.name,
                                 wrong == verdicts.end()
                                     ? "ok"
                                     : absl::StrCat("WRONG on rank ", wrong - verdicts.begin())));
  }
  return are_all_right;
}

// Returns half the median time of a message to the other rank of a pair and back.
Seconds one_way_time(ProcessGroup& pair, int64_t bytes, int trips) {
  constexpr internal::Signature kCall = {.operation = "doctor"};
  const Tensor message = Tensor::zeros({bytes}, DType::kUInt8, pair.device());
  const internal::Region array = message.region();
  const internal::CommPlan send = {
      .sends = {{pair.ranks()[1 - pair.index()], {0, internal::whole(array.shape)}}},
      .is_one_to_one = true};
  const internal::CommPlan receive = send.reversed();
  std::vector<Seconds> times(trips);
  for (Seconds& time : times) {
    const auto began = std::chrono::steady_clock::now();
    execute(pair, kCall, pair.index() == 0 ? send : receive, {&array, 1});
    execute(pair, kCall, pair.index() == 0 ? receive : send, {&array, 1});
    synchronize(current_stream(pair.device()));
    time = std::chrono::steady_clock::now() - began;
  }
  std::ranges::sort(times);
  return times[trips / 2] / 2;
}

void measure_links(const World& world, ProcessGroup& group, const Site& site) {
  for (size_t host = 0; host < std::min(site.hosts.size(), kMaxHostsMeasured); ++host) {
    const int peer = site.hosts[host].back();
    if (peer == 0) continue;
    if (world.rank() == 0 || world.rank() == peer) {
      const std::unique_ptr<ProcessGroup> pair = group.subgroup({0, peer}, peer);
      const Seconds latency = one_way_time(*pair, 8, 201);
      const Seconds large = one_way_time(*pair, kLargeMessage, 7);
      print(world,
            absl::StrFormat("  rank 0 to %d (%s host): latency %.1f us, bandwidth %.2f GB/s\n",
                            peer, host == 0 ? "same" : "another", latency.count() * 1e6,
                            kLargeMessage / large.count() / 1e9));
    }
    barrier(group, {.operation = "doctor"});
  }
}

std::string describe_same_host_path(const World& world, const DeviceMesh& mesh) {
  if (world.size() == 1) return "not needed on 1 rank";
  const internal::ShmContext* host = mesh.state().world_group->channel().link_state().shm;
  const auto on_how_many = [&](bool holds) {
    const auto all =
        internal::gather_values(world.state().control(), "doctor", static_cast<int>(holds));
    return std::ranges::count(all, 1);
  };
  const auto on_path = on_how_many(host != nullptr);
  const auto with_heap = on_how_many(host != nullptr && host->heap() != nullptr);
  const auto with_reads = on_how_many(host != nullptr && host->can_read_processes());
  std::string text =
      absl::StrFormat("%d of %d ranks; shared tensors on %d, cross-memory reads on %d", on_path,
                      world.size(), with_heap, with_reads);
  const auto hint = [&](bool applies, const char* words) {
    if (applies) absl::StrAppendFormat(&text, "\n  %-15s %s", "", words);
  };
  hint(on_path < world.size(),
       "it needs another rank on the host, memfd_create, /proc, and no SHARDTENSOR_SAME_HOST=0");
  hint(with_heap < on_path, "shared tensors need no ulimit -v, and room under ulimit -f and -n");
  hint(
      with_reads < on_path,
      "cross-memory reads need process_vm_readv, which seccomp or kernel.yama.ptrace_scope denies");
  return text;
}

void examine(const World& world, Backend backend, const Site& site) {
  print(world, absl::StrFormat("\nbackend %s\n", to_string(backend)));
  const DeviceMesh mesh(world, {-1}, {.backend = backend});
  print(world, absl::StrFormat("  %-15s %s\n", "device", to_string(mesh.device())));
  if (backend == kAutoBackend)
    print(world, absl::StrFormat("  %-15s %s\n", "stands for", to_string(mesh.backend())));
  if (mesh.backend() == Backend::kGloo && world.size() > 1) {
    const std::vector<std::string> addresses =
        internal::gather_texts(world.state().control(), "doctor",
                               internal::listening_address("doctor", site.hosts.size() == 1));
    const auto of_host = [&](std::string* out, const std::vector<int>& ranks) {
      out->append(addresses[ranks.front()]);
    };
    print(world,
          absl::StrFormat("  %-15s %s\n", "listens on", absl::StrJoin(site.hosts, ", ", of_host)));
  }
  if (backend != Backend::kNccl)
    print(world,
          absl::StrFormat("  %-15s %s\n", "same-host path", describe_same_host_path(world, mesh)));
  if (!check_collectives(world, *mesh.state().members)) {
    internal::fail(ErrorCode::kUnavailable, "doctor: a collective gave wrong values; see above");
  }
  measure_links(world, *mesh.state().members, site);
}

void doctor(World& world) {
  const std::string asked = absl::GetFlag(FLAGS_backend);
  const bool is_too_large = world.state().is_on_mpi() && world.size() > kMostRanksToTryGloo;
  const Backend first_offered =
      has_backend(Backend::kGloo) && !is_too_large ? Backend::kGloo : Backend::kMpi;
  std::vector<Backend> backends = {asked.empty() ? first_offered : parse_backend(asked)};
  if (asked.empty() && first_offered != Backend::kMpi && world.state().is_on_mpi())
    backends.push_back(Backend::kMpi);

  const Site site = describe_site(world, asked.empty() || backends[0] == Backend::kNccl);
  if (asked.empty() && site.has_a_gpu_per_rank) backends.push_back(Backend::kNccl);
  print(world, site.description);
  std::optional<Error> first;
  for (const Backend backend : backends) {
    const std::optional<Error> error = internal::error_from([&] { examine(world, backend, site); });
    if (error) print(world, absl::StrFormat("  FAILED: %s\n", error->what()));
    if (!first) first = error;
  }
  if (first) throw Error(*first);
  print(world, world.size() > 1 ? "\nAll checks passed.\n"
                                : "\nAll checks passed, but on 1 rank. Run this under mpirun, with "
                                  "the ranks and hosts of your job, to try the network.\n");
}

}  // namespace

int doctor_command(int argc, char** argv) {
  return examples::run_program(examples::WorldKind::kLaunched, argc, argv, kUsage, doctor,
                               {__FILE__, backend_flag_file()});
}

}  // namespace shardtensor::tools
