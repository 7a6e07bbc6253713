#include "shardtensor/collectives/p2p/contiguous_blocks.h"

#include <algorithm>
#include <utility>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/collectives/algorithms/native.h"

namespace shardtensor::internal {

ContiguousBlocks::ContiguousBlocks(std::span<const Transfer> cells, int64_t blocks,
                                   int64_t block_bytes)
    : per_block_(std::ssize(cells) / blocks), block_bytes_(block_bytes) {
  if (cells.empty()) return;
  data_ = cells[0].region.data;
  storage_ = cells[0].region.storage;
  std::byte* next = data_;
  const auto is_next_block = [&](const Transfer& cell) {
    return cell.region.bytes() == block_bytes && cell.region.is_compact() &&
           cell.region.data == std::exchange(next, cell.region.data + block_bytes);
  };
  if (per_block_ == 1 && std::ranges::all_of(cells, is_next_block)) return;
  staged_cells_.assign(cells.begin(), cells.end());
  staging_ = std::make_shared<Storage>(blocks * block_bytes, cells[0].region.device);
  data_ = staging_->data();
  storage_ = staging_.get();
}

void ContiguousBlocks::copy_cells(bool is_packing) const {
  if (staging_ == nullptr) return;
  const Device device = staging_->device();
  if (!device.is_cpu()) staging_->record_use(current_stream(device));
  Assignments assignments;
  int64_t offset = 0;
  for (int64_t index = 0; index < std::ssize(staged_cells_); ++index) {
    if (index % per_block_ == 0) offset = index / per_block_ * block_bytes_;
    const Region& cell = staged_cells_[index].region;
    if (cell.bytes() == 0) continue;
    const Region packed = compact_region(data_ + offset, cell.dtype, cell.shape, device);
    is_packing ? assignments.assign(packed, cell) : assignments.assign(cell, packed);
    offset += round_up(cell.bytes(), kPackedCellAlignment);
  }
  assignments.finish();
}

}  // namespace shardtensor::internal
