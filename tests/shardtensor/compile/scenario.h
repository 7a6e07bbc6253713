#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tests/shardtensor/compile/comparison.h"
#include "tests/support/functions.h"

namespace shardtensor::test {

/// A scenario runs twice, and compiles its functions the second time. What it notes has to agree.
class Scenario {
 public:
  using Inputs = const std::vector<ShardTensor>&;
  static constexpr double kRounding = 1e-12;

  /// The fields have uneven shards, of which one is empty on 3 ranks. 4 ranks make a 2x2 mesh.
  static void check(const std::function<void(Scenario&)>& fn,
                    std::initializer_list<int> rank_counts = {1, 2, 3, 4}) {
    on_ranks(rank_counts, [&](World& ranks) {
      const ShardSpec layout = uneven_spec(ranks);
      Scenario plain(layout, /*compiles=*/false);
      Scenario compiled(layout, /*compiles=*/true);
      for (Scenario* scenario : {&plain, &compiled}) {
        set_context(scenario->compiles_ ? "with compile" : "without compile");
        manual_seed(ranks, 5);
        fn(*scenario);
      }
      EXPECT_EQ(compiled.notes_.size(), plain.notes_.size());
      for (size_t i = 0; i < std::min(plain.notes_.size(), compiled.notes_.size()); ++i) {
        const Note& note = plain.notes_[i];
        const std::string difference =
            first_difference(compiled.notes_[i].tensor, note.tensor, note.tolerance);
        record(difference.empty(), __FILE__, note.line, "the compiled result " + difference);
      }
    });
  }

  /// Returns a field of 7 by 10 values between -1 and 1.
  ShardTensor field(int seed) const {
    return uniform(spec, {.low = -1, .generator = Generator(seed)});
  }
  ShardTensor leaf(int seed) const { return field(seed).set_requires_grad(); }

  /// These return `fn` or call it, compiled or not.
  TensorFunction function(const TensorFunction& fn) const { return compiles_ ? compile(fn) : fn; }
  void run(const std::function<void()>& fn) const { compiles_ ? compile(fn)() : fn(); }

  /// Notes a tensor, which is collective. Its bits have to agree unless there is a `tolerance`.
  void note(const ShardTensor& x, double tolerance = 0, int line = __builtin_LINE()) {
    notes_.push_back({TensorRecord(x), tolerance, line});
  }
  /// Notes values that only this rank has.
  void note_local(const Tensor& values, int line = __builtin_LINE()) {
    note({}, 0, line);
    notes_.back().tensor.values = values.to(Device::cpu());
  }
  /// Notes the message of what `fn` throws, and returns whether it threw.
  bool note_error(const std::function<void()>& fn, int line = __builtin_LINE()) {
    const std::optional<Error> error = error_of(fn);
    note({}, 0, line);
    notes_.back().tensor.description = error ? error->what() : "no error";
    return error.has_value();
  }

  bool is_last_rank() const { return world.rank() == world.size() - 1; }

  const ShardSpec spec;
  const DeviceMesh mesh = spec.mesh();
  const World world = mesh.world();

 private:
  struct Note {
    TensorRecord tensor;
    double tolerance;
    int line;
  };

  Scenario(ShardSpec layout, bool compiles) : spec(std::move(layout)), compiles_(compiles) {}

  static ShardSpec uneven_spec(const World& ranks) {
    const MeshOptions options = {.backend = backend(), .timeout = std::chrono::minutes(1)};
    if (ranks.size() == 4) {
      return ShardSpec(DeviceMesh(ranks, {2, 2}, options), {7, 10}, {Shard(0), Shard(1)},
                       {{5, 2}, {3, 7}});
    }
    const std::vector<std::vector<int64_t>> rows = {{7}, {5, 2}, {4, 0, 3}};
    return ShardSpec(DeviceMesh(ranks, {ranks.size()}, options), {7, 10}, {Shard(0)},
                     {rows[ranks.size() - 1], {10}});
  }

  bool compiles_;
  std::vector<Note> notes_;
};

inline ShardTensor blurred(const ShardTensor& u) {
  return 0.5 * u + 0.2 * (roll(u, 1, 0) + roll(u, -1, 0)) + 0.1 * roll(u, 1, 1);
}

}  // namespace shardtensor::test
