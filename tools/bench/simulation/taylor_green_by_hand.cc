#include "tools/bench/simulation/taylor_green_by_hand.h"

#include <fftw3-mpi.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <tuple>

namespace shardtensor::tools {
namespace {

// This stage only prepares the first transforms.
constexpr int kSetUp = -1;

fftw_complex* as_complex(double* values) { return reinterpret_cast<fftw_complex*>(values); }

}  // namespace

TaylorGreenByHand::TaylorGreenByHand(ptrdiff_t side, double viscosity)
    : n_(side),
      modes_(side / 2 + 1),
      viscosity_(viscosity),
      room_(2 * fftw_mpi_local_size_3d_transposed(n_, n_, modes_, MPI_COMM_WORLD, &planes_,
                                                  &first_plane_, &spectral_planes_,
                                                  &first_spectral_plane_)),
      start_(make_field()),
      stage_(make_field()),
      sum_(make_field()),
      velocity_(make_field()),
      curl_(make_field()),
      spare_(make_field()),
      forward_(nullptr, fftw_destroy_plan),
      backward_(nullptr, fftw_destroy_plan) {
  fftw_mpi_init();
  // Plans in place were no faster.
  double* a = curl_[0].get();
  double* b = spare_[0].get();
  constexpr unsigned kFlags = FFTW_MEASURE | FFTW_DESTROY_INPUT;
  forward_.reset(fftw_mpi_plan_dft_r2c_3d(n_, n_, n_, a, as_complex(b), MPI_COMM_WORLD,
                                          kFlags | FFTW_MPI_TRANSPOSED_OUT));
  backward_.reset(fftw_mpi_plan_dft_c2r_3d(n_, n_, n_, as_complex(a), b, MPI_COMM_WORLD,
                                           kFlags | FFTW_MPI_TRANSPOSED_IN));
  const double spacing = 2 * std::numbers::pi / static_cast<double>(n_);
  for (ptrdiff_t row = 0; row < planes_ * n_; ++row) {
    const ptrdiff_t plane = first_plane_ + row / n_;
    const double x = spacing * static_cast<double>(plane);
    const double y = spacing * static_cast<double>(row % n_);
    for (ptrdiff_t k = 0; k < n_; ++k) {
      const double along_z = std::cos(spacing * static_cast<double>(k));
      start_[0][2 * modes_ * row + k] = std::sin(x) * std::cos(y) * along_z;
      start_[1][2 * modes_ * row + k] = -std::cos(x) * std::sin(y) * along_z;
    }
  }
  to_spectra(start_);
  finish_stage<kSetUp>(0);
}

TaylorGreenByHand::Field TaylorGreenByHand::make_field() const {
  Field field;
  for (int component = 0; component < 3; ++component) {
    field.emplace_back(fftw_alloc_real(room_), fftw_free);
    std::fill_n(field.back().get(), room_, 0);
  }
  return field;
}

void TaylorGreenByHand::to_grid(Field& field) {
  for (Array& array : field) {
    fftw_mpi_execute_dft_c2r(backward_.get(), as_complex(array.get()), spare_[0].get());
    std::swap(array, spare_[0]);
  }
}

void TaylorGreenByHand::to_spectra(Field& field) {
  for (Array& array : field) {
    fftw_mpi_execute_dft_r2c(forward_.get(), array.get(), as_complex(spare_[0].get()));
    std::swap(array, spare_[0]);
  }
}

// The product replaces the curl. The padding of the rows goes along, which keeps it one loop.
void TaylorGreenByHand::cross_on_grid() {
  const std::array u = {velocity_[0].get(), velocity_[1].get(), velocity_[2].get()};
  const std::array w = {curl_[0].get(), curl_[1].get(), curl_[2].get()};
  const ptrdiff_t count = planes_ * n_ * 2 * modes_;
#pragma omp simd
  for (ptrdiff_t i = 0; i < count; ++i) {
    const double x = u[1][i] * w[2][i] - u[2][i] * w[1][i];
    const double y = u[2][i] * w[0][i] - u[0][i] * w[2][i];
    const double z = u[0][i] * w[1][i] - u[1][i] * w[0][i];
    w[0][i] = x;
    w[1][i] = y;
    w[2][i] = z;
  }
}

// Every factor but the curl's i is real, so the loop treats the two parts of a mode alike.
template <int kStage>
void TaylorGreenByHand::finish_stage(double dt) {
  using Pair [[gnu::vector_size(16), gnu::may_alias]] = double;
  const auto pairs_of = [](const Field& field) {
    const auto at = [&](int c) { return reinterpret_cast<Pair*>(field[c].get()); };
    struct Pointers {
      Pair* of[3];
    };
    return Pointers{{at(0), at(1), at(2)}};
  };
  const auto start = pairs_of(start_);
  const auto stage = pairs_of(stage_);
  const auto sum = pairs_of(sum_);
  const auto velocity = pairs_of(velocity_);
  const auto curl = pairs_of(curl_);
  const auto [n, modes, viscosity] = std::tuple(n_, modes_, viscosity_);
  const auto wavenumber = [n = n](ptrdiff_t i) {
    return static_cast<double>(2 * i < n ? i : i - n);
  };
  const double cut_off = static_cast<double>(n) / 3;
  const double scale = 1 / static_cast<double>(n * n * n);
  const double weight = dt / (kStage == 0 || kStage == 3 ? 6 : 3);
  const double reach = kStage == 2 ? dt : dt / 2;
  for (ptrdiff_t row = 0; row < spectral_planes_ * n; ++row) {
    double k[3] = {wavenumber(row % n), wavenumber(first_spectral_plane_ + row / n), 0};
    const double kept = std::max(std::abs(k[0]), std::abs(k[1])) < cut_off ? cut_off : 0;
    for (ptrdiff_t i = row * modes; i < (row + 1) * modes; ++i, ++k[2]) {
      const double k2 = k[0] * k[0] + k[1] * k[1] + k[2] * k[2];
      Pair force[3] = {};
      if (kStage != kSetUp && k[2] < kept) {
        for (int c = 0; c < 3; ++c) force[c] = curl.of[c][i];
        const Pair pressure =
            (k[0] * force[0] + k[1] * force[1] + k[2] * force[2]) / std::max(k2, 1.0);
        for (int c = 0; c < 3; ++c) force[c] -= k[c] * pressure;
      }
      Pair next[3];
      for (int c = 0; c < 3; ++c) {
        const Pair slope = force[c] - viscosity * k2 * (kStage <= 0 ? start : stage).of[c][i];
        const Pair total = (kStage <= 0 ? start : sum).of[c][i] + weight * slope;
        if (kStage == kSetUp || kStage == 3) {
          next[c] = start.of[c][i] = total;
        } else {
          sum.of[c][i] = total;
          next[c] = stage.of[c][i] = start.of[c][i] + reach * slope;
        }
        next[c] *= scale;
      }
      for (int c = 0; c < 3; ++c) {
        const Pair turn = k[(c + 1) % 3] * next[(c + 2) % 3] - k[(c + 2) % 3] * next[(c + 1) % 3];
        velocity.of[c][i] = next[c];
        curl.of[c][i] = Pair{-turn[1], turn[0]};
      }
    }
  }
}

void TaylorGreenByHand::advance(double dt) {
  for (const auto finish :
       {&TaylorGreenByHand::finish_stage<0>, &TaylorGreenByHand::finish_stage<1>,
        &TaylorGreenByHand::finish_stage<2>, &TaylorGreenByHand::finish_stage<3>}) {
    to_grid(velocity_);
    to_grid(curl_);
    cross_on_grid();
    to_spectra(curl_);
    (this->*finish)(dt);
  }
}

// By Parseval's theorem. A mode that also stands for its negative counts twice.
double TaylorGreenByHand::energy() const {
  long double own = 0;
  for (const Array& array : velocity_) {
    for (ptrdiff_t i = 0; i < 2 * spectral_planes_ * n_ * modes_; ++i) {
      const ptrdiff_t mode = i / 2 % modes_;
      own += (mode == 0 || 2 * mode == n_ ? 0.5 : 1) * array[i] * array[i];
    }
  }
  auto total = static_cast<double>(own);
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return total;
}

}  // namespace shardtensor::tools
