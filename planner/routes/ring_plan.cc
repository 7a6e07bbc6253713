#include "shardtensor/planner/routes/ring_plan.h"

#include <algorithm>
#include <vector>

namespace shardtensor::internal {
namespace {

// Moving queries takes a second message for their results, so it has to save more than a little.
constexpr double kMostWorkAfterBalancing = 0.9;

// Returns the number of pairs of a query i and a key j with j <= i + `diagonal`.
double causal_pairs(Range queries, Range keys, int64_t diagonal) {
  const auto triangle = [diagonal](int64_t query, int64_t key) {
    const auto side = static_cast<double>(std::max<int64_t>(query + diagonal - key, 0));
    return side * (side + 1) / 2;
  };
  return triangle(queries.end, keys.begin) - triangle(queries.begin, keys.begin) -
         triangle(queries.end, keys.end) + triangle(queries.begin, keys.end);
}

Range tokens_of_piece(const Layout& layout, int64_t piece) {
  const CutPoints cuts = layout.cut_points(layout.ndim() - 2);
  return {cuts[piece], cuts[piece + 1]};
}

}  // namespace

RingRoute::RingRoute(const Layout& queries, const Layout& keys, std::optional<int64_t> diagonal,
                     bool may_balance)
    : queries_(queries),
      keys_(keys),
      diagonal_(diagonal),
      dim_(keys.ndim() - 2),
      pieces_(keys.pieces(dim_)),
      key_steps_(pieces_ - 1) {
  // If further axes cut the queries, there are several rings, which all have to take equal steps.
  if (!diagonal || !may_balance || pieces_ == 1 || queries.pieces(dim_) != pieces_) return;
  const double unbalanced = count_steps_and_scores();
  is_balanced_ = true;
  if (count_steps_and_scores() < kMostWorkAfterBalancing * unbalanced) return;
  is_balanced_ = false;
  count_steps_and_scores();
}

double RingRoute::count_steps_and_scores() {
  key_steps_ = query_steps_ = 0;
  std::vector<double> scores(pieces_);
  for (int64_t reader = 0; reader < pieces_; ++reader) {
    const Range queries = tokens_of_piece(queries_, reader);
    for (int64_t holder = 0; holder < pieces_; ++holder) {
      const auto [sent, kept] = divide(queries, reader, holder);
      scores[reader] += causal_pairs(queries, sent, *diagonal_);
      scores[holder] += causal_pairs(queries, kept, *diagonal_);
      const int64_t step = (reader - holder + pieces_) % pieces_;
      if (sent.length() > 0) key_steps_ = std::max(key_steps_, step);
      if (kept.length() > 0) query_steps_ = std::max(query_steps_, pieces_ - step);
    }
  }
  return std::ranges::max(scores);
}

RingRoute::Division RingRoute::divide(Range queries, int64_t reader, int64_t holder) const {
  Range seen = tokens_of_piece(keys_, holder);
  if (diagonal_) seen.end = std::clamp(queries.end + *diagonal_, seen.begin, seen.end);
  if (queries.length() == 0) seen.end = seen.begin;
  int64_t cut = seen.end;
  if (is_balanced_ && 2 * (reader - holder) >= pieces_)
    cut = seen.begin + (2 * (reader - holder) == pieces_ ? seen.length() / 2 : 0);
  return {{seen.begin, cut}, {cut, seen.end}};
}

RingRoute::Division RingRoute::divide(const Coordinate& reader, const Coordinate& holder) const {
  return divide(range_of(queries_.box_at(reader), dim_), keys_.piece_at(dim_, reader),
                keys_.piece_at(dim_, holder));
}

Coordinate RingRoute::place_after(Coordinate place, int64_t steps) const {
  keys_.move_to_piece(dim_, (keys_.piece_at(dim_, place) + steps) % pieces_, place);
  return place;
}

Box RingRoute::block_between(RingSide side, const Coordinate& sender, const Coordinate& receiver,
                             const Box& chunk) const {
  const bool is_of_keys = side == RingSide::kKeys;
  const auto [sent, kept] = is_of_keys ? divide(receiver, sender) : divide(sender, receiver);
  const Range tokens =
      is_of_keys ? Range{sent.begin, kept.end} : range_of(queries_.box_at(sender), dim_);
  const Shape held = keys_.box_at(sender).shape;
  Shape shape;
  for (int dim = 0; dim < dim_; ++dim) shape.push_back(held[dim]);
  shape.push_back(tokens.length());
  Box box = intersect(chunk, whole(shape));
  if (box.empty() || (is_of_keys ? sent : kept).length() == 0)
    return whole(Shape::filled(dim_ + 1, 0));
  if (is_of_keys && kept.length() > 0) {
    // The first half of the keys is spread over all turns, as the other rank's work is.
    const auto [begin, end] = range_of(box, dim_);
    box.offset[dim_] = begin / 2;
    box.shape[dim_] = end / 2 - begin / 2;
  }
  box.offset[dim_] += tokens.begin;
  return box;
}

RingPlan RingRoute::plan_turn(RingSide side, const Coordinate& place, int64_t step,
                              const Box& chunk, int64_t width) const {
  const Coordinate next = place_after(place, step);
  const Coordinate previous = place_after(place, pieces_ - step);
  RingPlan turn = {block_between(side, place, next, chunk),
                   block_between(side, previous, place, chunk),
                   {.most_peers = 1, .is_one_to_one = true}};
  const auto add = [&](std::vector<Message>& messages, const Coordinate& peer, int array,
                       const Box& block) {
    if (const int64_t count = block.shape.numel() * width; count != 0)
      messages.push_back({keys_.topology().rank_at(peer), {array, whole({count})}});
  };
  add(turn.plan.sends, next, RingPlan::kOutgoing, turn.outgoing);
  add(turn.plan.receives, previous, RingPlan::kIncoming, turn.incoming);
  return turn;
}

Range RingRoute::keys_for_visitors(const Coordinate& place, int64_t step) const {
  return divide(place_after(place, pieces_ - step), place).kept;
}

}  // namespace shardtensor::internal
