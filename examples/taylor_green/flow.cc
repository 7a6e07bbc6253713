#include "examples/taylor_green/flow.h"

#include <complex>
#include <numbers>
#include <vector>

namespace taylor_green {
namespace {

// Each stage adds its slope to the result with one weight, and starts the next with the other.
constexpr double kRungeKutta[4][2] = {{1.0 / 6, 0.5}, {1.0 / 3, 0.5}, {1.0 / 3, 1}, {1.0 / 6, 0}};

Vector operator+(const Vector& a, const Vector& b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
Vector operator-(const Vector& a, const Vector& b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
Vector operator*(const st::Operand& a, const Vector& b) { return {a * b.x, a * b.y, a * b.z}; }

st::ShardTensor dot(const Vector& a, const Vector& b) { return a.x * b.x + a.y * b.y + a.z * b.z; }

Vector cross(const Vector& a, const Vector& b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

Vector to_spectra(const Vector& a) { return {st::rfftn(a.x), st::rfftn(a.y), st::rfftn(a.z)}; }

double half_mean_square(const Vector& a) { return st::mean(dot(a, a)).item<double>() / 2; }

Vector vortex(const st::ShardSpec& grid) {
  const double spacing = 2 * std::numbers::pi / static_cast<double>(grid.shape()[0]);
  const auto position = [&](int dim) {
    return spacing * st::from_function<double>(grid, [&](const st::Shape& i) { return i[dim]; });
  };
  const auto [x, y, z] = Vector{position(0), position(1), position(2)};
  return {st::sin(x) * st::cos(y) * st::cos(z), -st::cos(x) * st::sin(y) * st::cos(z),
          st::zeros(grid)};
}

// Each component has the extent 1 along the other two dimensions, and is cut as the modes are.
Vector wavenumbers(const st::ShardSpec& modes) {
  const auto along = [&](int dim) {
    st::Shape shape = {1, 1, 1};
    shape[dim] = modes.shape()[dim];
    std::vector<st::Placement> placements;
    for (const st::Placement& placement : modes.placements())
      placements.push_back(placement == st::Shard(dim) ? placement : st::Replicate());
    return st::ShardSpec(modes.mesh(), shape, placements);
  };
  const int64_t n = modes.shape()[0];
  const st::FrequencyOptions whole_waves = {.spacing = 1 / static_cast<double>(n)};
  return {st::round(st::fftfreq(along(0), whole_waves)),
          st::round(st::fftfreq(along(1), whole_waves)),
          st::round(st::rfftfreq(along(2), n, whole_waves))};
}

}  // namespace

Flow::Flow(const st::ShardSpec& grid, double viscosity)
    : shape_(grid.shape()),
      viscosity_(viscosity),
      velocity_(to_spectra(vortex(grid))),
      k_(wavenumbers(velocity_.x.spec())) {
  const st::ShardTensor k2 = dot(k_, k_);
  inverse_k2_ = st::where(k2 > 0, 1 / k2, 0);
  const st::ShardTensor highest = st::maximum(st::maximum(st::abs(k_.x), st::abs(k_.y)), k_.z);
  dealias_ = 3 * highest < shape_[0];
}

Vector Flow::to_grid(const Vector& spectra) const {
  const st::FftnOptions options = {.n = shape_};
  return {st::irfftn(spectra.x, options), st::irfftn(spectra.y, options),
          st::irfftn(spectra.z, options)};
}

Vector Flow::curl(const Vector& spectra) const {
  return std::complex(0.0, 1.0) * cross(k_, spectra);
}

// Returns the cross product of the velocity and the vorticity, on the grid.
Vector Flow::advection(const Vector& velocity) const {
  const Vector vorticity = to_grid(curl(velocity));
  return cross(to_grid(velocity), vorticity);
}

// The pressure takes away the part of the force that is along k.
Vector Flow::acceleration(const Vector& velocity) const {
  const Vector force = dealias_ * to_spectra(advection(velocity));
  return force - dot(k_, force) * inverse_k2_ * k_ - viscosity_ * dot(k_, k_) * velocity;
}

void Flow::advance(double dt) {
  const auto step = st::compile([&](const Vector& start) {
    Vector result = start;
    Vector stage = start;
    for (const auto& [weight, reach] : kRungeKutta) {
      const Vector slope = acceleration(stage);
      result = result + weight * dt * slope;
      stage = start + reach * dt * slope;
    }
    return result;
  });
  velocity_ = step(velocity_);
}

st::ShardTensor Flow::velocity() const {
  const Vector velocity = to_grid(velocity_);
  return st::stack({velocity.x, velocity.y, velocity.z}, -1);
}

double Flow::energy() const { return half_mean_square(to_grid(velocity_)); }
double Flow::enstrophy() const { return half_mean_square(to_grid(curl(velocity_))); }

}  // namespace taylor_green
