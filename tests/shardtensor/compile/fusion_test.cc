// Typical steps take one pass and one round of messages under `compile`, and little memory.

#include <tuple>

#include "tests/shardtensor/compile/comparison.h"

namespace shardtensor::test {
namespace {

using FusedFields = std::vector<ShardTensor>;
using FusedStep = std::function<FusedFields(const FusedFields&)>;

ShardTensor rolled_laplacian(const ShardTensor& u) {
  return roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1) - 4 * u;
}

FusedFields gray_scott_after(const FusedFields& fields, double dt) {
  const ShardTensor& u = fields[0];
  const ShardTensor& v = fields[1];
  const ShardTensor r = u * v * v;
  return {u + dt * (0.16 * rolled_laplacian(u) - r + 0.035 * (1 - u)),
          v + dt * (0.08 * rolled_laplacian(v) + r - 0.1 * v)};
}

FusedFields gray_scott_unit_step(const FusedFields& fields) { return gray_scott_after(fields, 1); }

/// The fields are the wave now and a step before. The Laplacian has order 8.
FusedFields padded_wave_step(const FusedFields& fields) {
  constexpr std::array kWeights = {-205.0 / 72, 8.0 / 5, -1.0 / 5, 8.0 / 315, -1.0 / 560};
  const ShardTensor& u = fields[0];
  const ShardTensor padded = pad(u, {4, 4, 4});
  const auto shifted = [&](int along_dim, int offset) {
    ShardTensor window = padded;
    for (int dim = 0; dim < 3; ++dim) {
      const int start = 4 + (dim == along_dim ? offset : 0);
      window = slice(window, dim, start, start + u.shape()[dim]);
    }
    return window;
  };
  ShardTensor laplacian = 3 * kWeights[0] * u;
  for (int dim = 0; dim < 3; ++dim) {
    for (int offset = 1; offset <= 4; ++offset)
      laplacian = laplacian + kWeights[offset] * (shifted(dim, offset) + shifted(dim, -offset));
  }
  return {2 * u - fields[1] + 0.1 * laplacian};
}

/// The fields are a density and its diffusivity. The shifts are nested.
FusedFields flux_divergence_step(const FusedFields& fields) {
  const ShardTensor& u = fields[0];
  const ShardTensor& k = fields[1];
  ShardTensor next = u;
  for (int dim = 0; dim < 2; ++dim) {
    const ShardTensor flux = 0.5 * (k + roll(k, -1, dim)) * (roll(u, -1, dim) - u);
    next = next + 0.1 * (flux - roll(flux, 1, dim));
  }
  return {next};
}

FusedFields two_fields_on(const DeviceMesh& mesh, const Shape& shape) {
  std::vector<Placement> placements(mesh.shape().size());
  for (int axis = 0; axis < mesh.shape().size(); ++axis) placements[axis] = Shard(axis);
  const ShardSpec spec(mesh, shape, placements);
  return {uniform(spec, {.generator = Generator(1)}), uniform(spec, {.generator = Generator(2)})};
}

/// Ranks that are threads share one pool. This reads its figures while all of them stand still.
MemoryStats pool_at_rest(const World& world, bool resets_peak = false) {
  world.agree([] {});
  if (resets_peak) reset_peak_memory();
  const MemoryStats stats = memory_stats();
  world.agree([] {});
  return stats;
}

/// Returns the bytes that `x` takes in this process's pool.
int64_t pooled_bytes_of(const ShardTensor& x) {
  return (are_ranks_processes() ? x.local_box().shape : x.shape()).numel() * item_size(x.dtype());
}

/// On a line of ranks and on a 2x2 grid, `step` takes one pass, one round and no temporary fields.
void expect_single_pass(const FusedStep& step, const Shape& shape, bool reads_corners) {
  on_ranks({1, 2, 3, 4}, [&](World& world) {
    const bool is_grid = world.size() == 4;
    const DeviceMesh mesh(world, is_grid ? Shape{2, 2} : Shape{world.size()}, on_backend());
    const FusedFields fields = two_fields_on(mesh, shape);
    const FusedFields expected = step(fields);
    const auto compiled = compile(step);
    compiled(fields);

    const FusionReport report;
    const MemoryStats before = pool_at_rest(world, /*resets_peak=*/true);
    const Traffic traffic_before = world.traffic();
    const FusedFields results = compiled(fields);
    const Traffic traffic = world.traffic();
    const MemoryStats after = pool_at_rest(world);

    set_context(to_string(report));
    EXPECT_EQ(report.groups(), 1);
    EXPECT_EQ(report.unfused(), 0);
    EXPECT_EQ(report.programs_built(), 0);
    EXPECT_EQ(report.rounds(), world.size() > 1 ? 1 : 0);
    const int neighbors = is_grid && reads_corners ? 3 : std::min(world.size() - 1, 2);
    EXPECT(traffic.messages_sent - traffic_before.messages_sent <= neighbors);
    EXPECT(traffic.bytes_sent - traffic_before.bytes_sent < fields[0].local().numel() * 8 / 2);

    // The cells from other ranks, and the blocks in progress, may take two thirds of a field.
    const int64_t field = pooled_bytes_of(fields[0]);
    const int64_t extra =
        after.peak_bytes_in_use - before.bytes_in_use - std::ssize(results) * field;
    record(extra < 2 * field / 3, __FILE__, __LINE__,
           std::to_string(extra) + " more bytes than the outputs, which have " +
               std::to_string(field) + " each");
    for (size_t i = 0; i < results.size(); ++i)
      EXPECT_EQ(first_difference(TensorRecord(results[i]), TensorRecord(expected[i]), 0), "");
  });
}

TEST_CASE("a Gray-Scott step is one group and one round", "[ranks][fusion]") {
  expect_single_pass(gray_scott_unit_step, {601, 515}, /*reads_corners=*/false);
}

TEST_CASE("a wave of pad and slices is one group and one round", "[ranks][fusion]") {
  expect_single_pass(padded_wave_step, {131, 126, 20}, /*reads_corners=*/true);
}

TEST_CASE("the divergence of a flux is one group and one round", "[ranks][fusion]") {
  expect_single_pass(flux_divergence_step, {601, 515}, /*reads_corners=*/false);
}

TEST_CASE("independent reductions share a round", "[ranks][fusion]") {
  on_ranks({2, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    const FusedFields fields = two_fields_on(mesh, {40, 30});
    const auto totals = [](const ShardTensor& u, const ShardTensor& v) {
      return std::tuple{sum(u * u), max(abs(v - 0.5))};
    };
    const auto [expected_sum, expected_max] = totals(fields[0], fields[1]);
    const auto compiled = compile(totals);

    const int64_t before = world.traffic().messages_sent;
    const FusionReport report;
    const auto [total, largest] = compiled(fields[0], fields[1]);
    set_context(to_string(report));
    EXPECT(world.traffic().messages_sent - before <= world.size() - 1);
    EXPECT_EQ(report.rounds(), 1);
    EXPECT_EQ(report.unfused(), 0);
    EXPECT_EQ(first_difference(total.local(), expected_sum.local(), 1e-13), "");
    EXPECT_EQ(largest.item<double>(), expected_max.item<double>());
  });
}

TEST_CASE("a differentiated step keeps only its inputs alive", "[ranks][fusion]") {
  on_ranks({1, 2, 3}, [](World& world) {
    constexpr int kSteps = 5;
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    const FusedFields leaves = two_fields_on(mesh, {300, 256});
    for (const ShardTensor& leaf : leaves) leaf.set_requires_grad();
    const int64_t field = pooled_bytes_of(leaves[0]);
    const auto step = compile(gray_scott_unit_step);
    // The first pass makes whatever the mesh and the cache keep.
    grad(sum(step(leaves)[1]), leaves);

    const int64_t before = pool_at_rest(world).bytes_in_use;
    FusedFields fields = leaves;
    for (int i = 0; i < kSteps; ++i) fields = step(fields);
    const int64_t held = pool_at_rest(world).bytes_in_use - before;
    EXPECT_EQ((held + field / 2) / field, 2 * kSteps);

    const ShardTensor loss = sum(fields[0] * fields[1]);
    const FusionReport report;
    FusedFields gradients = grad(loss, leaves);
    set_context(to_string(report));
    EXPECT(report.groups() >= kSteps && report.groups() <= 2 * kSteps);
    EXPECT(report.rounds() <= 2 * kSteps);

    gradients.clear();
    fields.clear();
    EXPECT(pool_at_rest(world).bytes_in_use - before < field / 2);
  });
}

TEST_CASE("calls with changing sizes and time steps build no new programs", "[ranks][fusion]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    const auto step = compile(gray_scott_after);
    step(two_fields_on(mesh, {16, 16}), 0.3);

    // Ranks that outnumber the cores take long over each round.
    const int calls = world.size() == 1 ? 10000 : 300;
    const FusionReport report;
    for (int call = 0; call < calls; ++call)
      step(two_fields_on(mesh, {16 + call % 23, 16 + call % 41}), 0.001 * call);
    EXPECT_EQ(report.groups(), calls);
    EXPECT_EQ(report.programs_built(), 0);
  });
}

TEST_CASE("a steady compiled step asks the system for no memory", "[ranks][fusion]") {
  // Threads take blocks from one pool in an order that varies, so only processes test several
  // ranks.
  on_ranks({are_ranks_processes() ? job().size() : 1}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    FusedFields fields = two_fields_on(mesh, {200, 128});
    const auto step = compile(gray_scott_unit_step);
    for (int i = 0; i < 5; ++i) fields = step(fields);
    const MemoryStats before = pool_at_rest(world);
    for (int i = 0; i < 30; ++i) fields = step(fields);
    const MemoryStats after = pool_at_rest(world);
    EXPECT_EQ(after.system_allocations, before.system_allocations);
    EXPECT_EQ(after.bytes_in_use, before.bytes_in_use);
  });
}

TEST_CASE("a fusion report names the operators that were not fused", "[ranks][fusion]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()}, on_backend());
    const ShardTensor u = two_fields_on(mesh, {20, 20})[0];
    const FusionReport report;
    cumsum(sin(u) * 2, 1);
    EXPECT_EQ(report.groups() + report.unfused(), 0);

    compile([](const ShardTensor& x) { return exp(cumsum(sin(x) * 2, 1)) + 1; })(u);
    const std::string text = to_string(report);
    set_context(text);
    EXPECT_EQ(report.groups(), 2);
    EXPECT_EQ(report.unfused(), 1);
    EXPECT(text.find("cumsum") != std::string::npos);
    std::ostringstream out;
    out << report;
    EXPECT_EQ(out.str(), text);
  });
}

TEST_CASE("a long loop in one compiled call holds few fields", "[ranks][fusion]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    const FusedFields fields = two_fields_on(mesh, {160, 160});
    const auto extra_fields = [&](const std::function<void()>& step) {
      const MemoryStats before = pool_at_rest(world, /*resets_peak=*/true);
      compile([&] {
        for (int count = 0; count < 100; ++count) step();
      })();
      return (pool_at_rest(world).peak_bytes_in_use - before.peak_bytes_in_use) /
             fields[0].local().storage_bytes();
    };
    ShardTensor x = fields[0];
    EXPECT(extra_fields([&] { x = cumsum(transpose(x), 0); }) < 30);
    EXPECT(extra_fields([&] {
             const ShardTensor& u = fields[1];
             slice(u, 0, 1, -1) += 0.1 * (slice(u, 0, 2) - slice(u, 0, 0, -2));
           }) < 10);
  });
}

TEST_CASE("the gradient of a loop in one compiled call does not repeat its steps",
          "[ranks][fusion]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    FusedFields fields = two_fields_on(mesh, {32, 32});
    for (const ShardTensor& field : fields) field.set_requires_grad();
    const ShardTensor loss = compile([&] {
      FusedFields now = fields;
      for (int step = 0; step < 12; ++step) now = gray_scott_after(now, 0.1);
      return sum(now[1]);
    })();
    const FusionReport report;
    loss.backward();
    const std::string text = to_string(report);
    EXPECT(report.groups() > 0);
    const std::string mark = ", with ";
    for (size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at + 1))
      EXPECT(std::stoi(text.substr(at + mark.size())) < 60);
  });
}

TEST_CASE("a costly value that waits for many sums is stored after the sum that it reads",
          "[ranks]") {
  on_ranks({1}, [](World& world) {
    const ShardTensor x =
        full(ShardSpec(DeviceMesh(world, {-1}, on_backend()), {8}, {Shard(0)}), 0.125);
    const auto chain = [&] {
      const ShardTensor early = exp(x * sum(x + x));
      ShardTensor late = sum(x);
      for (int step = 0; step < 8; ++step) late = sum(x * late);
      return early * late;
    };
    EXPECT_EQ(compile(chain)().full_tensor().to_vector<double>(),
              chain().full_tensor().to_vector<double>());
  });
}

}  // namespace
}  // namespace shardtensor::test
