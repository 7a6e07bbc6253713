#include "shardtensor/kernels/cpu/streamed_rows.h"

#include <algorithm>

#include "shardtensor/base/strided/copy.h"

namespace shardtensor::internal {
namespace {

// A chunk is small, so that reading the next chunk overlaps the writes of this one.
constexpr int64_t kStreamedChunk = 1024;

}  // namespace

bool is_worth_streaming(std::span<const Tensor* const> operands, const Rows& rows) {
  const Tensor& out = *operands[0];
  const int64_t item = item_size(out.dtype());
  return rows.is_dense && rows.length * item >= kStreamedChunk &&
         stores_for(out.numel() * item, OutputSource::kComputed) == Stores::kStreaming &&
         std::ranges::count(operands, out.raw_data(), &Tensor::raw_data) == 1;
}

void stream_rows_of(const Rows& rows, size_t operands, int64_t item_bytes, KernelRef<> kernel) {
  alignas(64) std::array<std::byte, kStreamedChunk> buffer;
  const auto start_of = [&](size_t operand, int64_t row) {
    return rows.operands[operand].row<std::byte>(row * item_bytes);
  };
  const int64_t row_bytes = rows.length * item_bytes;
  Rows chunk = rows;
  chunk.count = 1;
  chunk.operands[0].data = buffer.data();
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t done = 0; done < row_bytes;) {
      std::byte* const to = start_of(0, row) + done;
      // Chunks end where cache lines do.
      const int64_t skew = reinterpret_cast<intptr_t>(to) % 64 / item_bytes * item_bytes;
      const int64_t bytes = std::min(kStreamedChunk - skew, row_bytes - done);
      chunk.length = bytes / item_bytes;
      for (size_t input = 1; input < operands; ++input)
        chunk.operands[input].data = start_of(input, row) + done;
      kernel(chunk);
      stream_bytes(to, buffer.data(), bytes);
      done += bytes;
    }
  }
  finish_streaming();
}

}  // namespace shardtensor::internal
