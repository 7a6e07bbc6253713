// A sorting network compares the same places whatever the keys are. So each lane of a vector can
// sort a line of its own.

#include "shardtensor/kernels/cpu/sorting_network.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "shardtensor/base/util/avx2.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int kLongestNetworkLine = 256;
constexpr int kNetworkLanes = 8;

struct Comparator {
  int low;
  int high;
};

// This is Batcher's merge exchange.
std::vector<Comparator> network_for(int length) {
  std::vector<Comparator> network;
  const int top = static_cast<int>(std::bit_ceil<unsigned>(length)) / 2;
  for (int bit = top; bit > 0; bit /= 2) {
    const auto add_round = [&](int distance, int wanted_bit) {
      for (int low = 0; low + distance < length; ++low) {
        if ((low & bit) == wanted_bit) network.push_back({low, low + distance});
      }
    };
    add_round(bit, 0);
    for (int reach = top; reach > bit; reach /= 2) add_round(reach - bit, bit);
  }
  return network;
}

// Sorts `kNetworkLanes` consecutive lines at a time.
template <typename Word>
class NetworkSorter {
 public:
  explicit NetworkSorter(const CompactArgs<Ordering>& args)
      : args_(args),
        length_(static_cast<int>(args.operation.length)),
        network_(network_for(length_)) {}

  void sort(int64_t first_line) {
    const KeyOrder order = args_.operation.order;
    const int length = length_;
    const Word* in = args_.array<Word>(Ordering::kIn) + first_line * length;
    Word lost = 0;
    for (int i = 0; i < kNetworkLanes * length; ++i) {
      lost |= Word{order.is_lost_in_key(in[i])};
      by_line_[i] = order.key_of(in[i]);
    }
    for (int place = 0; place < length; ++place) {
      for (int lane = 0; lane < kNetworkLanes; ++lane)
        keys_[place][lane] = by_line_[lane * length + place];
    }
    const bool are_keys_enough = lost == 0 && args_.data[Ordering::kOutPositions] == nullptr;
    are_keys_enough ? sort_bare_keys(first_line) : sort_with_indices(first_line);
  }

 private:
  void sort_bare_keys(int64_t first_line) {
    for (const Comparator comparator : network_) {
      const int low = comparator.low;
      const int high = comparator.high;
#pragma omp simd
      for (int lane = 0; lane < kNetworkLanes; ++lane) {
        const Word a = keys_[low][lane];
        const Word b = keys_[high][lane];
        keys_[low][lane] = b < a ? b : a;
        keys_[high][lane] = b < a ? a : b;
      }
    }
    const KeyOrder order = args_.operation.order;
    const int64_t kept = args_.operation.kept;
    Word* out = args_.array<Word>(Ordering::kOut) + first_line * kept;
    for (int64_t place = 0; place < kept; ++place) {
      for (int lane = 0; lane < kNetworkLanes; ++lane)
        out[lane * kept + place] = keys_[place][lane];
    }
    for (int64_t i = 0; i < kNetworkLanes * kept; ++i) out[i] = order.word_of(out[i]);
  }

  // The indices break ties, which makes the sort stable.
  void sort_with_indices(int64_t first_line) {
    for (int place = 0; place < length_; ++place) std::ranges::fill(indices_[place], Word(place));
    for (const Comparator comparator : network_) {
      const int low = comparator.low;
      const int high = comparator.high;
#pragma omp simd
      for (int lane = 0; lane < kNetworkLanes; ++lane) {
        const Word a = keys_[low][lane];
        const Word b = keys_[high][lane];
        const Word of_a = indices_[low][lane];
        const Word of_b = indices_[high][lane];
        // Compilers vectorise these masks, but not the plainer conditions.
        const auto mask = [](bool holds) { return holds ? ~Word{0} : Word{0}; };
        const Word swaps = mask(b < a) | (mask(a == b) & mask(of_b < of_a));
        keys_[low][lane] = a ^ ((a ^ b) & swaps);
        keys_[high][lane] = b ^ ((a ^ b) & swaps);
        indices_[low][lane] = of_a ^ ((of_a ^ of_b) & swaps);
        indices_[high][lane] = of_b ^ ((of_a ^ of_b) & swaps);
      }
    }
    const Ordering sort = args_.operation;
    const Word* in = args_.array<Word>(Ordering::kIn);
    Word* out = args_.array<Word>(Ordering::kOut);
    const int64_t* in_positions = args_.array<int64_t>(Ordering::kInPositions);
    int64_t* out_positions = args_.array<int64_t>(Ordering::kOutPositions);
    for (int lane = 0; lane < kNetworkLanes; ++lane) {
      for (int64_t place = 0; place < sort.kept; ++place) {
        const auto index = static_cast<int64_t>(indices_[place][lane]);
        const int64_t from = (first_line + lane) * sort.length + index;
        const int64_t to = (first_line + lane) * sort.kept + place;
        out[to] = in[from];
        if (out_positions == nullptr) continue;
        out_positions[to] =
            in_positions != nullptr ? in_positions[from] : sort.first_position + index;
      }
    }
  }

  alignas(64) Word by_line_[kNetworkLanes * kLongestNetworkLine] = {};
  Word keys_[kLongestNetworkLine][kNetworkLanes] = {};
  Word indices_[kLongestNetworkLine][kNetworkLanes] = {};
  CompactArgs<Ordering> args_;
  int length_;
  std::vector<Comparator> network_;
};

template <typename Word>
void sort_by_network(const CompactArgs<Ordering>& args, int64_t begin, int64_t end) {
  NetworkSorter<Word> sorter(args);
  for (int64_t line = begin; line < end; line += kNetworkLanes) sorter.sort(line);
}

SHARDTENSOR_ALSO_IN_AVX2 void sort_in_lanes(const CompactArgs<Ordering>& args, int64_t begin,
                                            int64_t end) {
  args.dtype == DType::kUInt64 ? sort_by_network<uint64_t>(args, begin, end)
                               : sort_by_network<uint32_t>(args, begin, end);
}

}  // namespace

int64_t sort_short_lines(const CompactArgs<Ordering>& args, int64_t begin, int64_t end) {
  if (args.operation.length > kLongestNetworkLine || end - begin < kNetworkLanes) return begin;
  end -= (end - begin) % kNetworkLanes;
  sort_in_lanes(args, begin, end);
  return end;
}

}  // namespace shardtensor::internal::cpu
