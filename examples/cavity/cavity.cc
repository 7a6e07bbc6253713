// Runs the flow in a lid-driven cavity until it is steady, and draws its streamlines.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/io.h>

#include <optional>
#include <string>

#include "examples/cavity/flow.h"
#include "examples/common/errors.h"
#include "examples/common/mesh_shape.h"
#include "examples/common/picture.h"
#include "examples/common/program.h"

ABSL_FLAG(int64_t, size, 128, "the cavity's side, in cells");
ABSL_FLAG(double, reynolds, 100, "the Reynolds number");
ABSL_FLAG(double, tolerance, 1e-4, "the acceleration below which the flow counts as steady");
ABSL_FLAG(double, duration, 200, "the time at which the run ends even if the flow is not steady");
ABSL_FLAG(std::string, backend, "gloo", "gloo or mpi");
ABSL_FLAG(std::string, output, "cavity.npy",
          "the .npy file for the x velocity; a PNG goes beside it");
ABSL_FLAG(std::string, series, "",
          "a .zarr or .pvd time series to write the velocity and the pressure to");

namespace st = shardtensor;

namespace {

// Returns bands of the stream function, whose borders are streamlines. The lid is at the top.
st::ShardTensor streamlines(const st::ShardTensor& u) {
  constexpr int64_t kPixels = 512;
  const st::ShardTensor stream =
      st::abs(st::interpolate(st::unsqueeze(st::unsqueeze(st::cumsum(u, 0) - u / 2, 0), 0),
                              {.size = {kPixels, kPixels}, .mode = st::Interpolation::kLinear}));
  // The root brings out the weak eddies in the corners.
  return st::flip(st::squeeze(st::floor(20 * st::pow(stream / st::max(stream), 0.3))), 0);
}

void simulate(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const double reynolds = absl::GetFlag(FLAGS_reynolds);
  const double duration = absl::GetFlag(FLAGS_duration);
  if (size < 2 || !(duration > 0))
    examples::fail_argument("cavity: --size has to be 2 or more, and --duration more than 0");
  // Central differences oscillate on cells that are coarser than this.
  if (!(reynolds > 0 && reynolds <= 16 * static_cast<double>(size))) {
    examples::fail_argument(
        "cavity: got --reynolds %g; use more than 0, and at most 16 times --size", reynolds);
  }
  const st::DeviceMesh mesh(world, examples::squarest_mesh_shape(world.size()),
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});

  cavity::Flow flow(mesh, size, reynolds);
  std::optional<st::SeriesWriter> series;
  if (const std::string path = absl::GetFlag(FLAGS_series); !path.empty())
    series.emplace(mesh, path,
                   st::SeriesOptions{.dimensions = {"y", "x"},
                                     .spacing = {1 / static_cast<double>(size)},
                                     .cell_fields = {"velocity", "pressure"}});
  for (int64_t step = 1;; ++step) {
    const auto [acceleration, iterations] = flow.step();
    const double time = static_cast<double>(step) * flow.time_step();
    const bool is_steady = acceleration < absl::GetFlag(FLAGS_tolerance);
    const bool is_last = is_steady || time >= duration;
    if (step % 100 != 0 && !is_last) continue;
    if (series)
      series->append(time, {{"velocity", flow.velocity()}, {"pressure", flow.pressure()}});
    if (world.rank() == 0) {
      absl::PrintF("time %6.2f: acceleration %.2e, %d pressure iterations%s\n", time, acceleration,
                   iterations, is_steady ? "; the flow is steady" : "");
    }
    if (is_last) break;
  }
  examples::save_with_picture(absl::GetFlag(FLAGS_output), flow.u(), streamlines(flow.u()));
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: cavity [OPTIONS]\nFinds the steady flow in a lid-driven cavity.", simulate);
}
