#include "shardtensor/core/printing.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/tensor/array_text.h"
#include "shardtensor/tensor/element_texts.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr const char* kArrayToString = "array2string";

// Says which elements of a tensor are shown.
class ShownElements {
 public:
  ShownElements(const Shape& shape, const PrintOptions& options) : whole_(shape), shown_(shape) {
    if (options.precision < 0 || options.edge_items < 1 || options.line_width < 1) {
      fail_argument(
          "%s: got a precision of %d, %d edge items and a line width of %d; give a precision of at "
          "least 0, and at least 1 for the others",
          kArrayToString, options.precision, options.edge_items, options.line_width);
    }
    if (shape.numel() <= options.threshold) return;
    for (int64_t& extent : shown_) {
      if (extent - options.edge_items > options.edge_items) extent = 2 * options.edge_items;
    }
  }

  const Shape& shape() const { return shown_; }

  // Returns how many of the indices before `index` along `dim` are shown.
  int64_t count_before(int dim, int64_t index) const {
    const int64_t leading = shown_[dim] / 2;
    return index - std::clamp<int64_t>(index - leading, 0, whole_[dim] - shown_[dim]);
  }

  // Copies what is shown of `part`, which starts at `origin` in the whole, into a new tensor.
  Tensor copied_from(const Tensor& part, const Shape& origin) const {
    Shape shape = part.shape();
    for (int dim = 0; dim < shape.size(); ++dim)
      shape[dim] = count_before(dim, origin[dim] + shape[dim]) - count_before(dim, origin[dim]);
    const Tensor shown = Tensor::empty(shape, part.dtype(), part.device());
    copy_corners(shown, part, origin, 0);
    return shown;
  }

 private:
  void copy_corners(const Tensor& to, const Tensor& from, const Shape& origin, int dim) const {
    if (to.numel() == 0) return;
    if (to.shape() == from.shape()) return to.copy_from(from);
    const int64_t kept = to.shape()[dim];
    const int64_t length = from.shape()[dim];
    const int64_t leading =
        kept == length ? kept : std::clamp<int64_t>(shown_[dim] / 2 - origin[dim], 0, kept);
    copy_corners(to.slice(dim, 0, leading), from.slice(dim, 0, leading), origin, dim + 1);
    copy_corners(to.slice(dim, leading, kept), from.slice(dim, length - (kept - leading), length),
                 origin, dim + 1);
  }

  Shape whole_;
  Shape shown_;
};

// Returns the shown elements as a tensor with the same placements, without communicating.
ShardTensor shown_part_of(const ShardTensor& tensor, const ShownElements& shown) {
  std::vector<std::vector<int64_t>> cuts = tensor.spec().cuts().lengths();
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    int64_t end = 0;
    for (int64_t& length : cuts[dim]) {
      const int64_t begin = std::exchange(end, end + length);
      length = shown.count_before(dim, end) - shown.count_before(dim, begin);
    }
  }
  const TensorState& state = tensor.state(kArrayToString);
  state.complete();
  return with_lineage(wrap(ShardSpec(tensor.mesh(), shown.shape(), tensor.placements(), cuts),
                           shown.copied_from(state.local, tensor.local_box().offset)),
                      hash_of("array2string", lineage_of(tensor), shown.shape()));
}

std::string text_of_shown(const Tensor& shown, const Shape& whole, const PrintOptions& options) {
  return lay_out_array(
      element_texts(shown.to(Device::cpu()), options.precision, options.suppress_small),
      shown.shape(), whole, options.line_width);
}

}  // namespace
}  // namespace internal

std::string array2string(const Tensor& tensor, const PrintOptions& options) {
  if (!tensor.defined()) return to_string(tensor);
  const internal::ShownElements shown(tensor.shape(), options);
  return internal::text_of_shown(shown.copied_from(tensor, Shape::filled(tensor.ndim(), 0)),
                                 tensor.shape(), options);
}

std::string array2string(const ShardTensor& tensor, const PrintOptions& options) {
  if (!tensor.defined()) return to_string(tensor);
  const internal::ShownElements shown(tensor.shape(), options);
  if (!tensor.mesh().is_member()) return to_string(tensor);
  const internal::OperatorCall call(internal::kArrayToString, tensor);
  return internal::text_of_shown(internal::shown_part_of(tensor, shown).full_tensor(),
                                 tensor.shape(), options);
}

}  // namespace shardtensor
