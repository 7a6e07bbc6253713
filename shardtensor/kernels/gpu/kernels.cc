#include "shardtensor/kernels/gpu/kernels.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "shardtensor/base/gpu/driver.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/kernels/portable/work.h"

namespace shardtensor::internal::gpu {
namespace {

using cuda::KernelArgs;
using cuda::WorkKernel;

// `kEnoughItems` threads fill a large GPU. Fewer than `kTermsPerItem` terms are not worth a thread.
constexpr int64_t kEnoughJobs = 1 << 18;
constexpr int64_t kTermsPerJob = 64;

// Makes arguments with one work item for each position of the operands, which have one shape.
KernelArgs work_over(WorkKernel kernel, std::span<const Region> sides, int leader = 0) {
  KernelArgs work = {};
  work.kernel = kernel;
  work.jobs = joint_loops(sides, leader);
  work.job_count = sides[0].shape.numel();
  for (size_t side = 0; side < sides.size(); ++side) {
    work.dtypes[side] = sides[side].dtype;
    if (!sides[side].device.is_cpu()) {
      work.data[side] = sides[side].data;
    } else if (sides[side].data != nullptr) {
      std::memcpy(work.values[side], sides[side].data, item_size(sides[side].dtype));
    }
  }
  return work;
}

void launch(const KernelArgs& work, Device device) {
  cuda::driver().launch(work,
                        static_cast<uint32_t>(ceil_div(work.job_count, cuda::kThreadsPerBlock)),
                        current_stream(device));
}

// Returns an operand with no memory, for a kernel that needs only its offsets.
Region counter(const Shape& shape, const Shape& steps) {
  return {nullptr, DType::kInt64, shape, steps};
}

Region with_shape(Region region, const Shape& shape) {
  region.shape = shape;
  return region;
}

// Returns `region` with the given shape, and a stride of 0 along `dim`.
Region held_along(Region region, int dim, const Shape& shape) {
  region.strides[dim] = 0;
  return with_shape(region, shape);
}

// Views a list as an operand that has one entry of `width` integers for each index along `dim`.
Region list_along(const Tensor& list, int dim, const Shape& shape, int64_t width) {
  Region region = with_shape(list.region(), shape);
  region.strides =
      with_extent(Shape::filled(shape.size(), 0), dim, width * item_size(list.dtype()));
  return region;
}

Tensor uploaded(std::span<const int64_t> values, Device device) {
  return borrow(const_cast<int64_t*>(values.data()), {values.size()}).to(device);
}

void set_line(KernelArgs& work, const Tensor& out, const Tensor& in, int dim) {
  work.terms.loops[0] = {out.shape()[dim], {out.region().strides[dim], in.region().strides[dim]}};
}

WorkKernel kernel_for(DType working) {
  switch (kind_of(working)) {
    case Kind::kUnsigned:
      return WorkKernel::kApplyUnsigned;
    case Kind::kFloat:
      return working == DType::kFloat32 ? WorkKernel::kApplyFloat32 : WorkKernel::kApplyFloat64;
    case Kind::kComplex:
      return WorkKernel::kApplyComplex;
    default:
      return WorkKernel::kApplySigned;
  }
}

}  // namespace

void apply(Function function, DType working, std::span<const Region> sides) {
  // Bools are computed as the integers 0 and 1.
  if (working == DType::kBool && function == Function::kInvert) {
    const bool no = false;
    const Region operand = expanded(compact_region(&no, working, {}), sides[0].shape);
    return apply(Function::kEqual, working, std::array{sides[0], sides[1], operand});
  }
  KernelArgs work = work_over(kernel_for(working), sides);
  work.function = working == DType::kBool && function == Function::kAdd ? Function::kOr : function;
  launch(work, sides[0].device);
}

void fill_indices(const Tensor& out, int64_t first, const Shape& steps) {
  KernelArgs work =
      work_over(WorkKernel::kIndices, std::array{out.region(), counter(out.shape(), steps)});
  std::memcpy(work.values[1], &first, sizeof first);
  launch(work, out.device());
}

// Each pass leaves a few partial results, or lanes, per total. The order of the terms depends on
// shapes and strides alone.
void reduce_into(ReduceOp op, const Tensor& totals, const Tensor& terms) {
  const int64_t count = terms.numel() / totals.numel();
  const int64_t lanes =
      std::clamp<int64_t>(kEnoughJobs / totals.numel(), 1, ceil_div(count, kTermsPerJob));
  Region reduced = terms.region();
  Region kept = with_shape(terms.region(), {});
  kept.strides = {};
  for (int dim = 0; dim < terms.ndim(); ++dim) {
    if (totals.shape()[dim] == 1) continue;
    reduced.shape[dim] = 1;
    kept.shape.push_back(totals.shape()[dim]);
    kept.strides.push_back(reduced.strides[dim]);
  }
  const JointLoops term_loops = joint_loops(std::array{reduced, reduced}, 1);
  const Tensor partial =
      Tensor::empty(with_dim(kept.shape, 0, lanes), totals.dtype(), totals.device());
  const Shape& shape = partial.shape();
  // Lanes take the place of the innermost terms, so that neighbouring threads read neighbouring
  // memory.
  kept.shape = shape;
  kept.strides = with_dim(kept.strides, 0, 0);
  Region order = kept;
  order.strides[0] = term_loops.count > 0 ? term_loops.loops[0].steps[1] : 0;
  const Region lane = counter(shape, with_extent(Shape::filled(shape.size(), 0), 0, 1));
  KernelArgs work =
      work_over(WorkKernel::kReduce, std::array{partial.region(), kept, lane, order}, 3);
  work.op = op;
  work.terms = term_loops;
  work.term_count = count;
  work.lanes = lanes;
  std::memcpy(work.values[0], identity(op, totals.dtype()).data(), sizeof work.values[0]);
  launch(work, totals.device());

  const Tensor alike = reshaped(totals, with_extent(shape, 0, 1));
  lanes == 1 ? combine(op, alike.region(), partial.region()) : reduce_into(op, alike, partial);
}

// If there are few lines, each is cut into blocks, which start from the scan of the blocks' totals.
void scan(const Tensor& out, const Tensor& terms, int dim, const Tensor& start) {
  const int64_t length = out.shape()[dim];
  if (start.numel() >= kEnoughJobs || length <= 2 * kTermsPerJob || out.ndim() == kMaxDims) {
    const Shape& lines = start.shape();
    KernelArgs work =
        work_over(WorkKernel::kScan, std::array{with_shape(out.region(), lines),
                                                with_shape(terms.region(), lines), start.region()});
    set_line(work, out, terms, dim);
    return launch(work, out.device());
  }
  const int64_t blocks = (length - 1) / kTermsPerJob;
  const int64_t body = blocks * kTermsPerJob;
  const auto blocks_of = [&](const Tensor& tensor) {
    return unflattened(tensor.slice(dim, 0, body), dim, kTermsPerJob);
  };
  const Shape shape = with_extent(out.shape(), dim, blocks + 1);
  const Tensor totals = Tensor::zeros(shape, start.dtype(), out.device());
  reduce_into(ReduceOp::kSum, unsqueezed(totals.slice(dim, 1, blocks + 1), dim + 1),
              blocks_of(terms));
  const Tensor starts = Tensor::empty(shape, start.dtype(), out.device());
  scan(starts, totals, dim, start);
  scan(blocks_of(out), blocks_of(terms), dim + 1,
       unsqueezed(starts.slice(dim, 0, blocks), dim + 1));
  scan(out.slice(dim, body, length), terms.slice(dim, body, length), dim,
       starts.slice(dim, blocks, blocks + 1));
}

void take_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  const Tensor list = uploaded(rows, out.device());
  KernelArgs work = work_over(
      WorkKernel::kTake, std::array{out.region(), held_along(source.region(), dim, out.shape()),
                                    list_along(list, dim, out.shape(), 1)});
  set_line(work, out, source, dim);
  launch(work, out.device());
}

// One thread adds all the terms of an element, in the CPU's order, so there are no atomics.
void add_rows(const Tensor& out, const Tensor& source, int dim, std::span<const int64_t> rows) {
  std::vector<int64_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t index) { return rows[index]; });
  std::vector<int64_t> groups;
  for (int64_t entry = 0; entry < std::ssize(order); ++entry) {
    const int64_t row = rows[order[entry]];
    if (entry == 0 || row != rows[order[entry - 1]])
      groups.insert(groups.end(), {row, entry, entry});
    ++groups.back();
  }
  const Tensor group_list = uploaded(groups, out.device());
  const Tensor order_list = uploaded(order, out.device());
  const Shape shape = with_extent(out.shape(), dim, std::ssize(groups) / 3);
  KernelArgs work = work_over(
      WorkKernel::kAddRows,
      std::array{held_along(out.region(), dim, shape), held_along(source.region(), dim, shape),
                 list_along(group_list, dim, shape, 3), list_along(order_list, dim, shape, 0)});
  set_line(work, out, source, dim);
  launch(work, out.device());
}

void launch(const Jobs& jobs, Device device) {
  if (jobs.count == 0) return;
  cuda::driver().launch(jobs, static_cast<uint32_t>(ceil_div(jobs.count, cuda::kThreadsPerBlock)),
                        current_stream(device));
}

// cuFFT gets compact lines, and the copies that make them also convert and scale.
void transform(TransformKind kind, const Tensor& out, const Tensor& in, int dim, double scale) {
  const DType real = real_dtype(out.dtype());
  const DType complex = real == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
  const Tensor input =
      in.transpose(dim, -1).astype(kind == TransformKind::kFromReal ? real : complex);
  const Tensor target = out.transpose(dim, -1);
  const Tensor output = Tensor::empty(target.shape(), out.dtype(), out.device());
  const int64_t n = (kind == TransformKind::kToReal ? out : in).shape()[dim];
  if (kind == TransformKind::kToReal) {
    // NumPy and FFTW ignore these imaginary parts, whereas they would make cuFFT's result
    // undefined.
    part_of(input, true).select(-1, 0).fill(0);
    if (n % 2 == 0) part_of(input, true).select(-1, n / 2).fill(0);
  }
  if (n == 1) {
    cast(output.region(), input.region());
  } else {
    cuda::driver().transform({kind, real == DType::kFloat64, n, out.numel() / out.shape()[dim],
                              input.region().data, output.region().data},
                             current_stream(out.device()));
  }
  if (scale == 1) return cast(target.region(), output.region());
  const Region factor = expanded(compact_region(&scale, DType::kFloat64, {}), target.shape());
  apply(Function::kMultiply, out.dtype(), std::array{target.region(), output.region(), factor});
}

}  // namespace shardtensor::internal::gpu
