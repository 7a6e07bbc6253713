// This file defines the operators that share storage, and those that copy such a view.

#include <absl/strings/str_join.h>

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

ShardTensor rearranged(const ShardTensor& x, const std::vector<int>& dims) {
  return apply_view(x, View(x.shape()).rearrange(dims));
}

View slice_of(const Shape& shape, int dim, int64_t start, int64_t stop, int64_t step = 1) {
  const auto clamped = [&](int64_t bound) {
    return std::clamp<int64_t>(bound < 0 ? bound + shape[dim] : bound, 0, shape[dim]);
  };
  return View(shape).narrow(dim, clamped(start),
                            ceil_div(std::max<int64_t>(clamped(stop) - clamped(start), 0), step),
                            step);
}

View inserting(const Shape& shape, int dim) {
  View view(shape);
  std::vector<int> dims = view.sources;
  dims.insert(dims.begin() + dim, SpecBuilder::kNew);
  return view.rearrange(dims);
}

// This primitive copies some slices of a tensor, which may overlap. With `drops_dim`, each has one
// index along `dim`, and loses that dimension.
class CopySlices final : public LinearPrimitive {
 public:
  CopySlices(std::vector<View> slices, int dim, bool drops_dim)
      : views_(std::move(slices)), dim_(dim), drops_dim_(drops_dim) {
    if (!drops_dim) return;
    for (View& view : views_) {
      std::vector<int> kept = view.sources;
      kept.erase(kept.begin() + dim);
      view.rearrange(kept);
    }
  }

  uint64_t hash() const override { return hash_of("CopySlices", views_); }
  std::span<const View> parts_taken() const override { return views_; }

  Tensors evaluate(Inputs inputs) const override {
    Tensors results;
    for (const View& view : views_) {
      const ShardTensor part = apply_view(inputs[0], view.window());
      results.push_back(drops_dim_ ? without_its_dim(part)
                                   : copy_as(part, part.spec(), part.dtype()));
    }
    return results;
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    Tensors results;
    for (const View& view : views_) {
      if (view.shape.numel() == 0) return refused(evaluator, "a tensor has no elements");
      const ShardTensor part = apply_view(inputs[0], view.window());
      results.push_back(evaluator.result(
          evaluator.graph().gather(evaluator.read(inputs[0]), view.map(),
                                   drops_dim_ ? spec_without_dim(part) : part.spec())));
    }
    return results;
  }

 private:
  ShardSpec spec_without_dim(const ShardTensor& part) const {
    SpecBuilder builder(resolved_spec(part));
    const std::optional<int> new_dim = builder.best_dim_to_shard(dim_, builder.dims_but(dim_));
    builder.unshard(dim_, new_dim ? Shard(*new_dim) : Replicate()).remove(dim_);
    return builder.shape.numel() == 1 ? replicated_spec(part.mesh(), builder.shape)
                                      : builder.spec();
  }

  ShardTensor without_its_dim(const ShardTensor& part) const {
    ShardTensor result = allocate(operation(), spec_without_dim(part), part.dtype());
    write(apply_view(result, inserting(result.shape(), dim_)), part);
    return result;
  }

  std::vector<View> views_;
  int dim_;
  bool drops_dim_;
};

std::vector<ShardTensor> copies_of(const OperatorCall& call, const ShardTensor& x, int dim,
                                   std::vector<View> slices, bool drops) {
  std::vector<ShardTensor> results;
  for (const ShardTensor& copy : dispatch_all(CopySlices(std::move(slices), dim, drops), {&x, 1}))
    results.push_back(call.in_place_of_view(copy));
  return results;
}

std::vector<ShardTensor> split_before(const OperatorCall& call, const ShardTensor& x,
                                      const std::vector<int64_t>& indices, int dim) {
  dim = checked_dim(dim, x.ndim());
  std::vector<View> slices;
  for (size_t part = 0; part <= indices.size(); ++part) {
    slices.push_back(slice_of(x.shape(), dim, part == 0 ? 0 : indices[part - 1],
                              part == indices.size() ? kEnd : indices[part]));
  }
  return copies_of(call, x, dim, slices, /*drops=*/false);
}

}  // namespace

ShardTensor slice(const ShardTensor& x, int dim, int64_t start, int64_t stop, int64_t step) {
  const OperatorCall call("slice", x);
  if (step < 1)
    throw_invalid_argument("the step is %d, and has to be 1 or more; flip reverses a dimension",
                           step);
  return apply_view(x, slice_of(x.shape(), checked_dim(dim, x.ndim()), start, stop, step));
}

ShardTensor transpose(const ShardTensor& x) {
  const OperatorCall call("transpose", x);
  std::vector<int> dims = checked_dims({}, x.ndim());
  std::ranges::reverse(dims);
  return rearranged(x, dims);
}

ShardTensor transpose(const ShardTensor& x, int dim0, int dim1) {
  const OperatorCall call("transpose", x);
  std::vector<int> dims = checked_dims({}, x.ndim());
  std::swap(dims[checked_dim(dim0, x.ndim())], dims[checked_dim(dim1, x.ndim())]);
  return rearranged(x, dims);
}

ShardTensor permute(const ShardTensor& x, const Dims& dims) {
  const OperatorCall call("permute", x);
  if (std::ssize(dims.listed()) != x.ndim())
    throw_invalid_argument("[%s] does not list each of the %d dimensions once",
                           absl::StrJoin(dims.listed(), ", "), x.ndim());
  return rearranged(x, checked_dims(dims, x.ndim()));
}

ShardTensor moveaxis(const ShardTensor& x, const Dims& source, const Dims& destination) {
  const OperatorCall call("moveaxis", x);
  const std::vector<int> moved = checked_dims(source, x.ndim());
  const std::vector<int> places = checked_dims(destination, x.ndim());
  if (moved.size() != places.size())
    throw_invalid_argument("there are %d sources and %d destinations; give as many of each",
                           moved.size(), places.size());
  std::vector<int> dims(x.ndim());
  int staying = 0;
  for (int place = 0; place < x.ndim(); ++place) {
    while (std::ranges::count(moved, staying) != 0) ++staying;
    const auto found = std::ranges::find(places, place);
    dims[place] = found != places.end() ? moved[found - places.begin()] : staying++;
  }
  return rearranged(x, dims);
}

ShardTensor squeeze(const ShardTensor& x, const Dims& dims) {
  const OperatorCall call("squeeze", x);
  std::vector<int> kept = checked_dims({}, x.ndim());
  for (const int dim : checked_dims(dims, x.ndim())) {
    if (x.shape()[dim] == 1) {
      std::erase(kept, dim);
    } else if (!dims.is_all()) {
      throw_invalid_argument("dimension %d has the extent %d, not 1", dim, x.shape()[dim]);
    }
  }
  return rearranged(x, kept);
}

ShardTensor unsqueeze(const ShardTensor& x, int dim) {
  const OperatorCall call("unsqueeze", x);
  if (x.ndim() == kMaxDims) throw_invalid_argument("a tensor has at most %d dimensions", kMaxDims);
  return apply_view(x, inserting(x.shape(), checked_dim(dim, x.ndim() + 1)));
}

ShardTensor select(const ShardTensor& x, int dim, int64_t index) {
  const OperatorCall call("select", x);
  dim = checked_dim(dim, x.ndim());
  const int64_t extent = x.shape()[dim];
  if (index < -extent || index >= extent)
    throw_invalid_argument("index %d is out of range for dimension %d, of extent %d", index, dim,
                           extent);
  return copies_of(call, x, dim,
                   {View(x.shape()).narrow(dim, index < 0 ? index + extent : index, 1)},
                   /*drops=*/true)[0];
}

std::vector<ShardTensor> unbind(const ShardTensor& x, int dim) {
  const OperatorCall call("unbind", x);
  dim = checked_dim(dim, x.ndim());
  std::vector<View> slices;
  slices.reserve(x.shape()[dim]);
  for (int64_t index = 0; index < x.shape()[dim]; ++index)
    slices.push_back(View(x.shape()).narrow(dim, index, 1));
  return copies_of(call, x, dim, slices, /*drops=*/true);
}

std::vector<ShardTensor> split(const ShardTensor& x, int64_t sections, int dim) {
  const OperatorCall call("split", x);
  const int64_t extent = x.shape()[checked_dim(dim, x.ndim())];
  if (sections < 1 || extent % sections != 0)
    throw_invalid_argument(
        "the extent %d is not %d equal sections, so list the indices to split at", extent,
        sections);
  std::vector<int64_t> indices;
  for (int64_t section = 1; section < sections; ++section)
    indices.push_back(section * (extent / sections));
  return split_before(call, x, indices, dim);
}

std::vector<ShardTensor> split(const ShardTensor& x, const std::vector<int64_t>& indices, int dim) {
  const OperatorCall call("split", x);
  return split_before(call, x, indices, dim);
}

ShardTensor broadcast_to(const ShardTensor& x, const Shape& shape) {
  const OperatorCall call("broadcast_to", x);
  if (!broadcasts_to(x.shape(), shape))
    throw_invalid_argument("the operand does not broadcast to %s", to_string(shape));
  SpecBuilder builder(resolved_spec(x));
  std::vector<int> dims = checked_dims({}, x.ndim());
  dims.insert(dims.begin(), shape.size() - x.ndim(), SpecBuilder::kNew);
  builder.rearrange(dims);
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (builder.shape[dim] != shape[dim]) builder.resize(dim, shape[dim]);
  }
  return call.in_place_of_view(copy_as(x, builder.spec(), x.dtype()));
}

}  // namespace shardtensor
