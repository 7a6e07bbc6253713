#include "tools/doctor/collective_checks.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::tools {
namespace {

using internal::Pattern;
using internal::ProcessGroup;
using internal::Region;

constexpr internal::Signature kCheckCall = {.operation = "doctor"};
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
  internal::barrier(group, kCheckCall);
  if (group.rank() == last(group)) std::this_thread::sleep_for(kPause);
  internal::barrier(group, kCheckCall);
  return std::chrono::steady_clock::now() - began >= kPause * 0.9;
}

bool broadcast(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const int root = last(group);
  const Tensor data = group.rank() == root ? payloads.between(root, 0) : payloads.blank(0);
  internal::broadcast(group, kCheckCall, root, data.region());
  return payloads.matches(data, root, 0);
}

bool all_reduce(ProcessGroup& group, int64_t length) {
  const Payloads payloads(group, length);
  const Tensor total = payloads.blank(0);
  internal::all_reduce(group, kCheckCall, ReduceOp::kSum,
                       payloads.between(group.rank(), 0).region(), total.region());
  return payloads.matches(total, kAll, 0);
}

// This class makes a plan whose messages are whole tensors, and checks what arrives in them.
class CheckedPlan {
 public:
  CheckedPlan(ProcessGroup& group, int64_t length, Pattern pattern = Pattern::kSparse)
      : group_(group),
        payloads_(group, length),
        plan_({.pattern = pattern, .participants = group.participants()}) {}

  // Sends `peer` the data from this rank to the rank `to`.
  void send(int peer, int to) { add(plan_.sends, peer, payloads_.between(group_.rank(), to)); }

  // Receives from `peer` what has to be the data from the rank `from` to the rank `to`.
  void receive(int peer, int from, int to) {
    add(plan_.receives, peer, payloads_.blank(to));
    expected_.push_back({tensors_.back(), from, to});
  }

  bool passes() {
    execute(group_, kCheckCall, plan_, arrays_);
    return std::ranges::all_of(expected_, [&](const Expected& payload) {
      return payloads_.matches(payload.tensor, payload.from, payload.to);
    });
  }

 private:
  struct Expected {
    Tensor tensor;
    int from;
    int to;
  };

  void add(std::vector<internal::Message>& messages, int peer, const Tensor& tensor) {
    messages.push_back({peer, {static_cast<int>(arrays_.size()), internal::whole(tensor.shape())}});
    arrays_.push_back(tensors_.emplace_back(tensor).region());
  }

  ProcessGroup& group_;
  Payloads payloads_;
  internal::CommPlan plan_;
  std::vector<Tensor> tensors_;
  std::vector<Region> arrays_;
  std::vector<Expected> expected_;
};

bool reduce_scatter(ProcessGroup& group, int64_t length) {
  CheckedPlan plan(group, length, Pattern::kReduceScatter);
  for (const int peer : group.ranks()) plan.send(peer, peer);
  plan.receive(group.rank(), kAll, group.rank());
  return plan.passes();
}

bool all_gather(ProcessGroup& group, int64_t length) {
  CheckedPlan plan(group, length, Pattern::kAllGather);
  plan.send(group.rank(), group.rank());
  for (const int peer : group.ranks()) plan.receive(peer, peer, peer);
  return plan.passes();
}

bool gather(ProcessGroup& group, int64_t length) {
  CheckedPlan plan(group, length);
  const int root = last(group);
  plan.send(root, root);
  for (int peer = 0; group.rank() == root && peer < group.size(); ++peer)
    plan.receive(peer, peer, root);
  return plan.passes();
}

bool scatter(ProcessGroup& group, int64_t length) {
  CheckedPlan plan(group, length);
  for (int peer = 0; group.rank() == 0 && peer < group.size(); ++peer) plan.send(peer, peer);
  plan.receive(0, 0, group.rank());
  return plan.passes();
}

bool all_to_all(ProcessGroup& group, int64_t length) {
  CheckedPlan plan(group, length);
  for (const int peer : group.ranks()) {
    plan.send(peer, peer);
    plan.receive(peer, peer, group.rank());
  }
  return plan.passes();
}

bool send_and_receive(ProcessGroup& group, int64_t length) {
  CheckedPlan plan(group, length);
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + last(group)) % group.size();
  plan.send(next, next);
  plan.receive(previous, previous, group.rank());
  return plan.passes();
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
