// Highway compiles this file once for each instruction set, and picks one at run time.

#include "shardtensor/kernels/cpu/arithmetic_rows.h"

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HIGHWAY

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardtensor/kernels/cpu/arithmetic_rows.cc"
#include <hwy/foreach_target.h>
// This header has to follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardtensor::internal::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A number stays in a register, since loads from a buffer of copies would stall whenever they
// shared their low address bits with the stores.
template <typename T, bool kIsNumber>
class RowOperand {
 public:
  HWY_INLINE explicit RowOperand(const T* row) : row_(row), first_(*row) {}

  template <typename D>
  HWY_INLINE auto at(D d, int64_t column) const {
    if constexpr (kIsNumber) {
      return hn::Set(d, first_);
    } else {
      // The CPU's own prefetcher stops at each page. The address need not be valid.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(row_ + column) + 2048;
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead));
      return hn::LoadU(d, row_ + column);
    }
  }

 private:
  const T* row_;
  T first_;
};

template <Function kFunction, typename V>
HWY_INLINE V arithmetic(V a, V b) {
  if constexpr (kFunction == Function::kAdd) return hn::Add(a, b);
  if constexpr (kFunction == Function::kSubtract) return hn::Sub(a, b);
  if constexpr (kFunction == Function::kMultiply) return hn::Mul(a, b);
  return hn::Div(a, b);
}

// The rows of a field with a halo start anywhere in a cache line, and a store that spans two lines
// costs twice as much. So only the first and last vectors of a row are unaligned. They overlap the
// others, and are computed before those may overwrite their operands.
template <Function kFunction, typename T, int kNumber>
void run_on_rows(int64_t rows, int64_t columns, const Tile::Operand* operands) {
  const hn::ScalableTag<T> d;
  const hn::CappedTag<T, 1> single;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const Tile::Operand results = operands[0];
  const Tile::Operand lefts = operands[1];
  const Tile::Operand rights = operands[2];
  for (int64_t row = 0; row < rows; ++row) {
    T* out = results.at<T>(row);
    const RowOperand<T, kNumber == 0> a(lefts.at<T>(row));
    const RowOperand<T, kNumber == 1> b(rights.at<T>(row));
    if (columns < lanes) {
      for (int64_t i = 0; i < columns; ++i)
        hn::StoreU(arithmetic<kFunction>(a.at(single, i), b.at(single, i)), single, out + i);
      continue;
    }
    const int64_t end = columns - lanes;
    const auto first = arithmetic<kFunction>(a.at(d, 0), b.at(d, 0));
    const auto last = arithmetic<kFunction>(a.at(d, end), b.at(d, end));
    const auto misalignment = reinterpret_cast<uintptr_t>(out) / sizeof(T) % hn::Lanes(d);
    for (int64_t i = lanes - static_cast<int64_t>(misalignment); i < end; i += lanes)
      hn::StoreU(arithmetic<kFunction>(a.at(d, i), b.at(d, i)), d, out + i);
    hn::StoreU(first, d, out);
    hn::StoreU(last, d, out + end);
  }
}

template <typename T, int kNumber>
RowsLoop rows_loop_with(Function function) {
  using enum Function;
  if (function == kAdd) return &run_on_rows<kAdd, T, kNumber>;
  if (function == kSubtract) return &run_on_rows<kSubtract, T, kNumber>;
  if (function == kMultiply) return &run_on_rows<kMultiply, T, kNumber>;
  return function == kDivide ? &run_on_rows<kDivide, T, kNumber> : nullptr;
}

template <typename T>
RowsLoop rows_loop_for(Function function, int number) {
  if (number == kNoNumber) return rows_loop_with<T, kNoNumber>(function);
  return number == 0 ? rows_loop_with<T, 0>(function) : rows_loop_with<T, 1>(function);
}

}  // namespace

RowsLoop find_rows_loop(Function function, DType dtype, int number) {
  if (dtype == DType::kFloat32) return rows_loop_for<float>(function, number);
  return dtype == DType::kFloat64 ? rows_loop_for<double>(function, number) : nullptr;
}

}  // namespace shardtensor::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtensor::internal {

HWY_EXPORT(find_rows_loop);

RowsLoop arithmetic_rows_loop(Function function, DType dtype, int number) {
  return HWY_DYNAMIC_DISPATCH(find_rows_loop)(function, dtype, number);
}

}  // namespace shardtensor::internal
#endif

#else

namespace shardtensor::internal {

RowsLoop arithmetic_rows_loop(Function /*function*/, DType /*dtype*/, int /*number*/) {
  return nullptr;
}

}  // namespace shardtensor::internal

#endif
