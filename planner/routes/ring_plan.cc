#include "shardtensor/planner/routes/ring_plan.h"

#include <algorithm>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

RingPlan plan_ring_turn(const Layout& queries, const Layout& keys, bool is_causal, int64_t width,
                        const Coordinate& place, int64_t step, const Box& chunk) {
  const int dim = keys.ndim() - 2;
  const int64_t pieces = keys.pieces(dim);
  const auto place_after = [&](int64_t steps) {
    Coordinate other = place;
    keys.move_to_piece(dim, (keys.piece_at(dim, place) + steps) % pieces, other);
    return other;
  };
  const auto block_between = [&](const Coordinate& holder, const Coordinate& reader) {
    const Box held = keys.box_at(holder);
    const Range readers = range_of(queries.box_at(reader), dim);
    Shape seen;
    for (int kept = 0; kept <= dim; ++kept) seen.push_back(held.shape[kept]);
    if (is_causal) seen[dim] = std::clamp<int64_t>(readers.end - held.offset[dim], 0, seen[dim]);
    const Box box = intersect(chunk, whole(seen));
    return box.empty() || readers.length() == 0 ? whole(Shape::filled(dim + 1, 0)) : box;
  };
  const Coordinate next = place_after(step);
  const Coordinate previous = place_after(pieces - step);
  RingPlan turn = {block_between(place, next),
                   block_between(previous, place),
                   0,
                   {.most_peers = 1, .is_one_to_one = true}};
  turn.first_incoming_key = keys.box_at(previous).offset[dim] + turn.incoming.offset[dim];

  const auto add = [&](std::vector<Message>& messages, const Coordinate& peer, int array,
                       Shape shape) {
    shape.push_back(width);
    if (shape.numel() != 0)
      messages.push_back({keys.topology().rank_at(peer), {array, whole(shape)}});
  };
  add(turn.plan.sends, next, RingPlan::kOutgoing, turn.outgoing.shape);
  add(turn.plan.receives, previous, RingPlan::kIncoming, turn.incoming.shape);
  return turn;
}

}  // namespace shardtensor::internal
