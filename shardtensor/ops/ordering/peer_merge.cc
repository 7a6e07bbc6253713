// The peers first agree on the key at each cut of the merged line, by counting. Words with that
// very key are then shared out in the order of their peers. So the cuts are met exactly, even if
// all keys are equal.

#include "shardtensor/ops/ordering/peer_merge.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Counts the words of each line that precede each of its `keys`. All lines have equally many keys.
std::vector<int64_t> count_preceding(const Tensor& sorted, const KeyOrder& order,
                                     const std::vector<uint64_t>& keys, bool counts_equal) {
  if (keys.empty()) return {};
  const int64_t lines = sorted.shape()[0];
  const Tensor words =
      as_dtype(from_vector(keys, {lines, std::ssize(keys) / lines}), sorted.dtype());
  const Needles needles = {.words = sorted.device().is_cpu() ? words : words.to(sorted.device()),
                           .counts_equal = counts_equal};
  return search_lines(sorted, order, needles).to_vector<int64_t>();
}

std::vector<int64_t> summed_among(const Peers& peers, const std::vector<int64_t>& counts) {
  const Tensor own = from_vector(counts, {counts.size()});
  const Tensor totals = Tensor::empty(own.shape(), own.dtype());
  const Box all = whole(own.shape());
  peers.run(plan_all_reduce({std::make_shared<const std::vector<int>>(peers.ranks()),
                             static_cast<int>(peers.own())},
                            ReduceOp::kSum, {0, all}, {1, all}),
            std::array{own.region(), totals.region()}, /*is_metadata=*/true);
  return totals.to_vector<int64_t>();
}

// Returns, for each line and each cut, the greatest key that at most `cut` words of all the peers
// are less than. Each round finds some more of its bits, by trying all their values.
std::vector<uint64_t> keys_at_cuts(const Peers& peers, const Tensor& sorted, const KeyOrder& order,
                                   const Starts& cuts, int64_t most_lines) {
  constexpr int64_t kMostTrials = 1 << 13;
  int bits = 8;
  while (bits > 1 && (most_lines * std::ssize(cuts)) << bits > kMostTrials) bits /= 2;
  const size_t digits = size_t{1} << bits;
  std::vector<uint64_t> keys(sorted.shape()[0] * cuts.size());
  std::vector<uint64_t> trials(keys.size() * digits);
  for (int64_t shift = 8 * item_size(sorted.dtype()) - bits; shift >= 0; shift -= bits) {
    for (size_t trial = 0; trial < trials.size(); ++trial)
      trials[trial] = keys[trial >> bits] | (trial & (digits - 1)) << shift;
    const std::vector<int64_t> totals =
        summed_among(peers, count_preceding(sorted, order, trials, /*counts_equal=*/false));
    for (size_t trial = 0; trial < trials.size(); ++trial) {
      if (totals[trial] <= cuts[(trial >> bits) % cuts.size()]) keys[trial >> bits] = trials[trial];
    }
  }
  return keys;
}

// Holds two numbers for each peer and each line, which are about the two ends of a range.
class RangeTable {
 public:
  RangeTable(int64_t peers, int64_t lines)
      : lines_(lines), numbers_(Tensor::empty({peers, lines, 2}, DType::kInt64)) {}

  int64_t& at(int64_t peer, int64_t line, int end) const {
    return numbers_.elements<int64_t>()[2 * (peer * lines_ + line) + end];
  }
  int64_t length(int64_t peer, int64_t line) const { return at(peer, line, 1) - at(peer, line, 0); }

  // Sends each peer its part, and returns the parts that the peers have for this rank.
  RangeTable exchanged(const Peers& peers) const {
    RangeTable received(peers.size(), lines_);
    Starts one_each(peers.size() + 1);
    std::iota(one_each.begin(), one_each.end(), 0);
    const Peers::RowBuffers buffers = {numbers_, received.numbers_};
    peers.exchange({&buffers, 1}, one_each, one_each, 0, /*is_metadata=*/true);
    return received;
  }

 private:
  int64_t lines_;
  Tensor numbers_;
};

// Returns the range of each peer's sorted lines that this rank has to get.
RangeTable ranges_to_receive(const Peers& peers, const Tensor& sorted, const KeyOrder& order,
                             const Starts& cuts, int64_t most_lines) {
  const int64_t lines = sorted.shape()[0];
  const std::vector<uint64_t> keys = keys_at_cuts(peers, sorted, order, cuts, most_lines);
  // Returns how many words of each peer precede the keys at this rank's two cuts.
  const auto counts_of_peers = [&](bool counts_equal) {
    const std::vector<int64_t> counts = count_preceding(sorted, order, keys, counts_equal);
    const RangeTable table(peers.size(), lines);
    for (int64_t peer = 0; peer < peers.size(); ++peer) {
      for (int64_t line = 0; line < lines; ++line) {
        for (const int end : {0, 1})
          table.at(peer, line, end) = counts[line * cuts.size() + peer + end];
      }
    }
    return table.exchanged(peers);
  };
  RangeTable ranges = counts_of_peers(/*counts_equal=*/false);
  const RangeTable with_equal = counts_of_peers(/*counts_equal=*/true);
  for (int64_t line = 0; line < lines; ++line) {
    for (const int end : {0, 1}) {
      int64_t missing = cuts[peers.own() + end];
      for (int64_t peer = 0; peer < peers.size(); ++peer) missing -= ranges.at(peer, line, end);
      for (int64_t peer = 0; peer < peers.size(); ++peer) {
        int64_t& bound = ranges.at(peer, line, end);
        const int64_t taken = std::min(missing, with_equal.at(peer, line, end) - bound);
        bound += taken;
        missing -= taken;
      }
    }
  }
  return ranges;
}

}  // namespace

SortLines merge_among_peers(const Peers& peers, SortLines own, DType dtype, const KeyOrder& order,
                            const Starts& cuts, int64_t most_lines) {
  const int64_t lines = own.words.shape()[0];
  const bool has_positions = own.positions.defined();
  const RangeTable incoming = ranges_to_receive(peers, own.words, order, cuts, most_lines);
  const RangeTable outgoing = incoming.exchanged(peers);

  // Each line arrives as one sorted run from each peer. `runs` has where they all begin.
  std::vector<PeerRows> sent;
  std::vector<PeerRows> received;
  Starts runs = {0};
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t peer = 0; peer < peers.size(); ++peer) {
      const int rank = peers.ranks()[peer];
      sent.push_back({rank, line * own.words.shape()[1] + outgoing.at(peer, line, 0),
                      outgoing.length(peer, line)});
      received.push_back({rank, runs.back(), incoming.length(peer, line)});
      runs.push_back(runs.back() + incoming.length(peer, line));
    }
  }
  const Shape shape = {lines, cuts[peers.own() + 1] - cuts[peers.own()]};
  own.words = from_words(own.words, dtype);
  SortLines merged = SortLines::empty(shape, own.words, has_positions);
  const auto flat = [](const Tensor& tensor) {
    return reshaped(tensor, {tensor.numel()}).region();
  };
  std::vector<Region> arrays = {flat(own.words), flat(merged.words)};
  if (has_positions) arrays.insert(arrays.end(), {flat(own.positions), flat(merged.positions)});
  const std::vector<Shape> shapes(arrays.size() / 2, arrays[0].shape);
  peers.run(plan_rows(sent, received, shapes, 0, static_cast<int>(peers.size())), arrays);
  own = {};

  merged.words = as_words(merged.words);
  SortLines spare = SortLines::empty(shape, merged.words, has_positions);
  for (int64_t width = 1; width < peers.size(); width *= 2) {
    for (int64_t line = 0; line < lines; ++line) {
      const auto start = [&](int64_t run) {
        return runs[line * peers.size() + std::min(run, peers.size())];
      };
      for (int64_t run = 0; run < peers.size(); run += 2 * width)
        merge_runs(spare, merged, order, start(run), start(run + width), start(run + 2 * width));
    }
    std::swap(merged, spare);
  }
  return merged;
}

}  // namespace shardtensor::internal
