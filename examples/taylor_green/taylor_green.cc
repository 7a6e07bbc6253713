// Follows the Taylor-Green vortex as it breaks down, by the pseudo-spectral method of flow.cc.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/io.h>

#include <cmath>
#include <numbers>
#include <optional>
#include <string>

#include "examples/common/errors.h"
#include "examples/common/program.h"
#include "examples/taylor_green/flow.h"

ABSL_FLAG(int64_t, size, 64, "the cube's side, in grid points");
ABSL_FLAG(double, reynolds, 200, "the Reynolds number, which is 1 over the viscosity");
ABSL_FLAG(double, dt, 0.02, "the time step");
ABSL_FLAG(uint32_t, steps, 500, "the number of time steps");
ABSL_FLAG(uint32_t, report_every, 25, "the number of time steps between reports");
ABSL_FLAG(int32_t, columns, 1,
          "the mesh's second axis: 1 cuts the grid into slabs, and more into pencils");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, series, "", "a .zarr or .pvd time series to write the velocity to");

namespace st = shardtensor;

namespace {

void simulate(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const double reynolds = absl::GetFlag(FLAGS_reynolds);
  const double dt = absl::GetFlag(FLAGS_dt);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  const int64_t report_every = absl::GetFlag(FLAGS_report_every);
  if (size < 4) examples::fail_argument("taylor_green: --size is %d; use 4 or more", size);
  if (!(reynolds > 0 && dt > 0 && report_every > 0))
    examples::fail_argument("taylor_green: --reynolds, --dt and --report-every have to be above 0");
  const st::DeviceMesh mesh(world, {-1, absl::GetFlag(FLAGS_columns)},
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});

  taylor_green::Flow flow(st::ShardSpec(mesh, {size, size, size}, {st::Shard(0), st::Shard(1)}),
                          1 / reynolds);
  std::optional<st::SeriesWriter> series;
  if (const std::string path = absl::GetFlag(FLAGS_series); !path.empty())
    series.emplace(
        mesh, path,
        st::SeriesOptions{.dimensions = {"x", "y", "z"},
                          .spacing = {2 * std::numbers::pi / static_cast<double>(size)}});
  for (int64_t step = 0; step <= steps; ++step) {
    if (step > 0) flow.advance(dt);
    if (step % report_every != 0 && step != steps) continue;
    const double energy = flow.energy();
    const double dissipation = 2 * flow.enstrophy() / reynolds;
    // The energy starts at 1/8, and the true flow only loses it.
    if (!(energy < 0.13))
      examples::fail_argument("taylor_green: the flow has blown up; use a --dt below %g", dt);
    if (series) series->append(static_cast<double>(step) * dt, {{"velocity", flow.velocity()}});
    if (world.rank() == 0) {
      absl::PrintF("time %6.3f: energy %.15f, dissipation %.15f\n", static_cast<double>(step) * dt,
                   energy, dissipation);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: taylor_green [OPTIONS]\nFollows the Taylor-Green vortex, and prints its energy.",
      simulate);
}
