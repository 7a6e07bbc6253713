// This example is the NAS benchmark FT, which solves diffusion on a periodic 3-D grid in Fourier
// space.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <chrono>
#include <numbers>
#include <stdexcept>
#include <string>

#include "examples/common/program.h"
#include "examples/npb_ft/problem.h"

ABSL_FLAG(std::string, class, "S", "the problem's size: S, W or A");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(int32_t, columns, 1,
          "the mesh's second axis: 1 cuts the grid into slabs, and more into pencils");

namespace st = shardtensor;

namespace {

st::ShardTensor initial_field(const st::ShardSpec& spec, const npb::Problem& problem) {
  npb::Sequence sequence;
  return st::from_function<std::complex<double>>(spec, [&](const st::Shape& i) {
    const int64_t position = i[2] + problem.nx * (i[1] + problem.ny * i[0]);
    const double real = sequence.at(2 * position + 1);
    return std::complex(real, sequence.at(2 * position + 2));
  });
}

// Returns the factor by which one time step multiplies each mode.
st::ShardTensor decay(const st::ShardSpec& modes) {
  const st::ShardTensor exponent =
      st::from_function<double>(modes, [shape = modes.shape()](const st::Shape& i) {
        int64_t total = 0;
        for (int dim = 0; dim < 3; ++dim) {
          const int64_t k = std::min(i[dim], shape[dim] - i[dim]);
          total += k * k;
        }
        return -4 * npb::kAlpha * std::numbers::pi * std::numbers::pi * static_cast<double>(total);
      });
  return st::exp(exponent, /*out=*/exponent);
}

// Returns how often the checksum counts each point of the grid.
st::ShardTensor visits(const st::ShardSpec& spec, const npb::Problem& problem) {
  const st::ShardTensor j = st::arange(
      st::ShardSpec(spec.mesh(), {npb::kChecksumPoints}, {st::Replicate(), st::Replicate()}),
      {.start = 1});
  const st::ShardTensor positions =
      j % problem.nx + problem.nx * (3 * j % problem.ny + problem.ny * (5 * j % problem.nz));
  const st::ShardTensor none = st::flatten(st::zeros(spec, st::DType::kUInt8));
  return st::reshape(st::index_add(none, 0, positions, st::full(j.spec(), 1, none.dtype())),
                     spec.shape())
      .redistribute(spec);
}

void run(st::World& world) {
  const std::string name = absl::GetFlag(FLAGS_class);
  const auto* problem = std::ranges::find(npb::kProblems, name, &npb::Problem::name);
  if (problem == npb::kProblems.end()) {
    throw st::Error(st::ErrorCode::kInvalidArgument,
                    "npb_ft: there is no class \"" + name + "\"; use S, W or A");
  }
  const st::DeviceMesh mesh(world, {-1, absl::GetFlag(FLAGS_columns)},
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});
  const st::ShardSpec spec(mesh, {problem->nz, problem->ny, problem->nx},
                           {st::Shard(0), st::Shard(1)}, st::Cuts::balanced());
  const bool is_root = world.rank() == 0;
  if (is_root) absl::PrintF("class %s on %s\n", name, to_string(spec));

  const st::ShardTensor counts = visits(spec, *problem);
  const st::ShardTensor is_counted = counts > 0;
  const st::ShardTensor weights = st::masked_select(counts, is_counted);
  // As in the official program, a first transform is not timed.
  st::fftn(initial_field(spec, *problem));
  world.agree([] {});

  const auto began = std::chrono::steady_clock::now();
  const st::ShardTensor modes = st::fftn(initial_field(spec, *problem));
  const st::ShardTensor factor = decay(modes.spec());
  bool is_verified = true;
  for (int step = 1; step <= npb::kSteps; ++step) {
    modes *= factor;
    const auto checksum = st::dot(st::masked_select(st::ifftn(modes), is_counted), weights)
                              .item<std::complex<double>>();
    const double error =
        std::abs(checksum - problem->checksums[step - 1]) / std::abs(problem->checksums[step - 1]);
    is_verified = is_verified && error <= npb::kTolerance;
    if (is_root)
      absl::PrintF("step %d: checksum %.10f %+.10fi, relative error %.1e\n", step, checksum.real(),
                   checksum.imag(), error);
  }
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();

  if (!is_verified) throw std::runtime_error("npb_ft: the checksums are not the published ones");
  const auto points = static_cast<double>(spec.shape().numel());
  const double operations = points * (14.8157 + 7.19641 * std::log(points) +
                                      npb::kSteps * (5.23518 + 7.21113 * std::log(points)));
  if (is_root)
    absl::PrintF("verified in %.3f s, at %.0f Mop/s\n", seconds, operations / seconds / 1e6);
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: npb_ft [OPTIONS]\nRuns NAS FT, and checks it against NASA's published checksums.",
      run);
}
