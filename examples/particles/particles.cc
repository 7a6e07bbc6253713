// Particles swing through a trap. Each rank keeps those in its slab of space, so the ranks' counts
// change at every step.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/io.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "examples/common/program.h"

ABSL_FLAG(uint32_t, count, 1000000, "the number of particles");
ABSL_FLAG(uint32_t, steps, 200, "the number of time steps");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "",
          "a .npy file to write the last positions to, in order of their ids");
ABSL_FLAG(std::string, series, "", "a .zarr or .pvd time series to write the particles to");

namespace st = shardtensor;

namespace {

constexpr double kTimeStep = 0.05;
constexpr int64_t kStepsPerReport = 20;

struct Particles {
  st::ShardTensor id;
  st::ShardTensor position;
  st::ShardTensor velocity;
};

// Returns values that are spread evenly over [-0.5, 0.5). They are multiples of an irrational
// number, modulo 1.
st::ShardTensor evenly_spread(const st::ShardSpec& spec, int first_prime) {
  return st::from_function<double>(spec, [=](const st::Shape& i) {
    constexpr std::array kPrimes = {2.0, 3.0, 5.0, 7.0};
    return std::fmod(static_cast<double>(i[0]) * std::sqrt(kPrimes[first_prime + i[1]]), 1.0) - 0.5;
  });
}

// The cloud starts with a drift, so that it sloshes from rank to rank.
Particles make_particles(const st::DeviceMesh& mesh, int64_t count) {
  const st::ShardSpec pairs(mesh, {count, 2}, {st::Shard(0)});
  return {st::arange(st::ShardSpec(mesh, {count}, {st::Shard(0)})), evenly_spread(pairs, 0),
          0.5 * evenly_spread(pairs, 2) + 0.2};
}

Particles advanced(const Particles& now, int ranks) {
  now.velocity -= kTimeStep * now.position;
  now.position += kTimeStep * now.velocity;
  const st::ShardTensor slab =
      st::clip((st::select(now.position, 1, 0) + 0.5) * ranks, 0, ranks - 1);
  const std::vector<st::ShardTensor> moved =
      st::migrate({now.id, now.position, now.velocity}, st::astype(slab, st::DType::kInt32));
  return {moved[0], moved[1], moved[2]};
}

void report(const st::World& world, int64_t step, const Particles& particles) {
  const st::DeviceMesh& mesh = particles.id.mesh();
  const st::MemoryStats memory = st::memory_stats();
  const auto total_mib = [&](int64_t own) {
    const st::Tensor bytes = st::from_vector({own}, {1}).to(mesh.device());
    return st::sum(st::from_local(bytes, mesh, {st::Shard(0)}, {world.size()})).item<double>() /
           (1 << 20);
  };
  const double in_use = total_mib(memory.bytes_in_use);
  const double cached = total_mib(memory.bytes_cached);
  const auto [least, most] = std::ranges::minmax(particles.id.spec().cuts().lengths()[0]);
  if (world.rank() != 0) return;
  absl::PrintF("step %d: %d particles, %d to %d per rank; %d plans; %.1f MiB in use, %.1f cached\n",
               step, particles.id.shape()[0], least, most, st::plan_cache_stats().entries, in_use,
               cached);
}

// Deposits the particles on a grid over [-1, 1] squared, which none of them leaves.
void report_density(const st::World& world, const Particles& particles) {
  constexpr int64_t kCells = 32;
  constexpr double kSpacing = 2.0 / kCells;
  const st::ShardSpec grid(particles.id.mesh(), {kCells + 1, kCells + 1}, {st::Shard(0)});
  const st::ShardTensor counts =
      st::deposit(grid, particles.position, 1, {.origin = {-1}, .spacing = {kSpacing}});
  const auto total = st::sum(counts).item<double>();
  const double peak = st::max(counts).item<double>() / (kSpacing * kSpacing);
  if (world.rank() == 0)
    absl::PrintF("the grid holds %.0f particles, at most %.6g per unit area\n", total, peak);
}

void simulate(st::World& world) {
  const int64_t count = absl::GetFlag(FLAGS_count);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  const std::string output = absl::GetFlag(FLAGS_output);
  const st::DeviceMesh mesh(world, {-1},
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});
  Particles particles = make_particles(mesh, count);
  std::optional<st::SeriesWriter> series;
  if (const std::string path = absl::GetFlag(FLAGS_series); !path.empty())
    series.emplace(mesh, path,
                   st::SeriesOptions{.dimensions = {"particle"}, .positions = "position"});
  for (int64_t step = 0; step <= steps; ++step) {
    if (step > 0) particles = advanced(particles, world.size());
    if (step % kStepsPerReport != 0 && step != steps) continue;
    if (step > 0) report(world, step, particles);
    if (series) {
      series->append(static_cast<double>(step) * kTimeStep, {{"id", particles.id},
                                                             {"position", particles.position},
                                                             {"velocity", particles.velocity}});
    }
  }

  const st::ShardTensor none =
      st::zeros(st::ShardSpec(mesh, {count}, {st::Shard(0)}), st::DType::kInt64);
  const st::ShardTensor copies =
      st::index_add(none, 0, particles.id, st::full_like(particles.id, 1));
  if (!st::all(copies == 1).item<bool>())
    throw std::runtime_error("particles: some have been lost or repeated");
  if (world.rank() == 0) absl::PrintF("each of the %d particles is there once\n", count);
  report_density(world, particles);

  if (output.empty()) return;
  const st::ShardTensor blank = st::zeros(st::ShardSpec(mesh, {count, 2}, {st::Shard(0)}));
  const st::Tensor by_id =
      st::index_add(blank, 0, particles.id, particles.position).gather(/*dst=*/0);
  world.agree([&] {
    if (world.rank() != 0) return;
    st::save_npy(output, by_id.to(st::Device::cpu()));
    absl::PrintF("wrote %s\n", output);
  });
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: particles [OPTIONS]\nMoves particles, and migrates them between ranks.", simulate);
}
