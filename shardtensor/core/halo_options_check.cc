#include "shardtensor/core/halo_options_check.h"

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

// Each repetition of a periodic or reflected edge adds a box to the plan, so their number is
// limited.
constexpr int64_t kMostLaps = 1024;

}  // namespace

HaloOptions checked_halo_options(const char* operation, HaloOptions options, const Shape& shape,
                                 DType dtype) {
  if (options.boundary.empty()) options.boundary.resize(shape.size());
  const bool has_all_widths = std::ssize(options.width) == shape.size();
  if (!has_all_widths || std::ssize(options.boundary) != shape.size()) {
    fail_argument(
        "%s: got %d %s for shape %s; give one per dimension, with width 0 where there is no "
        "halo",
        operation, has_all_widths ? options.boundary.size() : options.width.size(),
        has_all_widths ? "boundaries" : "widths", to_string(shape));
  }
  Shape padded = shape;
  const auto add_side = [&](int64_t width, Edge& edge, int dim) {
    if (width < 0 || __builtin_add_overflow(padded[dim], width, &padded[dim])) {
      fail_argument("%s: width %d on dimension %d %s; use a width of 0 or a few cells", operation,
                    width, dim, width < 0 ? "is negative" : "overflows 64 bits");
    }
    const bool repeats = edge.kind == Edge::Kind::kPeriodic || edge.kind == Edge::Kind::kReflect;
    if (repeats && shape[dim] > 1 && width / shape[dim] >= kMostLaps) {
      fail_argument(
          "%s: width %d would repeat the %d cells of dimension %d at least %d "
          "times; use a smaller width",
          operation, width, shape[dim], dim, kMostLaps);
    }
    edge.value = edge.value.to(dtype, operation);
  };
  for (int dim = 0; dim < shape.size(); ++dim) {
    add_side(options.width[dim].before, options.boundary[dim].before, dim);
    add_side(options.width[dim].after, options.boundary[dim].after, dim);
  }
  check_shape(operation, padded, item_size(dtype));
  return options;
}

}  // namespace shardtensor::internal
