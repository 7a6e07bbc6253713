#include "shardtensor/stencil/streamed_rows.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <array>

#include "shardtensor/base/strided/copy.h"

namespace shardtensor::internal {

void stream_rows_of(const Rows& rows, std::span<const Parameter> parameters,
                    absl::FunctionRef<void(const Rows&)> visit) {
  // A chunk is small, so that reading the next chunk overlaps the writes of this one.
  constexpr int64_t kChunkBytes = 1024;
  const int64_t item = item_size(parameters[0].dtype);
  if (rows.length * item < kChunkBytes) return visit(rows);
  alignas(64) std::array<std::byte, kChunkBytes> buffer;
  absl::InlinedVector<Rows::Operand, 12> operands(rows.operands, rows.operands + parameters.size());
  Rows chunk = rows;
  chunk.count = 1;
  chunk.operands = operands.data();
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t done = 0; done < rows.length; done += chunk.length) {
      for (size_t index = 0; index < operands.size(); ++index) {
        const Rows::Operand& whole = rows.operands[index];
        operands[index].data =
            static_cast<std::byte*>(whole.data) + (row * whole.row_step + done * whole.step) * item;
      }
      auto* const to = static_cast<std::byte*>(std::exchange(operands[0].data, buffer.data()));
      // Chunks end where cache lines do.
      const int64_t skew = reinterpret_cast<intptr_t>(to) % 64;
      chunk.length = std::min(kChunkBytes / item - skew / item, rows.length - done);
      visit(chunk);
      stream_bytes(to, buffer.data(), chunk.length * item);
    }
  }
  finish_streaming();
}

}  // namespace shardtensor::internal
