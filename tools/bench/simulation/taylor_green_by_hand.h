#pragma once

#include <cstddef>
#include <memory>
#include <vector>

struct fftw_plan_s;

namespace shardtensor::tools {

/// This is the step of examples/taylor_green on FFTW-MPI's slabs over MPI_COMM_WORLD. Its plans are
/// measured, its spectra stay transposed, and each stage has one loop in space and one over the
/// spectra.
class TaylorGreenByHand {
 public:
  TaylorGreenByHand(ptrdiff_t side, double viscosity);

  void advance(double dt);
  double energy() const;

 private:
  using Array = std::unique_ptr<double[], void (*)(void*)>;
  using Field = std::vector<Array>;
  using Plan = std::unique_ptr<fftw_plan_s, void (*)(fftw_plan_s*)>;

  Field make_field() const;
  void to_grid(Field& field);
  void to_spectra(Field& field);
  void cross_on_grid();
  template <int kStage>
  void finish_stage(double dt);

  ptrdiff_t n_;
  ptrdiff_t modes_;
  double viscosity_;
  // These give the rank's planes of x in space, and of y in the spectra.
  ptrdiff_t planes_ = 0;
  ptrdiff_t first_plane_ = 0;
  ptrdiff_t spectral_planes_ = 0;
  ptrdiff_t first_spectral_plane_ = 0;
  ptrdiff_t room_;
  // These are the spectra at the start of the step, those of the stage, and the running sum.
  Field start_;
  Field stage_;
  Field sum_;
  // Between stages, these are the spectra that the next one transforms, divided by the size.
  Field velocity_;
  Field curl_;
  Field spare_;
  Plan forward_;
  Plan backward_;
};

}  // namespace shardtensor::tools
