#include "shardtensor/kernels/cpu/half_tables.h"

#include <array>
#include <mutex>
#include <numeric>
#include <vector>

#include "shardtensor/base/strided/half_rows.h"
#include "shardtensor/kernels/cpu/dense_loops.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int64_t kHalfValues = 1 << 16;
constexpr auto kFirstTabulated = static_cast<size_t>(Function::kExp);
constexpr auto kLastTabulated = static_cast<size_t>(Function::kSoftplus);

struct HalfTable {
  std::once_flag is_made;
  std::array<uint16_t, kHalfValues> results;
};

const uint16_t* table_of(Function function, DType dtype) {
  // A table takes no memory until it is first written to.
  static std::array<std::array<HalfTable, 2>, kLastTabulated - kFirstTabulated + 1> tables;
  HalfTable& table =
      tables[static_cast<size_t>(function) - kFirstTabulated][dtype == DType::kFloat16 ? 1 : 0];
  std::call_once(table.is_made, [&] {
    std::vector<float> values(kHalfValues);
    std::iota(table.results.begin(), table.results.end(), uint16_t{0});
    widen_row(dtype, values.data(), table.results.data(), kHalfValues);
    const void* operand = values.data();
    dense_loop(function, DType::kFloat32)(kHalfValues, values.data(), &operand);
    narrow_row(dtype, table.results.data(), values.data(), kHalfValues);
  });
  return table.results.data();
}

}  // namespace

bool is_worth_a_table(Function function, int64_t count) {
  const auto index = static_cast<size_t>(function);
  return index >= kFirstTabulated && index <= kLastTabulated && count >= kHalfValues;
}

void look_up_halves(Function function, DType dtype, int64_t count, void* results,
                    const void* operands) {
  const uint16_t* table = table_of(function, dtype);
  auto* out = static_cast<uint16_t*>(results);
  const auto* in = static_cast<const uint16_t*>(operands);
  parallel_for(count, count, [=](int64_t begin, int64_t end) {
#pragma GCC unroll 8
    for (int64_t i = begin; i < end; ++i) out[i] = table[in[i]];
  });
}

}  // namespace shardtensor::internal::cpu
