#include "shardtensor/planner/routes/row_plan.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <numeric>
#include <utility>

namespace shardtensor::internal {

Starts starts_of(const std::vector<int64_t>& counts) {
  Starts starts = {0};
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(starts));
  return starts;
}

std::vector<PeerRows> ranges_of_peers(const std::vector<int>& peers, const Starts& starts) {
  std::vector<PeerRows> ranges;
  for (size_t peer = 0; peer < peers.size(); ++peer) {
    if (starts[peer + 1] != starts[peer])
      ranges.push_back({peers[peer], starts[peer], starts[peer + 1] - starts[peer]});
  }
  return ranges;
}

CommPlan plan_rows(std::span<const PeerRows> sent, std::span<const PeerRows> received,
                   std::span<const Shape> shapes, int dim, int most_peers) {
  const auto messages_of = [&](std::span<const PeerRows> ranges, int side) {
    std::vector<Message> messages;
    for (const auto& [peer, first, count] : ranges) {
      for (int pair = 0; pair < std::ssize(shapes); ++pair) {
        Box rows = whole(shapes[pair]);
        rows.offset[dim] = first;
        rows.shape[dim] = count;
        if (!rows.empty()) messages.push_back({peer, {2 * pair + side, rows}});
      }
    }
    return messages;
  };
  return {.sends = messages_of(sent, 0),
          .receives = messages_of(received, 1),
          .most_peers = most_peers,
          .is_one_to_one = true};
}

// The table has the position of each row that has appeared. Rows from a short range index it
// directly, and others through a hash with linear probing.
std::vector<int64_t> number_distinct_rows(std::span<int64_t> rows) {
  std::vector<int64_t> distinct;
  if (rows.empty()) return distinct;
  const auto [lowest, highest] = std::ranges::minmax(rows);
  const int bits = std::countr_zero(std::bit_ceil(2 * rows.size()));
  const bool is_direct = (highest - lowest) >> bits < 2;
  constexpr int64_t kAbsent = -1;
  std::vector<int64_t> table(is_direct ? highest - lowest + 1 : int64_t{1} << bits, kAbsent);
  distinct.reserve(std::min(rows.size(), table.size()));
  for (int64_t& row : rows) {
    uint64_t slot =
        is_direct ? row - lowest : static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15 >> (64 - bits);
    while (!is_direct && table[slot] != kAbsent && distinct[table[slot]] != row)
      slot = (slot + 1) & (table.size() - 1);
    if (table[slot] == kAbsent) {
      table[slot] = std::ssize(distinct);
      distinct.push_back(row);
    }
    row = table[slot];
  }
  return distinct;
}

RowLists rows_by_peer(const std::vector<int64_t>& destinations, int64_t peers) {
  std::vector<int64_t> counts(peers);
  for (const int64_t peer : destinations) ++counts[peer];
  RowLists lists = {std::vector<int64_t>(destinations.size()), starts_of(counts)};
  Starts next = lists.starts;
  for (int64_t row = 0; row < std::ssize(destinations); ++row)
    lists.rows[next[destinations[row]]++] = row;
  return lists;
}

RowRequests::RowRequests(std::vector<int64_t> wanted, const Starts& holders, int64_t own)
    : own_rows(std::move(wanted)) {
  const int64_t first = holders[own];
  const auto is_other = [first, count = holders[own + 1] - first](int64_t row) {
    return static_cast<uint64_t>(row - first) >= static_cast<uint64_t>(count);
  };
  const int64_t total = std::ssize(own_rows);
  const int64_t others = std::ranges::count_if(own_rows, is_other);
  if (others != 0) {
    // Each row is written to both sides, since a branch on random indices would be mispredicted.
    own_places.resize(total - others + 1);
    other_places.resize(others + 1);
    positions.resize(others + 1);
    for (int64_t place = 0, other = 0; place < total; ++place) {
      const int64_t row = own_rows[place];
      own_rows[place - other] = positions[other] = row;
      own_places[place - other] = other_places[other] = place;
      other += is_other(row) ? 1 : 0;
    }
    own_rows.resize(total - others);
    own_places.pop_back();
    other_places.pop_back();
    positions.pop_back();
  }
  for (int64_t& row : own_rows) row -= first;

  std::vector<int64_t> distinct = number_distinct_rows(positions);
  HolderFinder holder_of(holders);
  std::vector<int64_t> counts(holders.size() - 1);
  for (const int64_t row : distinct) ++counts[holder_of(row)];
  asked.starts = starts_of(counts);
  Starts next = asked.starts;
  asked.rows.resize(distinct.size());
  first_places.resize(counts.size());
  bool is_in_ranges = std::ssize(distinct) == others;
  for (int64_t number = 0; number < std::ssize(distinct); ++number) {
    const int64_t holder = holder_of(distinct[number]);
    const int64_t earlier = next[holder] - asked.starts[holder];
    if (earlier == 0) first_places[holder] = other_places[number];
    is_in_ranges = is_in_ranges && other_places[number] == first_places[holder] + earlier;
    asked.rows[next[holder]] = distinct[number] - holders[holder];
    distinct[number] = next[holder]++;
  }
  if (is_in_ranges) {
    other_places = std::vector<int64_t>();
    positions = std::vector<int64_t>();
  } else {
    first_places.clear();
    for (int64_t& position : positions) position = distinct[position];
  }
}

}  // namespace shardtensor::internal
