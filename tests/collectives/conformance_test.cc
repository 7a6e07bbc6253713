// These cases check what the executor has to do on every backend.

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/mesh/mesh_state.h"
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

using internal::Pattern;
using internal::ProcessGroup;
using internal::Region;

const internal::Signature kCall = {.operation = "test"};

// These counts of int32 lie on either side of each size at which messages are cut differently. The
// last takes several chunks.
const std::vector<int64_t> kCounts = {0, 1, 992, 993, 3008, 3009, 16384, 16385, 300001};

// This is the device of the last group that this rank made.
thread_local Device device;

std::shared_ptr<ProcessGroup> group_of(const World& world) {
  const DeviceMesh mesh(world, {-1}, on_backend());
  device = mesh.device();
  return mesh.state().members;
}

// Runs `fn` on the whole world, also with more ranks than one round reaches, and on a reversed
// subgroup.
void on_groups(const std::function<void(ProcessGroup&)>& fn) {
  on_ranks({1, 2, 3, 4, 6, 11}, [&](World& world) {
    const auto world_group = group_of(world);
    fn(*world_group);
    if (world.size() != 4 || world.rank() == 1) return;
    fn(*world_group->subgroup({3, 2, 0}, 1));
  });
}

// Returns the values that member `from` has for member `to`.
std::vector<int32_t> message(int from, int to, int64_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), from * 10000000 + to * 400000);
  return values;
}

// Returns a count that is uneven among the members, and 0 for some.
int64_t share(int64_t count, int from, int to) { return count * ((from + 2 * to + 1) % 3) / 2; }

Tensor holding(const std::vector<int32_t>& values, bool is_strided) {
  const int64_t step = is_strided ? 2 : 1;
  Tensor tensor = Tensor::zeros({std::ssize(values) * step}, DType::kInt32, device)
                      .slice(0, 0, INT64_MAX, step);
  tensor.copy_from(from_vector(values, tensor.shape()));
  return tensor;
}

// Holds one tensor per member.
struct Blocks {
  Blocks(const ProcessGroup& group, const std::function<std::vector<int32_t>(int)>& make) {
    for (int member = 0; member < group.size(); ++member) {
      expected.push_back(make(member));
      tensors.push_back(holding(expected.back(), (member + group.index()) % 2 == 1));
      regions.push_back(tensors.back().region());
    }
  }

  Blocks& cleared() {
    for (const Tensor& tensor : tensors) tensor.fill(-1);
    return *this;
  }

  void check() const {
    for (size_t i = 0; i < tensors.size(); ++i)
      EXPECT_EQ(tensors[i].to_vector<int32_t>(), expected[i]);
  }

  std::vector<std::vector<int32_t>> expected;
  std::vector<Tensor> tensors;
  std::vector<Region> regions;
};

// Runs a plan whose messages are whole regions. A list has one region for `peer`, or if that is
// kEach one for each member.
constexpr int kEach = -1;
struct Regions {
  int peer;
  std::vector<Region> regions;
};

void run_plan(ProcessGroup& group, Pattern pattern, const Regions& sends, const Regions& receives,
              ReduceOp op = ReduceOp::kSum) {
  internal::CommPlan plan = {.pattern = pattern, .op = op, .participants = group.participants()};
  std::vector<Region> arrays;
  const auto add = [&](std::vector<internal::Message>& messages, const Regions& list) {
    for (const Region& region : list.regions) {
      messages.push_back({list.peer == kEach ? group.ranks()[messages.size()] : list.peer,
                          {static_cast<int>(arrays.size()), internal::whole(region.shape)}});
      arrays.push_back(region);
    }
  };
  add(plan.sends, sends);
  add(plan.receives, receives);
  execute(group, kCall, plan, arrays);
}

std::vector<int64_t> counts_for(const ProcessGroup& group) {
  return group.size() > 4 ? std::vector<int64_t>{0, 993, 16385} : kCounts;
}

TEST_CASE("no rank leaves a barrier before the last has come", "[ranks][devices]") {
  on_groups([](ProcessGroup& group) {
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    if (group.index() == group.size() / 2) usleep(20000);
    const auto came = now();
    internal::barrier(group, kCall);
    const auto left = now();
    EXPECT(left >= std::ranges::max(internal::gather_values(group.on_cpu(), "test", came)));
  });
}

TEST_CASE("broadcast, scatter and gather work from any root", "[ranks][devices]") {
  on_groups([](ProcessGroup& group) {
    int from = 0;
    for (const int64_t count : counts_for(group)) {
      from = (from + 1) % group.size();
      const int root = group.ranks()[from];
      const int self = group.index();
      const Tensor data = holding(message(self, 0, count), self % 2 == 1);
      internal::broadcast(group, kCall, root, data.region());
      EXPECT_EQ(data.to_vector<int32_t>(), message(from, 0, count));

      Blocks parts(group, [&](int to) { return message(from, to, share(count, from, to)); });
      const Regions at_root = {kEach, self == from ? parts.regions : std::vector<Region>()};
      const Tensor part = Tensor::zeros(parts.tensors[self].shape(), DType::kInt32, device);
      run_plan(group, Pattern::kSparse, at_root, {root, {part.region()}});
      EXPECT_EQ(part.to_vector<int32_t>(), parts.expected[self]);

      parts.cleared();
      run_plan(group, Pattern::kSparse, {root, {part.region()}}, at_root);
      if (self == from) parts.check();
    }
    EXPECT_ERROR(internal::broadcast(group, kCall, 99, {}), "root", "99");
  });
}

TEST_CASE("all-gather, all-to-all and reduce-scatter take uneven and empty counts",
          "[ranks][devices]") {
  on_groups([](ProcessGroup& group) {
    const int self = group.index();
    Blocks even(group, [&](int from) { return message(from, 0, 50); });
    run_plan(group, Pattern::kAllGather,
             {group.rank(), {holding(even.expected[self], false).region()}},
             {kEach, even.cleared().regions});
    even.check();
    const Tensor least = holding(message(0, 0, 50), true);
    run_plan(group, Pattern::kReduceScatter,
             {kEach, Blocks(group, [&](int to) { return message(self, to, 50); }).regions},
             {group.rank(), {least.region()}}, ReduceOp::kMin);
    EXPECT_EQ(least.to_vector<int32_t>(), message(0, self, 50));

    for (const int64_t count : counts_for(group)) {
      Blocks all(group, [&](int from) { return message(from, 0, share(count, from, 0)); });
      run_plan(group, Pattern::kAllGather,
               {group.rank(), {holding(all.expected[self], true).region()}},
               {kEach, all.cleared().regions});
      all.check();

      const Blocks out(group, [&](int to) { return message(self, to, share(count, self, to)); });
      Blocks in(group, [&](int from) { return message(from, self, share(count, from, self)); });
      run_plan(group, Pattern::kSparse, {kEach, out.regions}, {kEach, in.cleared().regions});
      in.check();

      const Blocks terms(group, [&](int to) { return message(self, to, share(count, 0, to)); });
      std::vector<int32_t> expected(share(count, 0, self));
      for (int from = 0; from < group.size(); ++from) {
        std::ranges::transform(expected, message(from, self, std::ssize(expected)),
                               expected.begin(), std::plus());
      }
      const Tensor total = Tensor::empty({std::ssize(expected)}, DType::kInt32, device);
      run_plan(group, Pattern::kReduceScatter, {kEach, terms.regions},
               {group.rank(), {total.region()}}, ReduceOp::kSum);
      EXPECT_EQ(total.to_vector<int32_t>(), expected);
    }
  });
}

TEST_CASE("all-reduce does every reduction on every dtype", "[ranks][devices]") {
  on_groups([](ProcessGroup& group) {
    int turn = 0;
    for (const DType dtype : all_dtypes()) {
      for (const ReduceOp op :
           {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
        const Shape shape = ++turn % 7 == 0 ? Shape{3, 12001} : Shape{turn % 3, 5};
        const auto term = [&](int member, int64_t i) -> int64_t {
          const int64_t value = (i + member) % 5 == 0 ? 2 + i % 2 : i % 7 != 0 ? 1 : 0;
          return dtype == DType::kBool ? value % 2 : value;
        };
        std::vector<int64_t> own(shape.numel());
        std::vector<int64_t> expected(shape.numel());
        for (int64_t i = 0; i < shape.numel(); ++i) {
          own[i] = term(group.index(), i);
          expected[i] = term(0, i);
          for (int m = 1; m < group.size(); ++m)
            expected[i] = apply_op(op, expected[i], term(m, i));
          if (dtype == DType::kBool) expected[i] = std::min<int64_t>(expected[i], 1);
        }
        const Tensor output = Tensor::empty(shape, dtype, device);
        internal::all_reduce(
            group, kCall, op,
            moved_to(device, tensor_of(own, shape, dtype, group.index() == 1)).region(),
            output.region());
        EXPECT_EQ(values_of(output), expected);
      }
    }
  });
}

TEST_CASE("reductions give all members the same bits, and propagate NaN", "[ranks][devices]") {
  on_groups([](ProcessGroup& group) {
    for (const int64_t count : {20, 100000}) {
      // The sums of these terms depend on their order.
      const auto term = [&](int member, int64_t i) {
        if (i == member) return NAN;
        return static_cast<float>(std::sin(member * 7 + static_cast<int>(i)) *
                                  std::pow(10, member % 5));
      };
      std::vector<float> own(count);
      for (int64_t i = 0; i < count; ++i) own[i] = term(group.index(), i);
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax}) {
        const Tensor output = Tensor::empty({count}, DType::kFloat32, device);
        internal::all_reduce(group, kCall, op, from_vector(own, {count}).to(device).region(),
                             output.region());
        const std::vector<float> got = output.to_vector<float>();
        EXPECT(std::all_of(got.begin(), got.begin() + group.size(),
                           [](float x) { return std::isnan(x); }));
        const uint64_t bits =
            internal::Hash().add_all(std::as_bytes(std::span(got).subspan(group.size()))).value();
        EXPECT_EQ(std::ranges::count(internal::gather_values(group.on_cpu(), "test", bits), bits),
                  group.size());
        bool is_exact = true;
        for (int64_t i = group.size(); op == ReduceOp::kSum && i < count; i += 7) {
          float expected = term(0, i);
          for (int member = 1; member < group.size(); ++member) expected += term(member, i);
          // A few ranks on one host add in their order. NCCL, trees and hierarchies do not.
          const bool is_in_order = device.is_cpu() && group.size() <= internal::kFewRanks &&
                                   group.network().hosts().empty();
          const float tolerance = is_in_order ? 0 : 0.01F;
          is_exact = is_exact && std::abs(got[i] - expected) <= tolerance;
        }
        EXPECT(is_exact);
      }
    }
  });
}

TEST_CASE("exchanges overlap, mix dtypes and can be awaited in any order", "[ranks][devices]") {
  on_groups([](ProcessGroup& group) {
    const int self = group.index();
    const int before = (self + group.size() - 1) % group.size();
    const int next = group.ranks()[(self + 1) % group.size()];
    const Tensor tag = from_vector<uint8_t>({static_cast<uint8_t>(self)}, {1}).to(device);
    std::vector<Tensor> sent;
    std::vector<Tensor> tags;
    std::vector<Tensor> received;
    std::vector<ProcessGroup::Request> requests;
    const std::vector<int64_t> counts = {1500000, 7, 1500000, 2000};
    for (int turn = 0; turn < std::ssize(counts); ++turn) {
      sent.push_back(holding(message(self, turn, counts[turn]), false));
      tags.push_back(Tensor::zeros({1}, DType::kUInt8, device));
      received.push_back(Tensor::zeros({counts[turn]}, DType::kInt32, device));
      const int peer = group.ranks()[before];
      requests.push_back(group.start(
          group.sign(kCall), {{{next, tag.region()}, {next, sent.back().region()}},
                              {{peer, tags.back().region()}, {peer, received.back().region()}}}));
    }
    if (self % 2 == 0) std::ranges::reverse(requests);
    for (const ProcessGroup::Request request : requests) group.wait(request);
    for (int turn = 0; turn < std::ssize(counts); ++turn) {
      EXPECT_EQ(tags[turn].item<int>(), before);
      EXPECT_EQ(received[turn].to_vector<int32_t>(), message(before, turn, counts[turn]));
    }
  });
}

TEST_CASE("a broadcast view writes only its own elements", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const auto group = group_of(world);
    const Tensor buffer = arange({3, 2}).to(device);
    if (world.rank() == 1) buffer.fill(-1);
    internal::broadcast(*group, kCall, 0, buffer.select(1, 1).region());
    EXPECT_EQ(buffer.to_vector<float>(), world.rank() == 0
                                             ? std::vector<float>{0, 1, 2, 3, 4, 5}
                                             : std::vector<float>{-1, 1, -1, 3, -1, 5});
  });
}

TEST_CASE("a message over 2 GiB arrives whole", "[ranks]") {
  if (!are_ranks_processes()) return;
  on_ranks({2}, [](World& world) {
    const auto group = group_of(world);
    // The sender repeats one row of odd length, so only the receiver needs the memory.
    std::vector<uint8_t> row(1000003);
    for (size_t i = 0; i < row.size(); ++i) row[i] = static_cast<uint8_t>(i % 251);
    const Shape shape = {2200, std::ssize(row)};
    const Tensor data =
        world.rank() == 0 ? borrow(row.data(), shape, {0, 1}) : Tensor::empty(shape, DType::kUInt8);
    const Traffic before = world.traffic();
    internal::broadcast(*group, kCall, 0, data.region());
    for (int64_t y = 0; y < shape[0]; ++y) {
      EXPECT(std::memcmp(data.select(0, y).raw_data(), row.data(), row.size()) == 0);
    }
    if (world.rank() == 0) EXPECT_EQ(world.traffic().bytes_sent - before.bytes_sent, 2200006600);
  });
}

}  // namespace
}  // namespace shardtensor::test
