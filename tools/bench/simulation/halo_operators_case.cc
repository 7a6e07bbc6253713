// Times operators on fields that have halos, beside the same operators on compact fields.

#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <cmath>

#include "tools/bench/runner/case.h"

namespace shardtensor::tools {
namespace {

// Runs the vector operations of one iteration of a Krylov solver.
class VectorOperations {
 public:
  VectorOperations(const ShardSpec& spec, int64_t width)
      : x_(field(spec, width, 1)), p_(field(spec, width, 2)), r_(field(spec, width, 3)) {}

  void run() {
    x_ += p_;
    x_ *= 0.5;
    assign(r_, x_ - p_);
    totals_ = {dot(x_, p_), norm(r_), sum(x_), max(r_)};
  }

  // Both sides have run equally often.
  bool matches(const VectorOperations& other) const {
    return std::ranges::equal(totals_, other.totals_, [](const auto& ours, const auto& theirs) {
      const auto expected = theirs.template item<double>();
      return std::abs(ours.template item<double>() - expected) <= 1e-9 * std::abs(expected);
    });
  }

 private:
  static ShardTensor field(const ShardSpec& spec, int64_t width, int64_t seed) {
    const ShardTensor values = from_function<double>(spec, [=](const Shape& index) {
      return 1 + static_cast<double>((index[0] * seed + index[index.size() - 1] * 7) % 13);
    });
    return width == 0 ? values
                      : with_halo(values, {.width = std::vector(spec.shape().size(), width)});
  }

  ShardTensor x_;
  ShardTensor p_;
  ShardTensor r_;
  std::vector<ShardTensor> totals_;
};

BenchCase halo_operators(const std::string& size, const Shape& shape, bool is_compiled) {
  const auto time = [=](const DeviceMesh& mesh, int rounds) {
    const ShardSpec spec(mesh, shape, {Shard(0)});
    VectorOperations padded(spec, 1);
    VectorOperations compact(spec, 0);
    const auto runner = [&](VectorOperations& operations) -> std::function<void()> {
      if (!is_compiled) return [&] { operations.run(); };
      return compile([&] { operations.run(); });
    };
    const auto agree = [&] { return padded.matches(compact); };
    return run_benchmark({{kOurs, runner(padded), agree}, {"compact", runner(compact), agree}},
                         rounds,
                         static_cast<int>(std::clamp<int64_t>((1 << 22) / shape.numel(), 1, 100)));
  };
  return {"operators with a halo, " + size + (is_compiled ? ", compiled" : ""), time};
}

const RegisteredCases kHaloOperators({
    halo_operators("128^2", {128, 128}, false),
    halo_operators("1000^2", {1000, 1000}, false),
    halo_operators("64^3", {64, 64, 64}, false),
    halo_operators("100^3", {100, 100, 100}, false),
    halo_operators("128^3", {128, 128, 128}, false),
    halo_operators("128^2", {128, 128}, true),
    halo_operators("100^3", {100, 100, 100}, true),
    halo_operators("128^3", {128, 128, 128}, true),
});

}  // namespace
}  // namespace shardtensor::tools
