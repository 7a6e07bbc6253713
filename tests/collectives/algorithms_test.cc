// These cases run the selector's schedules for many ranks and hosts in one thread, by following the
// rules of `CommPlan` cell by cell.

#include <cmath>
#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "shardtensor/collectives/algorithms/selector.h"
#include "shardtensor/collectives/p2p/message_sizes.h"
#include "shardtensor/collectives/transports/gloo/gloo_transport.h"
#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

using internal::ArrayCells;
using internal::CommPlan;
using internal::Message;
using internal::Network;
using internal::Participants;
using internal::Schedule;

using FlatArrays = std::map<int, std::vector<double>>;

// A job in which every rank has the one-dimensional arrays 0 and 1, of float64.
class SimulatedJob {
 public:
  using MakePlan = std::function<CommPlan(const Participants&)>;

  SimulatedJob(const std::vector<int>& hosts, const MakePlan& make,
               Backend backend = Backend::kGloo)
      : arrays(hosts.size()), messages_sent(hosts.size()), hosts_(hosts) {
    auto ranks = std::make_shared<std::vector<int>>(hosts.size());
    std::iota(ranks->begin(), ranks->end(), 0);
    const Network network(backend, hosts);
    for (const int rank : *ranks)
      schedules.push_back(select_algorithm(make({ranks, rank}), network, dtypes_));
  }

  void run() {
    for (const Schedule& schedule : schedules)
      REQUIRE(schedule.rounds.size() == schedules[0].rounds.size());
    for (size_t round = 0; round < schedules[0].rounds.size(); ++round) run_round(round);
  }

  std::vector<Schedule> schedules;
  std::vector<FlatArrays> arrays;
  std::vector<int64_t> messages_sent;
  int64_t bytes_between_hosts = 0;

 private:
  // Unset cells are NaN, so a result that depends on one is wrong.
  std::span<double> cells_of(int rank, const ArrayCells& cells) {
    const Schedule::Scratch* scratch = schedules[rank].scratch_of(cells);
    const int64_t start = cells.box.offset[0] - (scratch != nullptr ? scratch->box.offset[0] : 0);
    std::vector<double>& array = arrays[rank][cells.array];
    array.resize(std::max(std::ssize(array), start + cells.box.shape[0]), NAN);
    return std::span(array).subspan(start, cells.box.shape[0]);
  }

  std::vector<double> read(int rank, const ArrayCells& cells) {
    const std::span<double> values = cells_of(rank, cells);
    return {values.begin(), values.end()};
  }

  void write(int rank, const ArrayCells& cells, const std::vector<double>& values, bool adds) {
    const std::span<double> target = cells_of(rank, cells);
    if (target.size() != values.size()) FAIL("a receive does not match its send");
    for (size_t at = 0; at < values.size(); ++at) target[at] = values[at] + (adds ? target[at] : 0);
  }

  void run_round(size_t round) {
    std::map<std::pair<int, int>, std::deque<std::vector<double>>> in_flight;
    for (int rank = 0; rank < std::ssize(schedules); ++rank) {
      const CommPlan& plan = schedules[rank].rounds[round].plan;
      for (const auto& [from, to, adds] : plan.copies) write(rank, to, read(rank, from), adds);
      for (const Message& send : plan.sends) {
        auto& stream = in_flight[{rank, send.peer}];
        if (stream.empty() && send.peer != rank) ++messages_sent[rank];
        stream.push_back(read(rank, send.cells));
        if (hosts_[rank] != hosts_[send.peer]) bytes_between_hosts += 8 * send.cells.box.shape[0];
      }
    }
    for (int rank = 0; rank < std::ssize(schedules); ++rank) {
      for (const Message& receive : schedules[rank].rounds[round].plan.receives) {
        auto& stream = in_flight[{receive.peer, rank}];
        if (stream.empty()) FAIL("a receive has no send");
        write(rank, receive.cells, stream.front(), receive.combines);
        stream.pop_front();
      }
    }
    for (const auto& [ends, stream] : in_flight) {
      if (!stream.empty()) FAIL("a send has no receive");
    }
  }

  std::vector<int> hosts_;
  std::array<internal::Region, 2> dtypes_ = {internal::Region{.dtype = DType::kFloat64},
                                             internal::Region{.dtype = DType::kFloat64}};
};

std::vector<int> hosts_of_size(int ranks, int per_host) {
  std::vector<int> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / per_host;
  return hosts;
}

std::vector<double> terms_of(int rank, int64_t length) {
  std::vector<double> terms(length);
  for (int64_t at = 0; at < length; ++at)
    terms[at] = static_cast<double>((at * 7 + rank * rank) % 101);
  return terms;
}

std::vector<double> sums_of(int ranks, int64_t length) {
  std::vector<double> sums(length);
  for (int rank = 0; rank < ranks; ++rank)
    std::ranges::transform(sums, terms_of(rank, length), sums.begin(), std::plus());
  return sums;
}

SimulatedJob::MakePlan all_reduce_of(int64_t length) {
  return [=](const Participants& participants) {
    const Box all = internal::whole({length});
    return internal::plan_all_reduce(participants, ReduceOp::kSum, {0, all}, {1, all});
  };
}

SimulatedJob::MakePlan broadcast_of(int64_t length, int root) {
  return [=](const Participants& participants) {
    CommPlan plan = {.receives = {{root, {1, internal::whole({length})}}},
                     .pattern = internal::Pattern::kBroadcast,
                     .participants = participants,
                     .root = root};
    if (participants.index == root) plan.sends.push_back({root, {0, internal::whole({length})}});
    return plan;
  };
}

// Runs each collective on about `length` elements, checks its values, and passes on the job with
// the number of times that the data have to reach each host.
void run_every_collective(const std::vector<int>& hosts, int64_t length,
                          const std::function<void(const SimulatedJob&, int64_t bytes)>& check) {
  const int ranks = static_cast<int>(hosts.size());
  CAPTURE(hosts, length);
  // The blocks are uneven, and some are empty.
  std::vector<int64_t> lengths(ranks);
  for (int rank = 0; rank < ranks; ++rank) lengths[rank] = length / ranks * ((rank + 1) % 3);
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  const std::vector<double> sums = sums_of(ranks, total);
  const auto gather = [&](const Participants& all) { return plan_flat_all_gather(all, lengths); };

  SimulatedJob gathering(hosts, gather);
  SimulatedJob scattering(hosts, [&](const Participants& all) { return gather(all).reversed(); });
  SimulatedJob reducing(hosts, all_reduce_of(total));
  SimulatedJob broadcasting(hosts, broadcast_of(total, ranks / 2));
  std::vector<double> gathered;
  for (int rank = 0; rank < ranks; ++rank) {
    gathering.arrays[rank][0] = terms_of(rank, lengths[rank]);
    std::ranges::copy(gathering.arrays[rank][0], std::back_inserter(gathered));
    scattering.arrays[rank][1] = reducing.arrays[rank][0] = broadcasting.arrays[rank][0] =
        terms_of(rank, total);
  }
  for (SimulatedJob* job : {&gathering, &scattering, &reducing, &broadcasting}) {
    job->run();
    check(*job, 8 * total * (job == &reducing ? 2 : 1));
  }
  auto next = sums.begin();
  bool are_right = true;
  for (int rank = 0; rank < ranks; next += lengths[rank++]) {
    are_right = are_right && gathering.arrays[rank][1] == gathered &&
                scattering.arrays[rank][0] == std::vector(next, next + lengths[rank]) &&
                reducing.arrays[rank][1] == sums &&
                broadcasting.arrays[rank][1] == terms_of(ranks / 2, total);
  }
  CHECK(are_right);
}

TEST_CASE("small collectives take at most 2 log2(n) + 2 messages from any rank") {
  for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 17, 31, 32, 48, 100}) {
    for (const int64_t length : {ranks, 900, 12000}) {
      run_every_collective(hosts_of_size(ranks, 6), length, [&](const SimulatedJob& job, int64_t) {
        CHECK(static_cast<double>(std::ranges::max(job.messages_sent)) <= 2 * std::log2(ranks) + 2);
      });
    }
  }
}

TEST_CASE("large collectives bring their data to each other host only once") {
  std::mt19937 random(3);
  std::vector<std::vector<int>> layouts = {hosts_of_size(6, 3),  hosts_of_size(7, 3),
                                           hosts_of_size(5, 1),  hosts_of_size(12, 12),
                                           hosts_of_size(22, 2), hosts_of_size(23, 5)};
  for (const int ranks : {9, 14}) {
    std::vector<int>& hosts = layouts.emplace_back(hosts_of_size(ranks, 4));
    std::ranges::shuffle(hosts, random);
  }
  for (const std::vector<int>& hosts : layouts) {
    for (const int64_t length : {20000, 90000}) {
      run_every_collective(hosts, length, [&](const SimulatedJob& job, int64_t bytes) {
        CHECK(job.bytes_between_hosts == bytes * std::ranges::max(hosts));
      });
    }
  }
}

TEST_CASE("every algorithm of all-reduce gives all ranks the same bits") {
  for (const int ranks : {3, 6, 11, 16}) {
    for (const int64_t length : {5, 900, 9000, 40000}) {
      SimulatedJob job(hosts_of_size(ranks, 4), all_reduce_of(length));
      for (int rank = 0; rank < ranks; ++rank) {
        for (const double term : terms_of(rank, length))
          job.arrays[rank][0].push_back(std::pow(10, rank % 5) / (term + 3));
      }
      job.run();
      CHECK(std::ranges::all_of(job.arrays, [&](const FlatArrays& of_rank) {
        return of_rank.at(1) == job.arrays[0].at(1);
      }));
    }
  }
}

TEST_CASE("MPI's own all-reduce serves only large sums between hosts") {
  const auto is_native = [](int per_host, int64_t length, ReduceOp op, Backend backend) {
    const auto make = [&](const Participants& all) {
      CommPlan plan = all_reduce_of(length)(all);
      plan.op = op;
      return plan;
    };
    const SimulatedJob job(hosts_of_size(8, per_host), make, backend);
    return std::ranges::any_of(job.schedules[0].rounds, [](const internal::Round& round) {
      return round.native.has_value();
    });
  };
  CHECK(is_native(1, 1 << 22, ReduceOp::kSum, Backend::kMpi));
  CHECK(is_native(4, 1 << 22, ReduceOp::kSum, Backend::kMpi));
  CHECK(!is_native(8, 1 << 22, ReduceOp::kSum, Backend::kMpi));
  CHECK(!is_native(4, 100, ReduceOp::kSum, Backend::kMpi));
  CHECK(!is_native(4, 1 << 22, ReduceOp::kMax, Backend::kMpi));
  CHECK(!is_native(4, 1 << 22, ReduceOp::kSum, Backend::kGloo));
}

TEST_CASE("chunks follow an exchange's peers, and not the size of the job") {
  const internal::MessageSizes sizes(internal::kGlooTraits, 65536);
  CHECK(sizes.cut(64 << 20, /*most_peers=*/6).chunk_bytes == internal::kGlooTraits.chunk_bytes);
  CHECK(sizes.cut(64 << 20, /*most_peers=*/4096).chunk_bytes * 4096 <= internal::kStagingBudget);
}

}  // namespace
}  // namespace shardtensor::test
