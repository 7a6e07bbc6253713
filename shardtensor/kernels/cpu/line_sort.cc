#include "shardtensor/kernels/cpu/line_sort.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/key_sort.h"
#include "shardtensor/kernels/cpu/sorting_network.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal::cpu {
namespace {

// An *entry* is a key above an index. No two entries are equal, so any sort of them is stable.
template <typename Entry>
Entry sort_entry(uint64_t key, int64_t index) {
  if constexpr (std::is_same_v<Entry, WideKey>) {
    return {static_cast<uint64_t>(index), key};
  } else {
    return key << 32 | static_cast<uint64_t>(index);
  }
}

uint64_t key_in_entry(uint64_t entry) { return entry >> 32; }
uint64_t key_in_entry(const WideKey& entry) { return entry.high; }
int64_t index_in_entry(uint64_t entry) { return static_cast<uint32_t>(entry); }
int64_t index_in_entry(const WideKey& entry) { return static_cast<int64_t>(entry.low); }

// Sorts one line after another, each by the method that suits it.
template <typename Word, typename Entry>
class LineSorter {
 public:
  explicit LineSorter(const CompactArgs<Ordering>& args)
      : args_(args), length_(args.operation.length), kept_(args.operation.kept) {}

  void sort(int64_t line) {
    const auto part = [line](auto* first, int64_t length) {
      return first != nullptr ? first + line * length : nullptr;
    };
    in_ = part(args_.array<Word>(Ordering::kIn), length_);
    out_ = part(args_.array<Word>(Ordering::kOut), kept_);
    in_positions_ = part(args_.array<int64_t>(Ordering::kInPositions), length_);
    out_positions_ = part(args_.array<int64_t>(Ordering::kOutPositions), kept_);
    if (kept_ <= length_ / 16) {
      select_from_best_blocks();
    } else if (is_in_order()) {
      store([](int64_t place) { return place; });
    } else if (kept_ == length_ && out_positions_ == nullptr) {
      sort_bare_keys();
    } else {
      sort_all_entries();
    }
  }

 private:
  // Stores the word at `index_at(place)` of the line at each place of the result.
  template <typename IndexAt>
  void store(const IndexAt& index_at) const {
    const int64_t kept = kept_;
    const int64_t first = args_.operation.first_position;
    for (int64_t place = 0; place < kept; ++place) out_[place] = in_[index_at(place)];
    if (out_positions_ == nullptr) return;
    for (int64_t place = 0; place < kept; ++place) {
      const int64_t index = index_at(place);
      out_positions_[place] = in_positions_ != nullptr ? in_positions_[index] : first + index;
    }
  }

  void store_least(std::span<Entry> entries) const {
    sort_keys(entries);
    store([entries](int64_t place) { return index_in_entry(entries[place]); });
  }

  // Every line of one call asks for the same `count`.
  std::span<Entry> room_for_entries(int64_t count) {
    if (!scratch_.defined()) scratch_ = Tensor::empty({count, sizeof(Entry)}, DType::kUInt8);
    return {static_cast<Entry*>(scratch_.raw_data()), static_cast<size_t>(count)};
  }

  bool is_in_order() const {
    constexpr int64_t kStretch = 256;
    const KeyOrder order = args_.operation.order;
    for (int64_t first = 1; first < length_; first += kStretch) {
      const int64_t end = std::min(first + kStretch, length_);
      Word descents = 0;
      for (int64_t i = first; i < end; ++i)
        descents += order.key_of(in_[i]) < order.key_of(in_[i - 1]) ? 1 : 0;
      if (descents != 0) return false;
    }
    return true;
  }

  // The least k words lie in the k blocks that have the least minima. So one pass of vectors leaves
  // few words to sort, whatever the order of the input.
  void select_from_best_blocks() {
    const KeyOrder order = args_.operation.order;
    const auto root = static_cast<uint64_t>(std::sqrt(length_ / kept_));
    const auto width = static_cast<int64_t>(std::max<uint64_t>(std::bit_ceil(root), 8));
    const int64_t block_count = ceil_div(length_, width);
    const std::span<Entry> room = room_for_entries(block_count + kept_ * width);
    const std::span<Entry> blocks = room.first(block_count);
    for (int64_t block = 0; block < block_count; ++block) {
      Word least = ~Word{0};
      for (int64_t i = block * width, end = std::min(i + width, length_); i < end; ++i)
        least = std::min(least, order.key_of(in_[i]));
      blocks[block] = sort_entry<Entry>(least, block);
    }
    sort_keys(blocks);
    const uint64_t bound = key_in_entry(blocks[kept_ - 1]);
    const std::span<Entry> candidates = room.subspan(block_count);
    size_t count = 0;
    for (const Entry& block : blocks.first(kept_)) {
      const int64_t first = index_in_entry(block) * width;
      for (int64_t i = first, end = std::min(first + width, length_); i < end; ++i) {
        const Word key = order.key_of(in_[i]);
        candidates[count] = sort_entry<Entry>(key, i);
        count += key <= bound ? 1 : 0;
      }
    }
    store_least(candidates.first(count));
  }

  void sort_all_entries() {
    const KeyOrder order = args_.operation.order;
    const std::span<Entry> entries = room_for_entries(length_);
    for (int64_t i = 0; i < std::ssize(entries); ++i)
      entries[i] = sort_entry<Entry>(order.key_of(in_[i]), i);
    store_least(entries);
  }

  // Equal keys stand for equal words, so the sort need not be stable. The exceptions are zeros and
  // NaNs, which are copied from the input afterwards.
  void sort_bare_keys() const {
    const KeyOrder order = args_.operation.order;
    const std::span<const Word> in(in_, length_);
    const std::span<Word> out(out_, length_);
    Word lost = 0;
    for (size_t i = 0; i < in.size(); ++i) {
      lost |= Word{order.is_lost_in_key(in[i])};
      out[i] = order.key_of(in[i]);
    }
    sort_keys(out);
    const auto first_with = [&](uint64_t key) {
      return lost != 0 ? std::ranges::lower_bound(out, static_cast<Word>(key)) : out.end();
    };
    const Word zero_key = order.key_of(Word{0});
    auto next_zero = first_with(zero_key);
    auto next_nan = first_with(order.nan_key);
    for (Word& key : out) key = order.word_of(key);
    if (lost == 0) return;
    for (const Word word : in) {
      if (order.key_of(word) == zero_key) *next_zero++ = word;
      if (order.is_nan(word)) *next_nan++ = word;
    }
  }

  CompactArgs<Ordering> args_;
  int64_t length_;
  int64_t kept_;
  const Word* in_ = nullptr;
  Word* out_ = nullptr;
  const int64_t* in_positions_ = nullptr;
  int64_t* out_positions_ = nullptr;
  Tensor scratch_;
};

template <typename Word, typename Entry>
void sort_lines_as(const CompactArgs<Ordering>& args, int64_t begin, int64_t end) {
  LineSorter<Word, Entry> sorter(args);
  for (int64_t line = begin; line < end; ++line) sorter.sort(line);
}

SHARDTENSOR_ALSO_IN_AVX2 void sort_lines_in_vectors(const CompactArgs<Ordering>& args,
                                                    int64_t begin, int64_t end) {
  if (args.dtype == DType::kUInt64) return sort_lines_as<uint64_t, WideKey>(args, begin, end);
  args.operation.length <= UINT32_MAX ? sort_lines_as<uint32_t, uint64_t>(args, begin, end)
                                      : sort_lines_as<uint32_t, WideKey>(args, begin, end);
}

}  // namespace

void sort_line_range(const CompactArgs<Ordering>& args, int64_t begin, int64_t end) {
  sort_lines_in_vectors(args, sort_short_lines(args, begin, end), end);
}

}  // namespace shardtensor::internal::cpu
