#include <cmath>
#include <limits>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <typename T>
T combined(ReduceOp op, T a, T b) {
  internal::combine(op, borrow(&a, {}).region(), borrow(&b, {}).region());
  return a;
}

// Returns a view whose dimensions are shuffled, and some of which have a step.
Tensor scrambled(Random& random, const Shape& shape, DType dtype) {
  std::vector<int> order;
  for (int dim = 0; dim < shape.size(); ++dim)
    order.insert(order.begin() + random.between(0, dim), dim);
  Shape stored = shape;
  for (int dim = 0; dim < shape.size(); ++dim)
    stored[order[dim]] = shape[dim] * random.between(1, 2);
  Tensor view = Tensor::zeros(stored, dtype).permute(order);
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (view.shape()[dim] != shape[dim]) view = view.slice(dim, 1, INT64_MAX, 2);
  }
  return view;
}

template <typename Half>
void check_rounding(int largest_finite) {
  for (int bits = 0; bits < largest_finite; ++bits) {
    Half low;
    Half high;
    low.bits = static_cast<uint16_t>(bits);
    high.bits = static_cast<uint16_t>(bits + 1);
    const double middle = (double{low} + double{high}) / 2;
    const bool holds = Half(low).bits == bits && Half(-double{low}).bits == (bits | 0x8000) &&
                       Half(std::nextafter(middle, 0.0)).bits == bits &&
                       Half(middle).bits == bits + bits % 2 &&
                       Half(std::nextafter(middle, INFINITY)).bits == bits + 1;
    if (!holds) FAIL(bits);
  }
  CHECK(std::isnan(Half(kNan)));
  CHECK(std::isinf(Half(1e300)));
}

TEST_CASE("half types round to nearest, ties to even") {
  check_rounding<Float16>(0x7bff);
  check_rounding<BFloat16>(0x7f7f);
  // These values are IEEE 754's for binary16.
  CHECK(Float16(1.0).bits == 0x3c00);
  CHECK(Float16(65504.0).bits == 0x7bff);
  CHECK(Float16(65520.0).bits == 0x7c00);
  CHECK(Float16(0x1p-24).bits == 0x0001);
  CHECK(BFloat16(3.140625).bits == 0x4049);
}

TEST_CASE("copy, combine and cast follow any strides") {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Shape shape;
    for (int dims = random.between(0, 4); dims > 0; --dims) {
      shape.push_back(random.between(0, shape.size() < 2 && trial % 4 == 0 ? 70 : 4));
    }
    const DType dtype = random.pick(all_dtypes());
    const int top = dtype == DType::kBool ? 1 : 9;
    const auto op = static_cast<ReduceOp>(random.between(0, 3));
    std::vector<int64_t> a(shape.numel());
    std::vector<int64_t> b = a;
    std::vector<int64_t> expected = a;
    for (size_t i = 0; i < a.size(); ++i) {
      a[i] = random.between(0, top);
      b[i] = random.between(0, top);
      expected[i] = std::min<int64_t>(apply_op(op, a[i], b[i]), top == 1 ? 1 : 100);
    }
    CAPTURE(trial, shape, dtype);
    const Tensor to = scrambled(random, shape, dtype);
    const Tensor from = scrambled(random, shape, dtype);
    to.copy_from(tensor_of(a, shape, dtype, true));
    from.copy_from(tensor_of(b, shape, dtype));
    internal::combine(op, to.region(), from.region());
    EXPECT_EQ(values_of(to), expected);
    const DType other = static_cast<DType>(random.between(1, internal::kDTypeCount - 1));
    EXPECT_EQ(values_of(from.astype(other)), b);
  }
}

TEST_CASE("streaming copies are whole at every alignment") {
  const Tensor from = arange({3, 400});
  for (int shift = 0; shift < 17; ++shift) {
    const Tensor canvas = Tensor::zeros({3, 431}, DType::kFloat32);
    internal::copy(canvas.slice(1, shift, shift + 400).region(), from.region(),
                   internal::Stores::kStreaming);
    std::vector<float> expected(size_t{3} * 431);
    for (int i = 0; i < 1200; ++i)
      expected[i / 400 * 431 + shift + i % 400] = static_cast<float>(i);
    EXPECT_EQ(canvas.to_vector<float>(), expected);
  }
}

TEST_CASE("transposing copies are whole at every size, and write nothing beyond") {
  Random random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const int rows = random.between(1, 50);
    const int columns = random.between(1, 50);
    const int shift = random.pick<int>({0, 0, 3, 16});
    const int width = random.pick<int>({70, 80, 1024});
    const Tensor canvas = Tensor::zeros({rows + 1, width}, DType::kFloat32);
    const Tensor from = arange({columns, 128}).slice(1, 1, rows + 1).transpose(0, 1);
    internal::copy(canvas.slice({{0, shift}, {rows, columns}}).region(), from.region(),
                   static_cast<internal::Stores>(trial % 2));
    std::vector<float> expected(canvas.numel());
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column)
        expected[row * width + shift + column] = static_cast<float>(128 * column + row + 1);
    }
    CAPTURE(rows, columns, shift, width);
    EXPECT_EQ(canvas.to_vector<float>(), expected);
  }
}

TEST_CASE("reductions wrap integers and propagate NaN") {
  CHECK(combined<int8_t>(ReduceOp::kSum, 100, 100) == -56);
  CHECK(combined<uint16_t>(ReduceOp::kProduct, 65535, 65535) == 1);
  CHECK(combined<uint64_t>(ReduceOp::kMax, 1, UINT64_MAX) == UINT64_MAX);
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    CHECK(std::signbit(combined(op, 0.0, -0.0)) == (op == ReduceOp::kMin));
    CHECK(std::signbit(combined(op, -0.0, 0.0)) == (op == ReduceOp::kMin));
    CHECK(std::isnan(combined(op, kNan, 1.0)));
    CHECK(std::isnan(combined(op, 1.0, kNan)));
    CHECK(std::isnan(combined(op, BFloat16(1.0), BFloat16(kNan))));
    CHECK(std::isnan(combined<std::complex<double>>(op, {0, kNan}, {5, 0}).imag()));
  }
  CHECK(combined<std::complex<float>>(ReduceOp::kProduct, {1, 2}, {3, 4}) ==
        std::complex<float>(-5, 10));
  CHECK(combined<std::complex<float>>(ReduceOp::kMax, {1, 2}, {1, 4}).imag() == 4);
}

TEST_CASE("scalars convert exactly or throw") {
  CHECK(Scalar(INT64_MAX).to<uint64_t>("f") == uint64_t{INT64_MAX});
  CHECK(Scalar(3.0).to<int8_t>("f") == 3);
  CHECK(Scalar(0.1).to<float>("f") == 0.1F);
  CHECK(Scalar(std::complex<float>(2, 0)).to<int>("f") == 2);
  EXPECT_ERROR(Scalar(300).to<int8_t>("f"), "f:", "int8", "300");
  EXPECT_ERROR(Scalar(-1).to<uint64_t>("f"), "uint64", "-1");
  EXPECT_ERROR(Scalar(1e300).to<float>("f"), "float32", "1e+300");
  CHECK(std::isinf(Scalar(INFINITY).to<Float16>("f")));
  EXPECT_ERROR(Scalar(2.5).to<int>("f"), "2.5");
  EXPECT_ERROR(Scalar(0x1p63).to<int64_t>("f"), "int64");
  EXPECT_ERROR(Scalar(std::complex<double>(1, 1)).to<double>("f"), "1+1i");
  EXPECT_EQ(from_vector<double>({1e30, -1e30, kNan, -2.9}, {4})
                .astype(DType::kInt16)
                .to_vector<int16_t>(),
            {32767, -32768, 0, -2});
}

TEST_CASE("overlap is told from interleaving") {
  const Tensor x = arange({6, 4});
  const auto overlap = [](const Tensor& a, const Tensor& b) {
    return internal::may_overlap(a.region(), b.region());
  };
  CHECK(overlap(x, x.transpose(0, 1)));
  CHECK(overlap(x.slice(0, 0, 4), x.slice(0, 3, 6)));
  CHECK(overlap(x.slice(1, 0, 3), x.slice(1, 2, 4)));
  CHECK(!overlap(x.slice(0, 0, 3), x.slice(0, 3, 6)));
  CHECK(!overlap(x.slice(1, 0, 2), x.slice(1, 2, 4)));
  CHECK(!overlap(x.select(1, 3), x.select(1, 0)));
}

}  // namespace
}  // namespace shardtensor::test
