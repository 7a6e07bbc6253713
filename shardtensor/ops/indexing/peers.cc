#include "shardtensor/ops/indexing/peers.h"

#include <algorithm>
#include <array>

#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {

Peers::Peers(DeviceMesh mesh, const std::vector<int>& axes, const Fingerprint& specs)
    : mesh_(std::move(mesh)),
      specs_(specs),
      ranks_(mesh_.state().topology.section(axes, *mesh_.state().coordinate).ranks()),
      own_(std::ranges::find(ranks_, mesh_.world().rank()) - ranks_.begin()) {}

// The counts travel as in Bruck's algorithm: in the round of each power of two, a rank passes on
// those whose remaining distance has that bit.
Starts Peers::incoming_for(const Starts& sent) const {
  struct Notice {
    int64_t sender;
    int64_t distance;
    int64_t count;
  };
  const auto words_in = [](std::span<Notice> some) {
    return Tensor::borrow(some.data(), DType::kInt64, {some.size(), 3});
  };
  std::vector<Notice> notices;
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (const int64_t count = sent[peer + 1] - sent[peer]; count != 0)
      notices.push_back({own_, (peer - own_ + size()) % size(), count});
  }
  for (int64_t step = 1; step < size(); step *= 2) {
    const auto leaving = std::ranges::partition(
        notices, [step](const Notice& notice) { return (notice.distance & step) == 0; });
    const size_t staying = notices.size() - leaving.size();
    const Tensor count = Tensor::empty({1}, DType::kInt64);
    shift(step, from_vector({std::ssize(leaving)}, {1}), count);
    const Tensor arrived = Tensor::empty({count.item<int64_t>(), 3}, DType::kInt64);
    shift(step, words_in(leaving).clone(), arrived);
    notices.resize(staying + arrived.shape()[0]);
    words_in(std::span(notices).subspan(staying)).copy_from(arrived);
  }
  std::vector<int64_t> counts(size());
  for (const Notice& notice : notices) counts[notice.sender] = notice.count;
  return starts_of(counts);
}

void Peers::shift(int64_t distance, const Tensor& outgoing, const Tensor& incoming) const {
  const PeerRows sent = {ranks_[(own_ + distance) % size()], 0, outgoing.shape()[0]};
  const PeerRows received = {ranks_[(own_ - distance + size()) % size()], 0, incoming.shape()[0]};
  run(plan_rows({&sent, 1}, {&received, 1}, {&outgoing.shape(), 1}, 0, /*most_peers=*/2),
      std::array{outgoing.region(), incoming.region()}, /*is_metadata=*/true);
}

void Peers::exchange(std::span<const RowBuffers> row_buffers, const Starts& sent,
                     const Starts& received, int dim, bool is_metadata) const {
  std::vector<Region> arrays;
  std::vector<Shape> shapes;
  for (const RowBuffers& buffers : row_buffers) {
    arrays.push_back(buffers.outgoing.region());
    arrays.push_back(buffers.incoming.region());
    shapes.push_back(buffers.outgoing.shape());
  }
  run(plan_rows(ranges_of_peers(ranks_, sent), ranges_of_peers(ranks_, received), shapes, dim,
                static_cast<int>(size())),
      arrays, is_metadata);
}

int Peers::most_peers(int64_t streams) const {
  if (size() <= kFewRanks) return static_cast<int>(size());
  return static_cast<int>(
      std::clamp<int64_t>(largest_among(*mesh_.state().cpu_members(), streams), 1, size()));
}

ProcessGroup& Peers::group_for(Arrays arrays) const {
  ProcessGroup& members = *mesh_.state().members;
  return arrays[0].device.is_cpu() ? members.on_cpu() : members;
}

void Peers::run(const CommPlan& plan, Arrays arrays, bool is_metadata) const {
  execute(group_for(arrays),
          {.operation = operation(),
           .dtype = arrays[0].dtype,
           .specs = specs_,
           .is_metadata = is_metadata},
          plan, arrays);
}

void Peers::start(std::optional<PendingPlan>& pending, const CommPlan& plan, Arrays arrays) const {
  const PendingPlan::Part part = {&plan, arrays};
  pending.emplace(group_for(arrays),
                  Signature{.operation = operation(), .dtype = arrays[0].dtype, .specs = specs_},
                  std::span(&part, 1));
}

int64_t largest_among(ProcessGroup& group, int64_t value) {
  const Tensor own = from_vector({value}, {1});
  const Tensor largest = Tensor::empty({1}, DType::kInt64);
  all_reduce(group, {.operation = operation(), .is_metadata = true}, ReduceOp::kMax, own.region(),
             largest.region());
  return largest.item<int64_t>();
}

}  // namespace shardtensor::internal
