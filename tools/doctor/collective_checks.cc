#include "tools/doctor/collective_checks.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::tools {
namespace {

using internal::ProcessGroup;
using internal::Region;

constexpr internal::Signature kCall = {.operation = "doctor"};
constexpr int kAll = -1;

// Makes the data that one rank sends to another. Its length is uneven, and its values tell where it
// belongs.
class Payloads {
 public:
  Payloads(const ProcessGroup& group, int64_t length)
      : device_(group.device()),
        size_(group.size()),
        length_(std::max<int64_t>(length / size_, 1)) {}

  // Returns the data from one rank to another, or if `from` is kAll the sum of the data from all
  // ranks.
  Tensor between(int from, int to) const {
    const Tensor payload = Tensor::empty(shape_for(to), DType::kInt64);
    const int64_t count = from == kAll ? size_ : 1;
    const int64_t senders = from == kAll ? size_ * (size_ - 1) / 2 : from;
    int64_t* values = payload.data<int64_t>();
    for (int64_t i = 0; i < payload.numel(); ++i) {
      values[i] = count * (i * size_ + to + 1) * size_ + senders;
    }
    return payload.to(device_);
  }

  Tensor blank(int to) const { return Tensor::zeros(shape_for(to), DType::kInt64, device_); }

  bool matches(const Tensor& payload, int from, int to) const {
    return payload.to_vector<int64_t>() == between(from, to).to_vector<int64_t>();
  }

  // This holds one tensor for each rank, and the tensors' regions.
  struct PerRank {
    std::vector<Tensor> tensors;
    std::vector<Region> regions;
  };

  PerRank per_rank(const std::function<Tensor(int rank)>& make) const {
    PerRank list;
    for (int rank = 0; rank < size_; ++rank) {
      list.regions.push_back(list.tensors.emplace_back(make(rank)).region());
    }
    return list;
  }

  PerRank blanks(int to) const {
    return per_rank([&](int /*from*/) { return blank(to); });
  }
  PerRank all_from(int from) const {
    return per_rank([&](int to) { return between(from, to); });
  }
  bool are_from_each(const PerRank& list, int to) const {
    int from = 0;
    return std::ranges::all_of(list.tensors,
                               [&](const Tensor& got) { return matches(got, from++, to); });
  }

 private:
  Shape shape_for(int to) const { return {length_ + to % 3}; }

  Device device_;
  int64_t size_;
  int64_t length_;
};

int last(const ProcessGroup& group) { return group.size() - 1; }

// No rank may get through the second barrier before the last rank has had its pause.
bool barrier(ProcessGroup& group, int64_t /*length*/) {
  constexpr std::chrono::milliseconds kPause{20};
  const auto began = std::chrono::steady_clock::now();
  group.barrier(kCall);
  if (group.rank() == last(group)) std::this_thread::sleep_for(kPause);
  group.barrier(kCall);
  return std::chrono::steady_clock::now() - began >= kPause * 0.9;
}

bool broadcast(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const int root = last(group);
  const Tensor data = group.rank() == root ? payloads.between(root, 0) : payloads.blank(0);
  group.broadcast(kCall, root, data.region());
  return payloads.matches(data, root, 0);
}

bool all_reduce(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const Tensor total = payloads.blank(0);
  group.all_reduce(kCall, ReduceOp::kSum, payloads.between(group.rank(), 0).region(),
                   total.region());
  return payloads.matches(total, kAll, 0);
}

bool reduce_scatter(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const Tensor total = payloads.blank(group.rank());
  group.reduce_scatter(kCall, ReduceOp::kSum, payloads.all_from(group.rank()).regions,
                       total.region());
  return payloads.matches(total, kAll, group.rank());
}

bool all_gather(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const Payloads::PerRank got = payloads.blanks(0);
  group.all_gather(kCall, payloads.between(group.rank(), 0).region(), got.regions);
  return payloads.are_from_each(got, 0);
}

bool gather(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const int root = last(group);
  const Payloads::PerRank got = payloads.blanks(root);
  group.gather(kCall, root, payloads.between(group.rank(), root).region(), got.regions);
  return group.rank() != root || payloads.are_from_each(got, root);
}

bool scatter(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const Tensor got = payloads.blank(group.rank());
  group.scatter(kCall, 0, payloads.all_from(0).regions, got.region());
  return payloads.matches(got, 0, group.rank());
}

bool all_to_all(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const Payloads::PerRank got = payloads.blanks(group.rank());
  group.all_to_all(kCall, payloads.all_from(group.rank()).regions, got.regions);
  return payloads.are_from_each(got, group.rank());
}

bool send_and_receive(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + last(group)) % group.size();
  const Tensor sent = payloads.between(group.rank(), next);
  const Tensor got = payloads.blank(group.rank());
  group.exchange(kCall, {{{next, sent.region()}}, {{previous, got.region()}}});
  return payloads.matches(got, previous, group.rank());
}

}  // namespace

std::vector<CollectiveCheck> collective_checks() {
  return {{"barrier", barrier},
          {"broadcast", broadcast},
          {"all_reduce", all_reduce},
          {"reduce_scatter", reduce_scatter},
          {"all_gather", all_gather},
          {"gather", gather},
          {"scatter", scatter},
          {"all_to_all", all_to_all},
          {"send, receive", send_and_receive}};
}

}  // namespace shardtensor::tools
