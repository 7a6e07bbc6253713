// This file defines the operators on diagonals and triangles.

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/local_primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// Describes a diagonal, whose element i is at (row + i, column + i) of two dimensions.
class Diagonal {
 public:
  Diagonal(const Shape& shape, int64_t offset, int dim0, int dim1)
      : dims_{dim0, dim1},
        starts_{-std::clamp<int64_t>(offset, -shape[dim0], 0),
                std::clamp<int64_t>(offset, 0, shape[dim1])},
        length_(std::min(shape[dim0] - starts_[0], shape[dim1] - starts_[1])) {}

  uint64_t hash() const { return hash_of("Diagonal", dims_, starts_); }

  // Returns the diagonal's spec. It is cut as one of the two dimensions is, and the axes of the
  // other get `elsewhere`.
  ShardSpec spec_in(const ShardSpec& matrices, Placement elsewhere) const {
    SpecBuilder builder(matrices);
    const int side = builder.pieces(dims_[1]) > builder.pieces(dims_[0]) ? 1 : 0;
    const int dim = dims_[side];
    const CutPoints points = matrices.layout().cut_points(dim);
    for (size_t piece = 0; piece < builder.lengths[dim].size(); ++piece) {
      builder.lengths[dim][piece] =
          index_at(side, points[piece + 1]) - index_at(side, points[piece]);
    }
    builder.shape[dim] = length_;
    std::vector<int> order = builder.dims_but(dim);
    std::erase(order, dims_[1 - side]);
    order.push_back(dim);
    return builder.unshard(dims_[1 - side], elsewhere).rearrange(order).spec();
  }

  // Returns the elements that this rank holds, in its part of the `matrices` and of the `diagonal`.
  std::array<Tensor, 2> parts_of(const ShardTensor& matrices, const ShardTensor& diagonal) const {
    const Box box = matrices.local_box();
    const Tensor& local = matrices.local();
    int64_t first = 0;
    int64_t stop = length_;
    for (const int side : {0, 1}) {
      first = std::max(first, index_at(side, box.offset[dims_[side]]));
      stop = std::min(stop, index_at(side, box.offset[dims_[side]] + box.shape[dims_[side]]));
    }
    const int64_t origin = diagonal.local_box().offset[diagonal.ndim() - 1];
    const Tensor run = diagonal.local().slice(-1, first - origin, std::max(first, stop) - origin);
    if (run.numel() == 0) return {run, run};
    Shape strides = without_dim(without_dim(local.strides(), std::max(dims_[0], dims_[1])),
                                std::min(dims_[0], dims_[1]));
    strides.push_back(local.strides()[dims_[0]] + local.strides()[dims_[1]]);
    int64_t offset = local.storage_offset();
    for (const int side : {0, 1})
      offset += (starts_[side] + first - box.offset[dims_[side]]) * local.strides()[dims_[side]];
    return {local.restrided(local.dtype(), run.shape(), strides, offset), run};
  }

 private:
  int64_t index_at(int side, int64_t position) const {
    return std::clamp<int64_t>(position - starts_[side], 0, length_);
  }

  std::array<int, 2> dims_;
  std::array<int64_t, 2> starts_;
  int64_t length_;
};

// This primitive takes a diagonal out of matrices under `spec`, or with `is_embedding` puts one
// into zeros.
class CopyDiagonal final : public LinearPrimitive {
 public:
  CopyDiagonal(const Diagonal& line, ShardSpec spec, bool is_embedding)
      : line_(line), spec_(std::move(spec)), is_embedding_(is_embedding) {}

  uint64_t hash() const override { return hash_of("CopyDiagonal", line_, is_embedding_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor source =
        reshard_if_needed(inputs[0], is_embedding_ ? line_.spec_in(spec_, Replicate()) : spec_);
    const ShardTensor result =
        zeros(is_embedding_ ? spec_ : line_.spec_in(spec_, Partial()), source.dtype());
    if (!spec_.mesh().is_member()) return {result};
    const auto [in_matrices, in_diagonal] =
        is_embedding_ ? line_.parts_of(result, source) : line_.parts_of(source, result);
    is_embedding_ ? in_matrices.copy_from(in_diagonal) : in_diagonal.copy_from(in_matrices);
    return {result};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(CopyDiagonal(line_, spec_, !is_embedding_), context.gradient())};
  }

 private:
  Diagonal line_;
  ShardSpec spec_;
  bool is_embedding_;
};

class Triangle final : public LocalPrimitive {
 public:
  Triangle(int64_t offset, bool is_lower) : offset_(offset), is_lower_(is_lower) {}

  uint64_t hash() const override { return hash_of("Triangle", offset_, is_lower_); }

  ShardingRule sharding_rule(Inputs /*inputs*/) const override {
    return ShardingRule({"..."}, "...").linear_in_all();
  }

  Tensor run_local(Parts parts, const LocalResult& result) const override {
    const Box box = result.spec.local_box();
    const int row = box.shape.size() - 2;
    const Device device = parts[0].device();
    const Tensor rows = indices({box.shape[row], 1}, box.offset[row] + offset_, {1, 0}, device);
    const Tensor columns = indices({box.shape[row + 1]}, box.offset[row + 1], {1}, device);
    const Tensor is_kept = applied(Function::kLessEqual, DType::kInt64,
                                   {is_lower_ ? columns : rows, is_lower_ ? rows : columns});
    return applied(Function::kWhere, result.dtype, {is_kept, parts[0], 0});
  }

  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(*this, context.gradient())};
  }
  Tensors jvp(const ForwardContext& context) const override {
    return {dispatch(*this, context.tangent())};
  }

 private:
  int64_t offset_;
  bool is_lower_;
};

ShardTensor triangle(const char* name, const ShardTensor& x, int64_t offset, bool is_lower) {
  const OperatorCall call(name, x);
  if (x.ndim() < 2) throw_invalid_argument("it needs 2 dimensions or more");
  const int row = x.ndim() - 2;
  return dispatch(Triangle(std::clamp(offset, -x.shape()[row], x.shape()[row + 1]), is_lower), x);
}

}  // namespace

ShardTensor diagonal(const ShardTensor& x, int64_t offset, int dim0, int dim1) {
  const OperatorCall call("diagonal", x);
  const std::vector<int> dims = checked_dims({dim0, dim1}, x.ndim());
  const Diagonal line(x.shape(), offset, dims[0], dims[1]);
  return call.in_place_of_view(
      dispatch(CopyDiagonal(line, resolved_spec(x), /*is_embedding=*/false), x));
}

ShardTensor tril(const ShardTensor& x, int64_t offset) {
  return triangle("tril", x, offset, /*is_lower=*/true);
}

ShardTensor triu(const ShardTensor& x, int64_t offset) {
  return triangle("triu", x, offset, /*is_lower=*/false);
}

}  // namespace shardtensor
