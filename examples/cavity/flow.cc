#include "examples/cavity/flow.h"

#include <algorithm>
#include <cmath>

namespace cavity {
namespace {

// Reads a field at offsets along the dimension `kDim` and across it, so that one function serves
// both components of the velocity.
template <int kDim>
double read(st::At<double> at, int along, int across) {
  return kDim == 0 ? at(along, across) : at(across, along);
}

double laplacian(st::At<double> at) {
  return at(-1, 0) + at(1, 0) + at(0, -1) + at(0, 1) - 4 * at(0, 0);
}

// The first and last faces along `dim` are walls, where the velocity stays 0.
st::Cells inner_faces(int dim) { return {.margin = {dim == 0 ? 1 : 0, dim == 1 ? 1 : 0}}; }

// Returns a velocity of zeros along `dim`. The last wall that it runs along moves at `wall_speed`.
st::ShardTensor velocity_at_rest(const st::ShardSpec& cells, int dim, double wall_speed) {
  st::Shape faces = cells.shape();
  ++faces[dim];
  std::vector<st::Sides<st::Edge>> walls(2, {st::Dirichlet(0), st::Dirichlet(wall_speed)});
  walls[dim] = st::Dirichlet(0, {.centering = st::Centering::kNode});
  return st::with_halo(st::zeros(st::aligned_spec(cells, faces)),
                       {.width = {1, 1}, .boundary = walls});
}

}  // namespace

Flow::Flow(const st::DeviceMesh& mesh, int64_t side, double reynolds)
    : h_(1 / static_cast<double>(side)),
      viscosity_(1 / reynolds),
      // Explicit advection at speed 1 is stable up to twice the viscosity.
      dt_(std::min(1.8 * viscosity_, 0.02)),
      solver_(mesh, side),
      pressure_(solver_.make_field()),
      inflow_(solver_.make_field()) {
  for (int dim = 0; dim < 2; ++dim) {
    velocity_[dim] = {velocity_at_rest(pressure_.spec(), dim, dim == 1 ? 1 : 0),
                      velocity_at_rest(pressure_.spec(), dim, 0),
                      velocity_at_rest(pressure_.spec(), dim, 0)};
  }
}

// Returns the change of the velocity along `kDim` in one step, if the pressure stayed as it is.
template <int kDim>
st::ShardTensor Flow::predict_change() const {
  const Component& component = velocity_[kDim];
  const double courant = dt_ / h_;
  const double diffusion = viscosity_ * dt_ / (h_ * h_);
  st::for_each_cell(
      inner_faces(kDim), component.forcing, component.value, velocity_[1 - kDim].value, pressure_,
      [=](double& forcing, st::At<double> u, st::At<double> v, st::At<double> p) {
        const auto flux_along = [&](int side) {
          const double mean = 0.5 * (u(0, 0) + read<kDim>(u, side, 0));
          return mean * mean;
        };
        const auto flux_across = [&](int side, int face) {
          return 0.25 * (u(0, 0) + read<kDim>(u, 0, side)) *
                 (read<kDim>(v, -1, face) + read<kDim>(v, 0, face));
        };
        const double advection =
            flux_along(1) - flux_along(-1) + flux_across(1, 1) - flux_across(-1, 0);
        forcing = diffusion * laplacian(u) - courant * (advection + p(0, 0) - read<kDim>(p, -1, 0));
      });
  const auto apply = [&](const st::ShardTensor& change) {
    st::for_each_cell(inner_faces(kDim), component.product, change,
                      [=](double& product, st::At<double> at) {
                        product = at(0, 0) - diffusion * laplacian(at);
                      });
    return component.product;
  };
  return st::cg(apply, component.forcing, {.rtol = 1e-4}).x;
}

template <int kDim>
void Flow::subtract_gradient(const st::ShardTensor& potential) const {
  st::for_each_cell(inner_faces(kDim), velocity_[kDim].value, potential,
                    [](double& u, st::At<double> at) { u -= at(0, 0) - read<kDim>(at, -1, 0); });
}

Flow::StepReport Flow::step() {
  const std::array changes = {predict_change<0>(), predict_change<1>()};
  double largest_change = 0;
  for (int dim = 0; dim < 2; ++dim) {
    const st::ShardTensor largest = st::for_each_cell(
        velocity_[dim].value, changes[dim], [](double& u, double change, st::Max<double>& most) {
          u += change;
          most.update(st::abs(change));
        });
    largest_change = std::max(largest_change, largest.item<double>());
  }

  // The gradient of a potential takes away whatever flows into each cell.
  const st::ShardTensor total = st::for_each_cell(
      inflow_, velocity_[0].value, velocity_[1].value,
      [](double& inflow, st::At<double> v, st::At<double> u, st::Sum<double>& sum) {
        inflow = v(0, 0) - v(1, 0) + u(0, 0) - u(0, 1);
        sum += inflow;
      });
  // The total is only rounding error, but the equation has no solution unless it is 0.
  inflow_ -= total * (h_ * h_);
  const st::SolverResult potential = solver_.solve(inflow_);
  subtract_gradient<0>(potential.x);
  subtract_gradient<1>(potential.x);
  // The second term is the rotational correction, which speeds the approach to a steady flow.
  pressure_ += potential.x * (h_ / dt_) + inflow_ * (viscosity_ / h_);
  return {largest_change / dt_, potential.iterations};
}

st::ShardTensor Flow::velocity() const {
  const auto centered = [&](int dim) {
    const st::ShardTensor& faces = velocity_[dim].value;
    return 0.5 * (st::slice(faces, dim, 0, -1) + st::slice(faces, dim, 1));
  };
  return st::stack({centered(1), centered(0)}, -1);
}

}  // namespace cavity
