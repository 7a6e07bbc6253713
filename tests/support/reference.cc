#include "tests/support/reference.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "shardtensor/base/util/dispatch.h"

namespace shardtensor::test {
namespace {

Box all_of(const Shape& shape) { return {Shape::filled(shape.size(), 0), shape}; }

int64_t offset_of(const Index& index, const Shape& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

}  // namespace

void for_each_index(const Box& box, const std::function<void(const Index&)>& fn) {
  Index index(box.shape.size());
  for (int64_t position = 0; position < box.shape.numel(); ++position) {
    int64_t rest = position;
    for (int dim = box.shape.size() - 1; dim >= 0; --dim) {
      index[dim] = box.offset[dim] + rest % box.shape[dim];
      rest /= box.shape[dim];
    }
    fn(index);
  }
}

int64_t position_of(const Index& index, const Shape& shape) {
  int64_t position = 0;
  for (int dim = 0; dim < shape.size(); ++dim) position = position * shape[dim] + index[dim];
  return position;
}

Tensor arange(const Shape& shape) {
  std::vector<float> values(shape.numel());
  std::iota(values.begin(), values.end(), 0.0F);
  return from_vector(values, shape);
}

std::vector<DType> all_dtypes() {
  std::vector<DType> dtypes(internal::kDTypeCount);
  for (size_t index = 0; index < dtypes.size(); ++index) dtypes[index] = static_cast<DType>(index);
  return dtypes;
}

int64_t apply_op(ReduceOp op, int64_t a, int64_t b) {
  if (op == ReduceOp::kSum) return a + b;
  if (op == ReduceOp::kProduct) return a * b;
  return op == ReduceOp::kMin ? std::min(a, b) : std::max(a, b);
}

Tensor tensor_of(const std::vector<int64_t>& values, const Shape& shape, DType dtype,
                 bool is_column_major, int imaginary) {
  Tensor tensor = Tensor::empty(shape, dtype);
  if (is_column_major) {
    Shape reversed = shape;
    std::ranges::reverse(reversed);
    std::vector<int> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    tensor = Tensor::empty(reversed, dtype).permute(order);
  }
  internal::dispatch(dtype, [&]<typename T>(T) {
    T* data = tensor.data<T>();
    auto value = values.begin();
    for_each_index(all_of(shape), [&](const Index& index) {
      const auto number = static_cast<float>(*value++);
      if constexpr (internal::kIsComplex<T>) {
        data[offset_of(index, tensor.strides())] =
            T(number, number * static_cast<float>(imaginary));
      } else {
        data[offset_of(index, tensor.strides())] = static_cast<T>(number);
      }
    });
  });
  return tensor;
}

std::vector<int64_t> values_of(const Tensor& tensor, int imaginary) {
  if (!tensor.device().is_cpu()) return values_of(tensor.to(Device::cpu()), imaginary);
  std::vector<int64_t> values;
  internal::dispatch(tensor.dtype(), [&]<typename T>(T) {
    const T* data = tensor.data<T>();
    for_each_index(all_of(tensor.shape()), [&](const Index& index) {
      const T element = data[offset_of(index, tensor.strides())];
      double number = 0;
      if constexpr (internal::kIsComplex<T>) {
        const bool is_odd = std::isfinite(element.real()) &&
                            double{element.imag()} != double{element.real()} * imaginary;
        number = is_odd ? -1 : element.real();
      } else {
        number = static_cast<double>(element);
      }
      values.push_back(static_cast<int64_t>(std::clamp(number, -1000.0, 1000.0)));
    });
  });
  return values;
}

Arrangement Arrangement::random_mesh(Random& random, int world_size) {
  Arrangement result;
  const int size = random.chance(70) ? world_size : random.between(1, world_size);
  int left = size;
  for (int more = random.between(0, 2); more > 0; --more) {
    // A proper factor if one turns up, so that axes of 1 are not the rule.
    int length = 1;
    for (int tries = 0; tries < 4 && (length == 1 || length == left); ++tries) {
      length = std::gcd(left, random.between(1, left));
    }
    result.grid.push_back(length);
    left /= length;
  }
  result.grid.push_back(left);
  result.ranks.resize(world_size);
  std::iota(result.ranks.begin(), result.ranks.end(), 0);
  if (random.chance(50)) {
    for (int i = 1; i < world_size; ++i)
      std::swap(result.ranks[i], result.ranks[random.between(0, i)]);
  }
  result.ranks.resize(size);
  return result;
}

void Arrangement::place_at_random(Random& random, const Shape& tensor_shape, bool allows_partial) {
  shape = tensor_shape;
  placements.clear();
  const auto op = static_cast<ReduceOp>(random.between(0, 3));
  std::vector<int64_t> pieces(shape.size(), 1);
  for (const int64_t length : grid) {
    if (allows_partial && random.chance(45)) {
      placements.push_back(Partial(op));
    } else if (!shape.empty() && random.chance(70)) {
      placements.push_back(Shard(random.between(0, shape.size() - 1)));
      pieces[placements.back().dim()] *= length;
    } else {
      placements.push_back(Replicate());
    }
  }
  lengths.assign(shape.size(), {});
  for (int dim = 0; dim < shape.size(); ++dim) {
    Index points = {0, shape[dim]};
    while (std::ssize(points) <= pieces[dim]) {
      points.push_back(random.between(0, static_cast<int>(shape[dim])));
    }
    std::ranges::sort(points);
    for (size_t i = 1; i < points.size(); ++i) lengths[dim].push_back(points[i] - points[i - 1]);
  }
}

int Arrangement::index_of(int rank) const {
  const auto found = std::ranges::find(ranks, rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

Index Arrangement::coordinate_at(int index) const {
  Index coordinate(grid.size());
  int64_t rest = index;
  for (int axis = grid.size() - 1; axis >= 0; --axis) {
    coordinate[axis] = rest % grid[axis];
    rest /= grid[axis];
  }
  return coordinate;
}

Box Arrangement::box_at(int index) const {
  const Index coordinate = coordinate_at(index);
  Box box;
  for (int dim = 0; dim < shape.size(); ++dim) {
    int64_t piece = 0;
    for (int axis = 0; axis < grid.size(); ++axis) {
      if (placements[axis] == Shard(dim)) piece = piece * grid[axis] + coordinate[axis];
    }
    box.offset.push_back(std::reduce(lengths[dim].begin(), lengths[dim].begin() + piece));
    box.shape.push_back(lengths[dim][piece]);
  }
  return box;
}

DeviceMesh Arrangement::mesh(const World& world, Backend backend) const {
  return DeviceMesh::from_ranks(world, grid, ranks, {.backend = backend});
}

}  // namespace shardtensor::test
