#include "examples/heat/field.h"

#include <unistd.h>

#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "examples/common/picture.h"

namespace heat {
namespace {

namespace st = shardtensor;

// A wave has the value amplitude * cos(2 pi ky y / size + phase) * cos(2 pi kx x / size).
struct Wave {
  int ky;
  int kx;
  double amplitude;
  double phase;
};

constexpr std::array<Wave, 5> kWaves = {
    {{0, 0, 1.0, 0.0}, {1, 1, 0.4, 0.0}, {2, 3, 0.3, 1.0}, {5, 2, 0.2, 2.0}, {17, 19, 0.1, 3.0}}};

}  // namespace

st::Tensor exact_field(int64_t size, int64_t steps) {
  if (size < 1) {
    throw st::Error(st::ErrorCode::kInvalidArgument,
                    "heat: got --size " + std::to_string(size) + "; use 1 or more");
  }
  st::Tensor field = st::Tensor::zeros({size, size}, st::DType::kFloat64);
  const double turn = 2 * std::numbers::pi / static_cast<double>(size);
  std::vector<double> along_x(size);
  for (const Wave& wave : kWaves) {
    const double decay =
        1 - kAlpha * (4 - 2 * std::cos(turn * wave.ky) - 2 * std::cos(turn * wave.kx));
    const double amplitude = wave.amplitude * std::pow(decay, steps);
    for (int64_t x = 0; x < size; ++x)
      along_x[x] = std::cos(turn * static_cast<double>(wave.kx * x));
    for (int64_t y = 0; y < size; ++y) {
      const double along_y =
          amplitude * std::cos(turn * static_cast<double>(wave.ky * y) + wave.phase);
      double* row = field.data<double>() + y * size;
      for (int64_t x = 0; x < size; ++x) row[x] += along_y * along_x[x];
    }
  }
  return field;
}

st::Tensor load_field(const std::string& path) {
  const st::Tensor field = st::load_npy(path);
  if (field.ndim() != 2 || field.numel() == 0 || field.dtype() == st::DType::kComplex64 ||
      field.dtype() == st::DType::kComplex128) {
    throw st::Error(st::ErrorCode::kInvalidArgument,
                    "heat: \"" + path + "\" holds " + to_string(field) +
                        "; pass a non-empty 2-D array of real numbers");
  }
  return field.astype(st::DType::kFloat64);
}

void check_output(const std::string& path) {
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  if (path.empty() || path.ends_with(".png") || access(folder.c_str(), W_OK) != 0) {
    throw st::Error(st::ErrorCode::kIo, "heat: cannot write the field to \"" + path +
                                            "\"; name a .npy file in a writable folder");
  }
}

std::string save_field(const std::string& path, const st::Tensor& field) {
  st::save_npy(path, field);
  std::string picture = path.substr(0, path.size() - (path.ends_with(".npy") ? 4 : 0)) + ".png";
  examples::save_png(picture, field);
  return picture;
}

}  // namespace heat
