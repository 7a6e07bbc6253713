#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// `shifts` has one entry per dimension, from 0 to its extent.
void write_rolled(const ShardTensor& target, const ShardTensor& x, const Shape& shifts,
                  int dim = 0) {
  while (dim < x.ndim() && shifts[dim] == 0) ++dim;
  if (dim == x.ndim()) return write(target, x);
  const int64_t shift = shifts[dim];
  const int64_t rest = x.shape()[dim] - shift;
  write_rolled(window(target, dim, shift, rest), window(x, dim, 0, rest), shifts, dim + 1);
  write_rolled(window(target, dim, 0, shift), window(x, dim, rest, shift), shifts, dim + 1);
}

// Rolls by `shift` places in row-major order through the dimensions up to `dim`. What wraps round
// one of them carries into the one before.
void write_rolled_flat(const ShardTensor& target, const ShardTensor& x, int64_t shift, int dim) {
  if (x.shape().numel() == 0) return;
  if (dim < 0 || shift == 0) return write(target, x);
  const int64_t extent = x.shape()[dim];
  const int64_t own = shift % extent;
  write_rolled_flat(window(target, dim, own, extent - own), window(x, dim, 0, extent - own),
                    shift / extent, dim - 1);
  write_rolled_flat(window(target, dim, 0, own), window(x, dim, extent - own, own),
                    shift / extent + 1, dim - 1);
}

class Roll final : public LinearPrimitive {
 public:
  // There is one shift per dimension, or with `is_flat` one through all the elements in row-major
  // order. Each is from 0 up to the extent that it runs along.
  Roll(const Shape& shifts, bool is_flat) : shifts_(shifts), is_flat_(is_flat) {}

  uint64_t hash() const override { return hash_of("Roll", shifts_, is_flat_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& x = inputs[0];
    const ShardTensor result = allocate(operation(), resolved_spec(x), x.dtype());
    is_flat_ ? write_rolled_flat(result, x, shifts_[0], x.ndim() - 1)
             : write_rolled(result, x, shifts_);
    return {result};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    const ShardTensor& x = inputs[0];
    if (is_flat_ && x.ndim() != 1) return refused(evaluator, "it was given no dimensions");
    IndexMap map = IndexMap::identity(x.shape());
    for (int dim = 0; dim < x.ndim(); ++dim) {
      const int64_t shift = shifts_[dim];
      const int64_t extent = x.shape()[dim];
      if (shift != 0) map.dims[dim].runs = {{0, shift, extent - shift, 1}, {shift, extent, 0, 1}};
    }
    return {
        evaluator.result(evaluator.graph().gather(evaluator.read(x), std::move(map), x.spec()))};
  }

  Tensors vjp(const BackwardContext& context) const override {
    Shape back = shifts_;
    for (int64_t& shift : back) shift = -shift;
    return {
        roll(context.gradient(), back, is_flat_ ? Dims() : Dims(checked_dims({}, back.size())))};
  }

 private:
  Shape shifts_;
  bool is_flat_;
};

ShardTensor rolled_by_halves(const char* name, const Operand& operand, const Dims& dims,
                             int direction) {
  const ShardTensor& x = only_tensor(name, operand);
  const OperatorCall call(name, x);
  const std::vector<int> listed = checked_dims(dims, x.ndim());
  Shape shifts;
  for (const int dim : listed) shifts.push_back(direction * (x.shape()[dim] / 2));
  return roll(x, shifts, listed);
}

}  // namespace

ShardTensor roll(const ShardTensor& x, const Shape& shifts, const Dims& dims) {
  const OperatorCall call("roll", x);
  const std::vector<int> listed = dims.is_all() ? std::vector{0} : dims.listed();
  if (shifts.size() != 1 && shifts.size() != std::ssize(listed))
    throw_invalid_argument("the shifts %s are neither one nor one per listed dimension",
                           to_string(shifts));
  if (dims.is_all()) {
    const int64_t count = std::max<int64_t>(x.shape().numel(), 1);
    return dispatch(Roll({(shifts[0] % count + count) % count}, /*is_flat=*/true), x);
  }
  Shape totals = Shape::filled(x.ndim(), 0);
  for (int index = 0; index < std::ssize(listed); ++index) {
    const int dim = checked_dim(listed[index], x.ndim());
    const int64_t extent = std::max<int64_t>(x.shape()[dim], 1);
    totals[dim] = (totals[dim] + shifts[shifts.size() == 1 ? 0 : index] % extent + extent) % extent;
  }
  return dispatch(Roll(totals, /*is_flat=*/false), x);
}

ShardTensor fftshift(const Operand& x, const Dims& dims) {
  return rolled_by_halves("fftshift", x, dims, 1);
}

ShardTensor ifftshift(const Operand& x, const Dims& dims) {
  return rolled_by_halves("ifftshift", x, dims, -1);
}

}  // namespace shardtensor
