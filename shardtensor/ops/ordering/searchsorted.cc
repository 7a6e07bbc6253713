// The values that are searched for are called *needles*. If the sorted lines stay cut, each needle
// travels to the rank that has its place, and its index travels back.

#include <array>

#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/ordering.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing/row_selection.h"
#include "shardtensor/ops/ordering.h"
#include "shardtensor/ops/ordering/lines.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Returns the specs of the sorted lines and of the needles, which cut the batch alike.
std::array<ShardSpec, 2> specs_for_search(const ShardTensor& sorted, const ShardTensor& needles) {
  const int last = sorted.ndim() - 1;
  SpecBuilder lines(resolved_spec(sorted));
  SpecBuilder asked(resolved_spec(needles));
  // Sending the lines costs less than sending the needles, unless they are more than a rank's
  // share.
  if (sorted.shape().numel() <= needles.shape().numel() / lines.pieces(last))
    lines.unshard(last, Replicate());
  if (last == 0) return {lines.spec(), asked.spec()};

  const auto cuts_batch = [last](Placement one) { return one.is_shard() && one.dim() != last; };
  std::vector<Placement> of_lines = lines.placements;
  std::vector<Placement> of_needles = asked.placements;
  for (size_t axis = 0; axis < of_lines.size(); ++axis) {
    if (of_lines[axis].is_replicate() && cuts_batch(of_needles[axis]))
      of_lines[axis] = of_needles[axis];
    if (cuts_batch(of_lines[axis]) || cuts_batch(of_needles[axis]))
      of_needles[axis] = of_lines[axis];
  }
  const auto placed = [](const SpecBuilder& builder, const std::vector<Placement>& placements) {
    return ShardSpec(builder.mesh,
                     builder.spec().layout().with_placements(operation(), placements));
  };
  const ShardSpec line_spec = placed(lines, of_lines);
  asked = SpecBuilder(placed(asked, of_needles));
  for (int dim = 0; dim < last; ++dim) asked.lengths[dim] = line_spec.layout().piece_lengths(dim);
  return {line_spec, asked.spec()};
}

// Returns the last element of each piece of the lines, replicated. It leaves out empty pieces, and
// the piece that ends the lines.
Tensor ends_of_pieces(const ShardTensor& sorted) {
  const int last = sorted.ndim() - 1;
  std::vector<int64_t> lengths = sorted.spec().layout().piece_lengths(last);
  int64_t remaining = sorted.shape()[last];
  int64_t count = 0;
  for (int64_t& length : lengths) {
    remaining -= length;
    length = length != 0 && remaining != 0 ? 1 : 0;
    count += length;
  }
  SpecBuilder builder(sorted.spec());
  const ShardSpec spec = builder.resize(last, count, std::move(lengths)).spec();
  const ShardTensor ends = from_part(spec, sorted.dtype(), [&] {
    const int64_t length = sorted.local().shape()[last];
    return sorted.local().slice(last, length - spec.local_box().shape[last], length);
  });
  return reshard_if_needed(ends, builder.unshard(last, Replicate()).spec()).local();
}

// Sends the needles that `by_peer` lists to those peers, and puts their answers in `found`.
void ask_peers(const Peers& peers, const ShardTensor& sorted, const Needles& needles,
               RowLists by_peer, const Tensor& found) {
  const int last = sorted.ndim() - 1;
  const Device device = sorted.device();
  const Starts& sent = by_peer.starts;
  const Starts received = peers.incoming_for(sent);
  const RowMap packing(std::move(by_peer.rows));
  const int64_t count = packing.size();

  const auto list = [device](int64_t size, DType dtype) {
    return Tensor::empty({size}, dtype, device);
  };
  const DType word = needles.words.dtype();
  std::vector<Peers::RowBuffers> asked;
  asked.push_back({list(count, word), list(received.back(), word)});
  packing.take(asked[0].outgoing, reshaped(needles.words, {needles.words.numel()}), 0);
  const bool is_batched = last > 0;
  if (is_batched) {
    std::vector<int64_t> lines = packing.rows();
    for (int64_t& line : lines) line /= needles.words.shape()[1];
    asked.push_back({from_vector(lines, {count}).to(device), list(received.back(), DType::kInt64)});
  }
  peers.exchange(asked, sent, received);
  const Peers::RowBuffers answers = {
      search_lines(as_words(lines_along(sorted.local(), last)), needles.order,
                   {.words = asked[0].incoming,
                    .order = needles.order,
                    .counts_equal = needles.counts_equal,
                    .lines = is_batched ? asked[1].incoming : Tensor()},
                   sorted.local_box().offset[last]),
      list(count, DType::kInt64)};
  peers.exchange({&answers, 1}, received, sent);
  packing.put(found, answers.incoming, 0);
}

// Searches lines that are cut into pieces, on a member of the mesh.
Tensor search_among_peers(const ShardTensor& sorted, const Needles& needles) {
  const int last = sorted.ndim() - 1;
  const Layout& layout = sorted.spec().layout();
  const Peers peers(sorted.mesh(), cutting_axes(layout, last), layout.fingerprint());
  const std::vector<int64_t> lengths = layout.piece_lengths(last);
  std::vector<int64_t> holders;
  for (int64_t piece = 0; piece < peers.size(); ++piece) {
    if (lengths[piece] != 0) holders.push_back(piece);
  }
  const Tensor ends = as_words(lines_along(ends_of_pieces(sorted), last));
  std::vector<int64_t> destinations =
      search_lines(ends, needles.order, needles).to_vector<int64_t>();
  for (int64_t& destination : destinations) destination = holders[destination];

  // If one rank would get far more than its share of the needles, they travel in several rounds.
  constexpr int64_t kLeastShare = 1 << 16;
  ProcessGroup& members = *sorted.mesh().state().cpu_members();
  const int64_t count = std::ssize(destinations);
  const int64_t load = peers.incoming_for(rows_by_peer(destinations, peers.size()).starts).back();
  const int64_t share = std::max(largest_among(members, count), kLeastShare);
  const int64_t rounds = largest_among(members, load) > 2 * share ? peers.size() : 1;
  Tensor found = Tensor::empty({count}, DType::kInt64, sorted.device());
  for (int64_t round = 0; round < rounds; ++round) {
    const int64_t first = count * round / rounds;
    const int64_t end = count * (round + 1) / rounds;
    RowLists by_peer =
        rows_by_peer({destinations.begin() + first, destinations.begin() + end}, peers.size());
    for (int64_t& row : by_peer.rows) row += first;
    ask_peers(peers, sorted, needles, std::move(by_peer), found);
  }
  return found;
}

// The inputs are the sorted lines and the needles, of one dtype. The result has no derivative.
class SearchSorted final : public Primitive {
 public:
  explicit SearchSorted(bool counts_equal) : counts_equal_(counts_equal) {}

  uint64_t hash() const override { return hash_of("SearchSorted", counts_equal_); }

  Tensors evaluate(Inputs inputs) const override {
    const int last = inputs[0].ndim() - 1;
    const std::array<ShardSpec, 2> specs = specs_for_search(inputs[0], inputs[1]);
    if (inputs[1].shape().numel() == 0) return {allocate(operation(), specs[1], DType::kInt64)};
    permit_row_exchange(specs[0], last);
    const ShardTensor sorted = reshard_if_needed(inputs[0], specs[0]);
    const Tensor part = reshard_if_needed(inputs[1], specs[1]).local();
    return {from_part(specs[1], DType::kInt64, [&] {
      const Needles needles = {
          .words = as_words(last > 0 ? lines_along(part, last) : reshaped(part, {1, part.numel()})),
          .order = key_order(sorted.dtype(), SortOrder::kAscending),
          .counts_equal = counts_equal_};
      const Tensor found =
          specs[0].layout().pieces(last) > 1
              ? search_among_peers(sorted, needles)
              : search_lines(as_words(lines_along(sorted.local(), last)), needles.order, needles);
      return reshaped(found, part.shape());
    })};
  }

 private:
  bool counts_equal_;
};

}  // namespace

ShardTensor searchsorted(const Operand& sorted, const Operand& values,
                         const SearchsortedOptions& options) {
  constexpr const char* kName = "searchsorted";
  const DeviceMesh& mesh = mesh_among(kName, std::array{&sorted, &values});
  const DType weak = result_type(std::array{&sorted, &values});
  // A number keeps its own dtype, except that int64 and uint64 would be promoted to float64.
  const std::vector<ShardTensor> operands =
      weak == DType::kUInt64
          ? on_one_mesh(kName, Operands{sorted, values})
          : std::vector{on_mesh(kName, sorted, mesh), on_mesh(kName, values, mesh)};
  const OperatorCall call(kName, operands);
  const Shape& lines = operands[0].shape();
  const Shape& asked = operands[1].shape();
  const int last = lines.size() - 1;
  if (last < 0) throw_invalid_argument("the sorted tensor has to have a dimension");
  if (last > 0 &&
      (asked.size() != lines.size() || without_dim(asked, last) != without_dim(lines, last))) {
    throw_invalid_argument(
        "the values have to have the dimensions %s and then one more, as the sorted tensor has",
        to_string(without_dim(lines, last)));
  }
  // A number is rounded as it is in a comparison, but an integer of any size is searched exactly.
  const DType dtype = is_inexact(weak) ? weak : result_type(operands);
  require_ordered(dtype);
  return dispatch(SearchSorted(options.right),
                  std::array{converted_to(operands[0].detach(), dtype),
                             converted_to(operands[1].detach(), dtype)});
}

}  // namespace shardtensor
