#include "examples/common/picture.h"

#include <absl/strings/str_format.h>
#include <png.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "shardtensor/base/error.h"
#include "shardtensor/tensor/npy.h"

namespace examples {
namespace {

using Color = std::array<uint8_t, 3>;

Color heat_color(double level) {
  constexpr std::array<Color, 5> kStops = {
      {{0, 0, 10}, {80, 20, 110}, {190, 50, 80}, {250, 140, 10}, {255, 255, 170}}};
  const double position = level * (kStops.size() - 1);
  const size_t stop = std::min(static_cast<size_t>(position), kStops.size() - 2);
  Color color = {};
  for (size_t channel = 0; channel < color.size(); ++channel) {
    color[channel] = static_cast<uint8_t>(std::lerp(
        kStops[stop][channel], kStops[stop + 1][channel], position - static_cast<double>(stop)));
  }
  return color;
}

}  // namespace

void save_png(const std::string& path, const shardtensor::Tensor& field) {
  // The values are halved, so that the difference between the highest and the lowest cannot
  // overflow.
  std::vector<double> values = field.to_vector<double>();
  double low = std::numeric_limits<double>::max();
  double high = -low;
  for (double& value : values) {
    value /= 2;
    if (!std::isfinite(value)) continue;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  std::vector<Color> pixels(values.size());
  std::ranges::transform(values, pixels.begin(), [&](double value) {
    if (!std::isfinite(value)) return Color{0, 255, 0};
    return heat_color(high > low ? (value - low) / (high - low) : 0.5);
  });

  png_image image = {};
  image.version = PNG_IMAGE_VERSION;
  image.format = PNG_FORMAT_RGB;
  image.height = static_cast<png_uint_32>(field.shape()[0]);
  image.width = static_cast<png_uint_32>(field.shape()[1]);
  if (png_image_write_to_file(&image, path.c_str(), 0, pixels.data(), 0, nullptr) == 0) {
    throw shardtensor::Error(shardtensor::ErrorCode::kIo,
                             "save_png: cannot write \"" + path + "\": " + image.message);
  }
}

void save_with_picture(const std::string& path, const shardtensor::ShardTensor& field,
                       const shardtensor::ShardTensor& picture) {
  const std::string picture_path =
      path.substr(0, path.size() - (path.ends_with(".npy") ? 4 : 0)) + ".png";
  const shardtensor::Tensor values = field.gather(/*dst=*/0);
  const shardtensor::Tensor pixels = picture.gather(/*dst=*/0);
  const shardtensor::World& world = field.mesh().world();
  world.agree([&] {
    if (world.rank() != 0) return;
    shardtensor::save_npy(path, values.to(shardtensor::Device::cpu()));
    save_png(picture_path, pixels.to(shardtensor::Device::cpu()));
    absl::PrintF("wrote %s and %s\n", path, picture_path);
  });
}

}  // namespace examples
