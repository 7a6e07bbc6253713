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
class Letters {
 public:
  Letters(const ProcessGroup& group, int64_t length)
      : device_(group.device()),
        size_(group.size()),
        length_(std::max<int64_t>(length / size_, 1)) {}

  // Returns the data from one rank to another, or if `from` is kAll the sum of the data from all
  // ranks.
  Tensor written(int from, int to) const {
    const Tensor letter = Tensor::empty(shape_for(to), DType::kInt64);
    const int64_t count = from == kAll ? size_ : 1;
    const int64_t senders = from == kAll ? size_ * (size_ - 1) / 2 : from;
    int64_t* values = letter.data<int64_t>();
    for (int64_t i = 0; i < letter.numel(); ++i) {
      values[i] = count * (i * size_ + to + 1) * size_ + senders;
    }
    return letter.to(device_);
  }

  Tensor blank(int to) const { return Tensor::zeros(shape_for(to), DType::kInt64, device_); }

  bool is(const Tensor& letter, int from, int to) const {
    return letter.to_vector<int64_t>() == written(from, to).to_vector<int64_t>();
  }

  // This holds one tensor for each rank, and the tensors' regions.
  struct Pile {
    std::vector<Tensor> tensors;
    std::vector<Region> regions;
  };

  Pile pile(const std::function<Tensor(int rank)>& make) const {
    Pile pile;
    for (int rank = 0; rank < size_; ++rank) {
      pile.regions.push_back(pile.tensors.emplace_back(make(rank)).region());
    }
    return pile;
  }

  Pile blanks(int to) const {
    return pile([&](int /*from*/) { return blank(to); });
  }
  Pile all_written(int from) const {
    return pile([&](int to) { return written(from, to); });
  }
  bool are_from_each(const Pile& pile, int to) const {
    int from = 0;
    return std::ranges::all_of(pile.tensors,
                               [&](const Tensor& got) { return is(got, from++, to); });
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
  const Letters letters(group, length);
  const int root = last(group);
  const Tensor data = group.rank() == root ? letters.written(root, 0) : letters.blank(0);
  group.broadcast(kCall, root, data.region());
  return letters.is(data, root, 0);
}

bool all_reduce(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const Tensor total = letters.blank(0);
  group.all_reduce(kCall, ReduceOp::kSum, letters.written(group.rank(), 0).region(),
                   total.region());
  return letters.is(total, kAll, 0);
}

bool reduce_scatter(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const Tensor total = letters.blank(group.rank());
  group.reduce_scatter(kCall, ReduceOp::kSum, letters.all_written(group.rank()).regions,
                       total.region());
  return letters.is(total, kAll, group.rank());
}

bool all_gather(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const Letters::Pile got = letters.blanks(0);
  group.all_gather(kCall, letters.written(group.rank(), 0).region(), got.regions);
  return letters.are_from_each(got, 0);
}

bool gather(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const int root = last(group);
  const Letters::Pile got = letters.blanks(root);
  group.gather(kCall, root, letters.written(group.rank(), root).region(), got.regions);
  return group.rank() != root || letters.are_from_each(got, root);
}

bool scatter(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const Tensor got = letters.blank(group.rank());
  group.scatter(kCall, 0, letters.all_written(0).regions, got.region());
  return letters.is(got, 0, group.rank());
}

bool all_to_all(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const Letters::Pile got = letters.blanks(group.rank());
  group.all_to_all(kCall, letters.all_written(group.rank()).regions, got.regions);
  return letters.are_from_each(got, group.rank());
}

bool send_and_receive(ProcessGroup& group, int64_t length) {
  const Letters letters(group, length);
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + last(group)) % group.size();
  const Tensor sent = letters.written(group.rank(), next);
  const Tensor got = letters.blank(group.rank());
  group.exchange(kCall, {{{next, sent.region()}}, {{previous, got.region()}}});
  return letters.is(got, previous, group.rank());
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
