#include "shardtensor/ops/fft/history.h"

#include "shardtensor/core/solved_layouts.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {

HistoryUpdate history_after(const ShardTensor& x, const std::vector<int>& dims, bool is_inverse,
                            const Shape& result_shape, bool keeps_low_modes) {
  std::vector<TransformHistory::Entry> entries;
  if (const auto& history = x.shared_state()->transforms) entries = history->entries;
  uint32_t own = 0;
  for (const int dim : dims) own |= 1U << dim;
  uint32_t undone = 0;
  for (TransformHistory::Entry& entry : entries) {
    for (const int dim : dims) {
      // A forward transform to another length, such as `fftn` after `irfftn`, undoes nothing.
      const bool fits = is_inverse || entry.input.shape()[dim] == result_shape[dim];
      if (entry.is_inverse != is_inverse && fits) undone |= entry.dims & (1U << dim);
    }
    entry.dims &= ~own;
  }

  // Low modes may be replicated, so they always have to remember where their field was.
  const bool gives_low_modes = keeps_low_modes && !is_inverse;
  HistoryUpdate update;
  if (undone == own && !gives_low_modes) {
    for (; !entries.empty() && entries.back().dims == 0; entries.pop_back())
      update.origin = entries.back().input;
  } else {
    std::erase_if(entries, [](const TransformHistory::Entry& entry) { return entry.dims == 0; });
    entries.push_back({resolved_spec(x), is_inverse, own, gives_low_modes});
  }
  if (!entries.empty())
    update.history = std::make_shared<const TransformHistory>(TransformHistory{std::move(entries)});
  return update;
}

}  // namespace shardtensor::internal
