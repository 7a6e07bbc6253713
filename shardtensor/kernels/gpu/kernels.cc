#include "shardtensor/kernels/gpu/kernels.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "shardtensor/base/gpu/driver.h"
#include "shardtensor/base/gpu/kernel.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/kernels/portable/grid_transfer.h"
#include "shardtensor/kernels/portable/strided_args.h"
#include "shardtensor/kernels/portable/surface_query.h"

namespace shardtensor::internal::gpu {
namespace {

using cuda::Kernel;
using cuda::StridedArgs;

// `kEnoughItems` threads fill a large GPU. Fewer than `kTermsPerItem` terms are not worth a thread.
constexpr int64_t kEnoughItems = 1 << 18;
constexpr int64_t kTermsPerItem = 64;

// Makes arguments with one work item for each position of the operands, which have one shape.
StridedArgs args_over(std::span<const Region> operands, int leader = 0) {
  StridedArgs args = {};
  args.items = loop_nest(operands, leader);
  args.item_count = operands[0].shape.numel();
  for (size_t operand = 0; operand < operands.size(); ++operand) {
    args.dtypes[operand] = operands[operand].dtype;
    if (!operands[operand].device.is_cpu()) {
      args.data[operand] = operands[operand].data;
    } else if (operands[operand].data != nullptr) {
      std::memcpy(args.values[operand], operands[operand].data, item_size(operands[operand].dtype));
    }
  }
  return args;
}

// Gives each work item a thread.
template <typename Args>
void launch_items(Kernel kernel, const Args& args, Device device) {
  cuda::launch(kernel, &args, ceil_div(args.item_count, cuda::kThreadsPerBlock), device);
}

// Returns an operand with no memory, for a kernel that needs only its offsets.
Region offsets_only(const Shape& shape, const Shape& steps) {
  return {nullptr, DType::kInt64, shape, steps};
}

Region with_shape(Region region, const Shape& shape) {
  region.shape = shape;
  return region;
}

// Returns `region` with the given shape, and a stride of 0 along `dim`.
Region stationary_along(Region region, int dim, const Shape& shape) {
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

// Lists the target row and the source row of each pair.
std::vector<int64_t> pairs_to_copy(const RowPairing& pairing) {
  std::vector<int64_t> list;
  list.reserve(2 * pairing.size());
  for (int64_t pair = 0; pair < pairing.size(); ++pair)
    list.insert(list.end(), {pairing.target_row(pair), pairing.source_row(pair)});
  return list;
}

// Lists the source rows in order of their targets, and then each target row with its range of them.
std::vector<int64_t> terms_by_target(const RowPairing& pairing) {
  std::vector<int64_t> list(pairing.size());
  std::iota(list.begin(), list.end(), 0);
  std::ranges::stable_sort(list, {}, [&](int64_t pair) { return pairing.target_row(pair); });
  for (int64_t entry = 0; entry < pairing.size(); ++entry) {
    const int64_t row = pairing.target_row(list[entry]);
    list[entry] = pairing.source_row(list[entry]);
    if (entry == 0 || row != list[list.size() - 3]) list.insert(list.end(), {row, entry, entry});
    ++list.back();
  }
  return list;
}

Tensor uploaded_once(const RowPairing& pairing, Device device,
                     std::vector<int64_t> (*list_of)(const RowPairing&)) {
  if (pairing.uploaded == nullptr) return uploaded(list_of(pairing), device);
  if (!pairing.uploaded->defined()) *pairing.uploaded = uploaded(list_of(pairing), device);
  return *pairing.uploaded;
}

void set_line(StridedArgs& args, const Tensor& out, const Tensor& in, int dim) {
  args.terms.loops[0] = {out.shape()[dim], {out.region().strides[dim], in.region().strides[dim]}};
}

Kernel kernel_for(DType working) {
  switch (kind_of(working)) {
    case Kind::kUnsigned:
      return Kernel::kApplyUnsigned;
    case Kind::kFloat:
      return working == DType::kFloat32 ? Kernel::kApplyFloat32 : Kernel::kApplyFloat64;
    case Kind::kComplex:
      return Kernel::kApplyComplex;
    default:
      return Kernel::kApplySigned;
  }
}

// The first launch counts the neighbours of each query, and the second stores them.
NeighborLists compare_with_all(const Tensor& points, const Tensor& periods,
                               std::span<const double> queries, int64_t most) {
  const Device device = points.device();
  const int64_t dims = points.shape()[1];
  const int64_t count = std::ssize(queries) / (dims + 1);
  NeighborLists found;
  if (count == 0) return found;
  const Tensor asked = borrow(const_cast<double*>(queries.data()), {queries.size()}).to(device);
  const Tensor starts = Tensor::empty({count}, DType::kInt64, device);
  CompactArgs<Search> args = {
      device,
      DType::kFloat64,
      count,
      {nullptr, address_of(points), address_of(asked), address_of(starts), address_of(periods)},
      {points.shape()[0], dims, most}};
  launch_items(Kernel::kSearch, args, device);
  const std::vector<int64_t> counts = starts.to_vector<int64_t>();
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(found.starts));
  found.neighbors.resize(found.starts.back());
  if (found.neighbors.empty()) return found;

  starts.copy_from(borrow(found.starts.data(), {count}));
  const Tensor on_host =
      Tensor::borrow(found.neighbors.data(), DType::kInt64, {found.neighbors.size(), 2});
  const Tensor on_gpu = Tensor::empty(on_host.shape(), on_host.dtype(), device);
  args.data[Search::kFound] = address_of(on_gpu);
  launch_items(Kernel::kSearch, args, device);
  on_host.copy_from(on_gpu);
  return found;
}

// The host sorts the points by their cells. One thread then adds all the terms of a node, so there
// are no atomics.
void deposit_by_node(CompactArgs<GridTransfer> args, const std::vector<int64_t>& cells) {
  args.item_count = args.operation.window_size();
  std::vector<int64_t> starts(args.item_count + 1);
  for (const int64_t cell : cells) {
    if (cell >= 0) ++starts[cell];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int64_t> order(starts.back());
  for (int64_t point = std::ssize(cells) - 1; point >= 0; --point) {
    if (cells[point] >= 0) order[--starts[cells[point]]] = point;
  }
  const Tensor start_list = uploaded(starts, args.device);
  const Tensor order_list = uploaded(order, args.device);
  args.data[GridTransfer::kCells] = address_of(start_list);
  args.data[GridTransfer::kOrder] = address_of(order_list);
  launch_items(Kernel::kGridTransfer, args, args.device);
}

}  // namespace

void apply(Function function, DType working, std::span<const Region> operands) {
  // Bools are computed as the integers 0 and 1.
  if (working == DType::kBool && function == Function::kInvert) {
    const bool no = false;
    const Region operand = expanded(compact_region(&no, working, {}), operands[0].shape);
    return apply(Function::kEqual, working, std::array{operands[0], operands[1], operand});
  }
  StridedArgs args = args_over(operands);
  args.function = working == DType::kBool && function == Function::kAdd ? Function::kOr : function;
  launch_items(kernel_for(working), args, operands[0].device);
}

void fill_indices(const Tensor& out, int64_t first, const Shape& steps) {
  StridedArgs args = args_over(std::array{out.region(), offsets_only(out.shape(), steps)});
  std::memcpy(args.values[1], &first, sizeof first);
  launch_items(Kernel::kIndices, args, out.device());
}

// Each pass leaves a few partial results, or lanes, per total. The order of the terms depends on
// shapes and strides alone.
void reduce_into(ReduceOp op, const Tensor& totals, const Tensor& terms) {
  const int64_t count = terms.numel() / totals.numel();
  const int64_t lanes =
      std::clamp<int64_t>(kEnoughItems / totals.numel(), 1, ceil_div(count, kTermsPerItem));
  Region reduced = terms.region();
  Region kept = with_shape(terms.region(), {});
  kept.strides = {};
  for (int dim = 0; dim < terms.ndim(); ++dim) {
    if (totals.shape()[dim] == 1) continue;
    reduced.shape[dim] = 1;
    kept.shape.push_back(totals.shape()[dim]);
    kept.strides.push_back(reduced.strides[dim]);
  }
  const LoopNest<> term_loops = loop_nest(std::array{reduced, reduced}, 1);
  const Tensor partial =
      Tensor::empty(with_dim(kept.shape, 0, lanes), totals.dtype(), totals.device());
  const Shape& shape = partial.shape();
  // Lanes take the place of the innermost terms, so that neighbouring threads read neighbouring
  // memory.
  kept.shape = shape;
  kept.strides = with_dim(kept.strides, 0, 0);
  Region order = kept;
  order.strides[0] = term_loops.count > 0 ? term_loops.loops[0].steps[1] : 0;
  const Region lane = offsets_only(shape, with_extent(Shape::filled(shape.size(), 0), 0, 1));
  StridedArgs args = args_over(std::array{partial.region(), kept, lane, order}, 3);
  args.op = op;
  args.terms = term_loops;
  args.term_count = count;
  args.lanes = lanes;
  std::memcpy(args.values[0], identity(op, totals.dtype()).data(), sizeof args.values[0]);
  launch_items(Kernel::kReduce, args, totals.device());

  const Tensor alike = reshaped(totals, with_extent(shape, 0, 1));
  lanes == 1 ? combine(op, alike.region(), partial.region()) : reduce_into(op, alike, partial);
}

// If there are few lines, each is cut into blocks, which start from the scan of the blocks' totals.
void scan(const Tensor& out, const Tensor& terms, int dim, const Tensor& start) {
  const int64_t length = out.shape()[dim];
  if (start.numel() >= kEnoughItems || length <= 2 * kTermsPerItem || out.ndim() == kMaxDims) {
    const Shape& lines = start.shape();
    StridedArgs args = args_over(std::array{with_shape(out.region(), lines),
                                            with_shape(terms.region(), lines), start.region()});
    set_line(args, out, terms, dim);
    return launch_items(Kernel::kScan, args, out.device());
  }
  const int64_t blocks = (length - 1) / kTermsPerItem;
  const int64_t body = blocks * kTermsPerItem;
  const auto blocks_of = [&](const Tensor& tensor) {
    return unflattened(tensor.slice(dim, 0, body), dim, kTermsPerItem);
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

void take_rows(const Tensor& out, const Tensor& source, int dim, const RowPairing& pairing) {
  const Tensor pairs = uploaded_once(pairing, out.device(), pairs_to_copy);
  const Shape shape = with_extent(out.shape(), dim, pairing.size());
  // The last operand makes neighbouring threads write neighbouring memory.
  StridedArgs args = args_over(
      std::array{stationary_along(out.region(), dim, shape),
                 stationary_along(source.region(), dim, shape), list_along(pairs, dim, shape, 2),
                 offsets_only(shape, out.region().strides)},
      3);
  set_line(args, out, source, dim);
  launch_items(Kernel::kTake, args, out.device());
}

// One thread adds all the terms of an element, in the CPU's order, so there are no atomics.
void add_rows(const Tensor& out, const Tensor& source, int dim, const RowPairing& pairing) {
  const Tensor terms = uploaded_once(pairing, out.device(), terms_by_target);
  const Tensor groups = terms.slice(0, pairing.size(), terms.numel());
  const Shape shape = with_extent(out.shape(), dim, groups.numel() / 3);
  StridedArgs args = args_over(std::array{
      stationary_along(out.region(), dim, shape), stationary_along(source.region(), dim, shape),
      list_along(groups, dim, shape, 3), list_along(terms, dim, shape, 0)});
  set_line(args, out, source, dim);
  args.op = pairing.op;
  launch_items(Kernel::kAddRows, args, out.device());
}

void sparse(const CompactArgs<SparseWork>& args) {
  launch_items(Kernel::kSparse, args, args.device);
}

void resample(const CompactArgs<Resampling>& args) {
  launch_items(Kernel::kResample, args, args.device);
}

void attend_to_neighbors(const CompactArgs<Neighborhoods>& args) {
  launch_items(Kernel::kNeighborhoods, args, args.device);
}

void update(const CompactArgs<Update>& args) { launch_items(Kernel::kUpdate, args, args.device); }

PointSearch search_among(const Tensor& points, const std::vector<double>& periods) {
  const Tensor on_gpu = from_vector(periods, {periods.size()}).to(points.device());
  return [=](std::span<const double> queries, int64_t most) {
    return compare_with_all(points, on_gpu, queries, most);
  };
}

std::vector<int64_t> transfer_at_points(const CompactArgs<GridTransfer>& args) {
  CompactArgs<GridTransfer> per_point = args;
  const Tensor found = Tensor::empty({args.item_count}, DType::kInt64, args.device);
  per_point.data[GridTransfer::kCells] = address_of(found);
  if (args.operation.pass == GridTransfer::Pass::kDeposit)
    per_point.operation.pass = GridTransfer::Pass::kFindCells;
  launch_items(Kernel::kGridTransfer, per_point, args.device);
  const std::vector<int64_t> cells = found.to_vector<int64_t>();
  std::vector<int64_t> strays;
  for (int64_t point = 0; point < args.item_count; ++point) {
    if (cells[point] < 0) strays.push_back(point);
  }
  if (args.operation.pass == GridTransfer::Pass::kDeposit && strays.size() < cells.size())
    deposit_by_node(args, cells);
  return strays;
}

void query_surface(const CompactArgs<SurfaceQuery>& args) {
  launch_items(Kernel::kSurfaceQuery, args, args.device);
}

Algebra& algebra() { return cuda::driver().algebra(); }

LibraryConvolve convolution(const Filter& filter) {
  return [filter](ConvolutionPass pass, const Tensor& input, const Tensor& weight,
                  const Tensor& output) {
    if (std::max({input.numel(), output.numel(), weight.numel()}) > INT32_MAX) return false;
    const Tensor from = contiguous(input);
    const Tensor to = contiguous(output);
    return cuda::driver().convolve(
        {pass, filter.shape_for(input.shape(), weight.shape()), from.elements<float>(),
         weight.elements<float>(), to.elements<float>()},
        current_stream(input.device()));
  };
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
