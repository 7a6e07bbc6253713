#include "shardtensor/collectives/transports/shm/remote_regions.h"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "shardtensor/base/strided/walk.h"

namespace shardtensor::internal {
namespace {

// A region list begins with these words. Each region then has the words of `RegionWord`, its shape
// and its strides.
enum ListWord : uint8_t { kRegionCount, kHeapStart, kHeapEnd, kListWords };
enum RegionWord : uint8_t { kIsInHeap, kAddress, kDType, kDims, kRegionWords };

// A cross-memory read pins the pages of each contiguous run in turn, so for shorter runs two copies
// are quicker.
constexpr int64_t kShortestRunToRead = 8192;
constexpr size_t kRunsPerRead = 256;

// Returns the length in bytes of a region's contiguous runs, which its last dimensions form.
int64_t run_bytes(const Region& region) {
  int64_t run = item_size(region.dtype);
  for (int dim = region.shape.size() - 1; dim >= 0; --dim) {
    if (region.shape[dim] != 1 && region.strides[dim] != run) break;
    run *= region.shape[dim];
  }
  return run;
}

}  // namespace

RemoteRegionListWriter::RemoteRegionListWriter(const ShmContext& shm, std::span<std::byte> memory)
    : shm_(shm),
      words_(reinterpret_cast<int64_t*>(memory.data()), memory.size() / sizeof(int64_t)),
      used_(kListWords) {
  words_[kRegionCount] = words_[kHeapEnd] = 0;
  words_[kHeapStart] = shm.heap() != nullptr ? std::bit_cast<intptr_t>(shm.heap()->start()) : 0;
}

bool RemoteRegionListWriter::add(const Region& region) {
  const int dims = region.shape.size();
  const SharedHeap* heap = shm_.heap();
  const bool is_in_heap = heap != nullptr && heap->contains(region.data);
  const bool is_readable = is_in_heap || region.bytes() == 0 ||
                           (shm_.can_read_processes() && run_bytes(region) >= kShortestRunToRead);
  if (!is_readable || used_ + kRegionWords + 2 * dims > words_.size()) return false;
  int64_t* words = &words_[used_];
  words[kIsInHeap] = is_in_heap ? 1 : 0;
  words[kAddress] = std::bit_cast<intptr_t>(region.data);
  words[kDType] = static_cast<int64_t>(region.dtype);
  words[kDims] = dims;
  std::ranges::copy(region.strides, std::ranges::copy(region.shape, words + kRegionWords).out);
  used_ += kRegionWords + 2 * dims;
  ++words_[kRegionCount];
  if (is_in_heap)
    words_[kHeapEnd] =
        std::max(words_[kHeapEnd], region.data - heap->start() + reach_of(region).second);
  return true;
}

void for_each_remote_region(ShmPeer& owner, const std::byte* region_list,
                            absl::FunctionRef<void(const RemoteRegion&)> fn) {
  const auto* words = reinterpret_cast<const int64_t*>(region_list);
  if (const int64_t end = words[kHeapEnd]; end > owner.heap_view.get_deleter().bytes)
    owner.heap_view = owner.heap.map(0, round_up(2 * end, kHugePage), /*is_writable=*/false);
  // If there was no address space to map the heap, it is read like any other memory.
  const bool sees_heap = owner.heap_view != nullptr;
  const int64_t heap_start = words[kHeapStart];
  const int64_t count = words[kRegionCount];
  words += kListWords;
  for (int64_t index = 0; index < count; ++index) {
    RemoteRegion remote = {{.dtype = static_cast<DType>(words[kDType])},
                           sees_heap && words[kIsInHeap] != 0};
    remote.region.data = remote.is_mapped ? owner.heap_view.get() + (words[kAddress] - heap_start)
                                          : std::bit_cast<std::byte*>(words[kAddress]);
    const int64_t dims = words[kDims];
    words += kRegionWords;
    for (int64_t dim = 0; dim < dims; ++dim) {
      remote.region.shape.push_back(words[dim]);
      remote.region.strides.push_back(words[dims + dim]);
    }
    words += 2 * dims;
    fn(remote);
  }
}

bool read_process(int process, const Region& to, const Region& from) {
  // Each side's runs are joined where they touch.
  struct Runs {
    void add(std::byte* data, int64_t bytes) {
      if (count == 0 ||
          static_cast<std::byte*>(list[count - 1].iov_base) + list[count - 1].iov_len != data)
        list[count++] = {data, 0};
      list[count - 1].iov_len += bytes;
    }
    std::array<iovec, kRunsPerRead> list;
    size_t count = 0;
  };
  Runs own;
  Runs theirs;
  int64_t gathered = 0;
  bool is_whole = true;
  const auto read = [&] {
    if (is_whole && gathered > 0) {
      errno = EFAULT;  // A short read sets no errno of its own.
      is_whole = process_vm_readv(process, own.list.data(), own.count, theirs.list.data(),
                                  theirs.count, 0) == gathered;
    }
    own.count = theirs.count = gathered = 0;
  };
  const int64_t item = item_size(to.dtype);
  walk(to, from, [&](const Tile& tile) {
    const int64_t run = tile.to.step == item && tile.from.step == item ? tile.columns : 1;
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t column = 0; column < tile.columns; column += run) {
        if (std::max(own.count, theirs.count) == kRunsPerRead) read();
        own.add(tile.to.at<std::byte>(row, column), run * item);
        theirs.add(tile.from.at<std::byte>(row, column), run * item);
        gathered += run * item;
      }
    }
  });
  read();
  return is_whole;
}

}  // namespace shardtensor::internal
