#include "shardtensor/ops/particles.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/peers.h"
#include "shardtensor/ops/points/coordinates.h"
#include "shardtensor/planner/routes/row_plan.h"
#include "shardtensor/planner/routes/runs.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

using Fields = std::vector<ShardTensor>;

// Returns the spec of a field that every axis shards, with `counts` rows per rank. A rank's piece
// is then its place in the mesh.
ShardSpec spec_of(const DeviceMesh& mesh, const Shape& shape, const std::vector<int64_t>& counts) {
  std::vector<std::vector<int64_t>> lengths(shape.size());
  lengths[0] = counts;
  return ShardSpec(mesh, shape, std::vector(mesh.shape().size(), Shard(0)), std::move(lengths));
}

// Returns the spec that the rows start under. It has the cuts of the first field whose rows every
// axis shards, or else the default cuts.
ShardSpec rows_spec(const Fields& fields) {
  const DeviceMesh& mesh = fields[0].mesh();
  for (const ShardTensor& field : fields) {
    if (field.ndim() == 0 || field.shape()[0] != fields[0].shape()[0])
      throw_invalid_argument("all have to have a first dimension of one extent, and %s does not",
                             to_string(field));
  }
  const auto found = std::ranges::find_if(fields, [&](const ShardTensor& field) {
    return field.spec().layout().pieces(0) == mesh.shape().numel();
  });
  return spec_of(
      mesh, {fields[0].shape()[0]},
      found != fields.end() ? found->spec().layout().piece_lengths(0) : std::vector<int64_t>());
}

// Returns this rank's entries of a tensor that has one per row.
template <typename T>
std::vector<T> entries_of(const ShardTensor& list, const ShardSpec& rows) {
  const Tensor part = reshard_if_needed(list, rows).local();
  return compact_on_cpu(part, dtype_of<T>()).template to_vector<T>();
}

// Plans and runs the exchange of rows between the ranks.
class Migration {
 public:
  // `pieces` has the destination shard of each of this rank's rows.
  Migration(const Fields& fields, const ShardSpec& rows, const std::vector<int64_t>& pieces)
      : before_(rows.layout().piece_lengths(0)) {
    const DeviceMesh& mesh = rows.mesh();
    if (before_.size() > 1) permit_communication([] { return "move rows between ranks"; });
    if (mesh.is_member()) {
      RowLists lists = rows_by_peer(pieces, std::ssize(before_));
      order_ = std::move(lists.rows);
      sent_ = std::move(lists.starts);
      Fingerprint specs = rows.layout().fingerprint();
      for (const ShardTensor& field : fields)
        specs.whole = Hash().add(specs.whole).add(field.dtype()).add_all(field.shape()).value();
      std::vector<int> axes(mesh.shape().size());
      std::iota(axes.begin(), axes.end(), 0);
      received_ = peers_.emplace(mesh, axes, specs).incoming_for(sent_);
    }
    after_ = gather_by_piece(rows, 0, received_.back());
  }

  Tensors forward(Inputs fields) const {
    Tensors results;
    std::vector<Peers::RowBuffers> row_buffers;
    for (const ShardTensor& field : fields) {
      const Tensor part =
          reshard_if_needed(field, spec_of(field.mesh(), field.shape(), before_)).local();
      results.push_back(
          allocate(operation(), spec_of(field.mesh(), field.shape(), after_), field.dtype()));
      row_buffers.push_back(
          {is_in_order() ? part : Tensor::empty(part.shape(), part.dtype(), part.device()),
           results.back().local()});
      if (!is_in_order()) take_rows(row_buffers.back().outgoing, part, 0, order_);
    }
    if (peers_) peers_->exchange(row_buffers, sent_, received_);
    return results;
  }

  ShardTensor backward(const ShardTensor& gradient) const {
    const DeviceMesh& mesh = gradient.mesh();
    const Tensor part =
        reshard_if_needed(gradient, spec_of(mesh, gradient.shape(), after_)).local();
    ShardTensor result =
        allocate(operation(), spec_of(mesh, gradient.shape(), before_), part.dtype());
    if (!peers_) return result;
    const Peers::RowBuffers buffers = {
        part, Tensor::empty(result.local().shape(), part.dtype(), part.device())};
    peers_->exchange({&buffers, 1}, received_, sent_);
    result.local().fill(0);
    add_rows(result.local(), buffers.incoming, 0, order_);
    return result;
  }

 private:
  bool is_in_order() const { return std::ranges::is_sorted(order_); }

  // These count the rows of each shard, before and after the move.
  std::vector<int64_t> before_;
  std::vector<int64_t> after_;
  // This lists this rank's rows, sorted by destination.
  std::vector<int64_t> order_;
  Starts sent_;
  Starts received_ = {0};
  std::optional<Peers> peers_;
};

// This primitive moves the rows of several fields in one round, or with `is_reversed` moves those
// of one back.
class MigrateRows final : public Primitive {
 public:
  // `lineage` is the lineage of the tensor that decided where the rows go.
  MigrateRows(std::shared_ptr<const Migration> migration, uint64_t lineage, bool is_reversed)
      : migration_(std::move(migration)), lineage_(lineage), is_reversed_(is_reversed) {}

  uint64_t hash() const override { return hash_of("MigrateRows", lineage_, is_reversed_); }
  bool output_depends_on_inputs(int output, Inputs inputs) const override {
    return is_differentiated(inputs[output]);
  }

  Tensors evaluate(Inputs fields) const override {
    return is_reversed_ ? Tensors{migration_->backward(fields[0])} : migration_->forward(fields);
  }

  Tensors vjp(const BackwardContext& context) const override {
    return each_moved(context.gradients, !is_reversed_);
  }
  Tensors jvp(const ForwardContext& context) const override {
    return each_moved(context.tangents, is_reversed_);
  }

 private:
  Tensors each_moved(Inputs fields, bool is_reversed) const {
    Tensors results;
    for (const ShardTensor& field : fields) {
      results.push_back(field.defined()
                            ? dispatch(MigrateRows(migration_, lineage_, is_reversed), field)
                            : field);
    }
    return results;
  }

  std::shared_ptr<const Migration> migration_;
  uint64_t lineage_;
  bool is_reversed_;
};

Fields moved(const Fields& fields, const ShardSpec& rows, const std::vector<int64_t>& pieces,
             uint64_t lineage) {
  const auto migration = std::make_shared<const Migration>(fields, rows, pieces);
  const Tensors results =
      dispatch_all(MigrateRows(migration, lineage, /*is_reversed=*/false), fields);
  return {results.begin(), results.end()};
}

std::vector<int64_t> pieces_by_count(const ShardSpec& rows) {
  const ShardSpec even(rows.mesh(), rows.shape(), rows.placements(), Cuts::balanced());
  const CutPoints points = even.layout().cut_points(0);
  const auto [begin, end] = range_of(rows.local_box(), 0);
  std::vector<int64_t> pieces;
  for (int64_t piece = 0; piece < points.pieces(); ++piece)
    pieces.resize(std::clamp(points[piece + 1], begin, end) - begin, piece);
  return pieces;
}

// A row goes where its middle falls, with the weights laid end to end.
std::vector<int64_t> pieces_by_weight(const ShardSpec& rows, const std::vector<double>& weights) {
  const auto bad = std::ranges::find_if(weights, [](double weight) { return !(weight >= 0); });
  const double own =
      bad != weights.end() ? *bad : std::accumulate(weights.begin(), weights.end(), 0.0);
  const std::vector<double> totals = gather_by_piece(rows, 0, own);
  const MeshState& mesh = rows.mesh().state();
  double total = 0;
  double start = 0;
  for (int piece = 0; piece < std::ssize(totals); ++piece) {
    if (mesh.coordinate && piece == mesh.topology.index_at(*mesh.coordinate)) start = total;
    total += totals[piece];
    if (!(totals[piece] >= 0) || std::isinf(total))
      throw_invalid_argument(
          "weights and their sum have to be finite and not negative, but rank %d comes to %g",
          mesh.topology.rank_at(piece), totals[piece]);
  }
  if (total == 0) return pieces_by_count(rows);

  const auto count = static_cast<double>(totals.size());
  std::vector<int64_t> pieces;
  pieces.reserve(weights.size());
  // The weights are summed as the totals were, so that rounding cannot put a row beyond the next
  // rank's first.
  double before = 0;
  for (const double weight : weights) {
    const double middle = start + (before + weight / 2);
    pieces.push_back(static_cast<int64_t>(std::min(middle / total * count, count - 1)));
    before += weight;
  }
  return pieces;
}

Fields with_list(const char* name, Fields fields, const ShardTensor& list) {
  if (fields.empty()) fail_argument("%s: got no fields; pass at least one", name);
  fields.push_back(list);
  return fields;
}

}  // namespace

Fields migrate(const Fields& fields, const ShardTensor& destination) {
  const Fields operands = with_list("migrate", fields, destination);
  const OperatorCall call("migrate", operands);
  const Kind kind = kind_of(destination.dtype());
  if (destination.ndim() != 1 || (kind != Kind::kSigned && kind != Kind::kUnsigned))
    throw_invalid_argument(
        "the destination, %s, has to be one-dimensional, and of an integer dtype",
        to_string(destination));
  const ShardSpec rows = rows_spec(operands);
  const MeshState& mesh = rows.mesh().state();
  std::vector<int64_t> piece_of_rank(mesh.world.size(), -1);
  for (int piece = 0; piece < mesh.topology.size(); ++piece)
    piece_of_rank[mesh.topology.rank_at(piece)] = piece;
  std::vector<int64_t> pieces = entries_of<int64_t>(destination, rows);
  std::string problem;
  for (int64_t row = 0; row < std::ssize(pieces) && problem.empty(); ++row) {
    const int64_t rank = pieces[row];
    pieces[row] = rank >= 0 && rank < std::ssize(piece_of_rank) ? piece_of_rank[rank] : -1;
    if (pieces[row] < 0)
      problem = absl::StrFormat("row %d is to go to rank %d, which is not in the mesh",
                                rows.local_box().offset[0] + row, rank);
  }
  throw_first_problem(mesh.require_metadata_group(operation()), problem);
  return moved(fields, rows, pieces, lineage_of(destination));
}

Fields rebalance(const Fields& fields) {
  const OperatorCall call("rebalance", fields);
  const ShardSpec rows = rows_spec(fields);
  return moved(fields, rows, pieces_by_count(rows), /*lineage=*/0);
}

Fields rebalance(const Fields& fields, const ShardTensor& weight) {
  const Fields operands = with_list("rebalance", fields, weight);
  const OperatorCall call("rebalance", operands);
  if (weight.ndim() != 1 || is_complex(weight.dtype()))
    throw_invalid_argument("the weight, %s, has to be one-dimensional and real", to_string(weight));
  const ShardSpec rows = rows_spec(operands);
  return moved(fields, rows, pieces_by_weight(rows, entries_of<double>(weight, rows)),
               lineage_of(weight));
}

}  // namespace shardtensor
