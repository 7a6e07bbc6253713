// The factories of `SparseMatrix` check their arrays, and turn them into coordinates.

#include <array>
#include <string>
#include <utility>

#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/ops/sparse.h"
#include "shardtensor/ops/sparse/pattern.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor {

using namespace internal;

namespace {

// Returns the spec of a list as long as `model`, on the axes that shard `rows`. It keeps the cuts
// of `model` if that has the same axes.
ShardSpec list_on_axes_of(const ShardSpec& rows, const ShardSpec& model) {
  const bool is_alike = cutting_axes(model.layout(), 0) == cutting_axes(rows.layout(), 0);
  return SpecBuilder(rows)
      .resize(0, model.shape()[0], is_alike ? SpecBuilder(model).lengths[0] : Starts())
      .spec();
}

// This class takes one factory's call from its checks to its pattern.
class SparseAssembler {
 public:
  SparseAssembler(const ShardSpec& spec, const SparseOptions& options)
      : rows_(checked_row_spec(spec)),
        columns_(list_on_axes_of(rows_, checked_row_spec(options.columns.value_or(spec)))),
        everyone_(spec.mesh().state().require_metadata_group(operation())) {
    if (options.columns) require_mesh(options.columns->mesh());
    permit_row_exchange(rows_, 0);
  }

  const ShardSpec& rows() const { return rows_; }

  void require_entries(const ShardTensor& columns, const ShardTensor& values) const {
    require_mesh(values.mesh());
    require_index_list("the list of columns", columns);
    require_equally_many("columns", columns, values);
  }

  static void require_equally_many(const char* name, const ShardTensor& list,
                                   const ShardTensor& values) {
    if (list.shape() != values.shape())
      throw_invalid_argument(
          "the %s have the shape %s and the values %s; pass one of each per entry", name,
          to_string(list.shape()), to_string(values.shape()));
  }

  // Throws on every rank unless each has passed as many entries in `list` as in `values`.
  static void require_same_counts(const char* name, const ShardTensor& list,
                                  const ShardTensor& values) {
    if (list.ndim() != 1 || values.ndim() != 1) return;
    for (const int rank : list.mesh().ranks()) {
      const int64_t count = list.spec().box(rank).shape[0];
      if (const int64_t other = values.spec().box(rank).shape[0]; other != count)
        throw_invalid_argument("rank %d has %d %s and %d values; pass one of each per entry", rank,
                               count, name, other);
    }
  }

  // Throws on every rank if any has a `problem`.
  void agree(const std::string& problem) const { throw_first_problem(everyone_, problem); }

  // Returns this rank's part of an index list under `given`. `extent` has the rows or the columns.
  std::vector<int64_t> checked(const char* name, const ShardTensor& list, const ShardSpec& given,
                               int64_t extent) const {
    std::vector<int64_t> indices = own_indices(list, given);
    const std::optional<int64_t> bad = first_outside(indices, 0, extent);
    agree(!bad ? ""
               : absl::StrFormat("entry %d has the %s %s, which is out of range for a matrix of %d "
                                 "rows and %d columns; indices are global, and count from 0",
                                 given.local_box().offset[0] + *bad, name,
                                 index_text(indices[*bad], list.dtype()), rows_.shape()[0],
                                 columns_.shape()[0]));
    return indices;
  }

  // Says what is wrong, if anything, with the ranges of this rank's rows among `count` entries.
  // `has_first` and `has_last` say whether these rows have to begin and to end those entries.
  std::string problem_in(std::span<const int64_t> begins, std::span<const int64_t> ends,
                         int64_t count, bool has_first, bool has_last) const {
    const int64_t first_row = rows_.local_box().offset[0];
    for (int64_t row = 0; row < std::ssize(begins); ++row) {
      const auto text = [&](const std::string& remedy) {
        return absl::StrFormat("row %d has the entries from %d up to %d, but %s", first_row + row,
                               begins[row], ends[row], remedy);
      };
      if (row == 0 && has_first && begins[row] != 0) return text("row_starts has to begin at 0");
      if (ends[row] < begins[row]) return text("row_starts must not decrease");
      if (row + 1 == std::ssize(begins) && has_last && ends[row] != count)
        return text(absl::StrFormat("row_starts has to end at the number of values, %d", count));
    }
    return "";
  }

  // Returns the row of each entry in the ranges of this rank's rows.
  std::vector<int64_t> rows_of_entries(std::span<const int64_t> begins,
                                       std::span<const int64_t> ends) const {
    std::vector<int64_t> rows;
    if (!begins.empty()) rows.reserve(ends.back() - begins.front());
    const int64_t first_row = rows_.local_box().offset[0];
    for (int64_t row = 0; row < std::ssize(begins); ++row)
      rows.insert(rows.end(), ends[row] - begins[row], first_row + row);
    return rows;
  }

  std::shared_ptr<const SparsePattern> pattern(const ShardSpec& given, std::vector<int64_t> rows,
                                               const ShardTensor& columns, uint64_t lineage) const {
    SparseCoordinates entries = {std::move(rows),
                                 checked("column", columns, given, columns_.shape()[0])};
    const LineageScope scope(&rows_.mesh().state(), lineage);
    return std::make_shared<const SparsePattern>(RowSpecs::Pair{columns_, rows_}, given,
                                                 std::move(entries), lineage);
  }

 private:
  void require_mesh(const DeviceMesh& mesh) const {
    if (mesh != rows_.mesh())
      throw_invalid_argument("the rows are on %s, but another argument is on %s; use one mesh",
                             to_string(rows_.mesh()), to_string(mesh));
  }

  ShardSpec rows_;
  ShardSpec columns_;
  ProcessGroup& everyone_;
};

}  // namespace

SparseMatrix SparseMatrix::from_coo(const ShardSpec& spec, const ShardTensor& rows,
                                    const ShardTensor& columns, const ShardTensor& values,
                                    const SparseOptions& options) {
  const std::array operands = {rows, columns, values};
  const OperatorCall call("from_coo", operands);
  const SparseAssembler assembler(spec, options);
  require_index_list("the list of rows", rows);
  assembler.require_entries(columns, values);
  SparseAssembler::require_equally_many("rows", rows, values);
  const ShardSpec given = list_on_axes_of(assembler.rows(), values.spec());
  return {assembler.pattern(given, assembler.checked("row", rows, given, spec.shape()[0]), columns,
                            hash_of("from_coo", lineage_of(rows), lineage_of(columns))),
          values};
}

SparseMatrix SparseMatrix::from_local_coo(const ShardSpec& spec, const Tensor& rows,
                                          const Tensor& columns, const Tensor& values,
                                          const SparseOptions& options) {
  const OperatorCall call("from_local_coo", spec);
  const ShardTensor all_rows = joined_list(rows, spec.mesh());
  const ShardTensor all_columns = joined_list(columns, spec.mesh());
  const ShardTensor all_values = joined_list(values, spec.mesh());
  SparseAssembler::require_same_counts("rows", all_rows, all_values);
  SparseAssembler::require_same_counts("columns", all_columns, all_values);
  return from_coo(spec, all_rows, all_columns, all_values, options);
}

SparseMatrix SparseMatrix::from_csr(const ShardSpec& spec, const ShardTensor& row_starts,
                                    const ShardTensor& columns, const ShardTensor& values,
                                    const SparseOptions& options) {
  const std::array operands = {row_starts, columns, values};
  const OperatorCall call("from_csr", operands);
  const SparseAssembler assembler(spec, options);
  require_index_list("row_starts", row_starts);
  assembler.require_entries(columns, values);
  const ShardSpec& rows = assembler.rows();
  const int64_t height = rows.shape()[0];
  const int64_t count = values.shape()[0];
  if (row_starts.shape()[0] != height + 1)
    throw_invalid_argument("row_starts has %d elements, but %d rows need %d", row_starts.shape()[0],
                           height, height + 1);
  if (height == 0 && count != 0)
    throw_invalid_argument("there are %d values, but no rows for them", count);
  const std::vector<int64_t> begins = own_indices(slice(row_starts, 0, 0, height), rows);
  const std::vector<int64_t> ends = own_indices(slice(row_starts, 0, 1, height + 1), rows);
  const int64_t first_row = rows.local_box().offset[0];
  assembler.agree(assembler.problem_in(begins, ends, count, /*has_first=*/first_row == 0,
                                       /*has_last=*/first_row + std::ssize(begins) == height));
  std::vector<int64_t> own_rows = assembler.rows_of_entries(begins, ends);
  const ShardSpec given =
      SpecBuilder(rows).resize(0, count, gather_by_piece(rows, 0, std::ssize(own_rows))).spec();
  return {assembler.pattern(given, std::move(own_rows), columns,
                            hash_of("from_csr", lineage_of(row_starts), lineage_of(columns))),
          values};
}

SparseMatrix SparseMatrix::from_local_csr(const ShardSpec& spec, const Tensor& row_starts,
                                          const Tensor& columns, const Tensor& values,
                                          const SparseOptions& options) {
  const OperatorCall call("from_local_csr", spec);
  const SparseAssembler assembler(spec, options);
  const ShardSpec& rows = assembler.rows();
  const DeviceMesh& mesh = rows.mesh();
  const ShardTensor all_starts = joined_list(row_starts, mesh, rows.placements());
  const ShardTensor all_columns = joined_list(columns, mesh, rows.placements());
  const ShardTensor all_values = joined_list(values, mesh, rows.placements());
  require_index_list("row_starts", all_starts);
  SparseAssembler::require_same_counts("columns", all_columns, all_values);
  assembler.require_entries(all_columns, all_values);
  for (const int rank : mesh.ranks()) {
    const int64_t height = rows.box(rank).shape[0];
    if (const int64_t length = all_starts.spec().box(rank).shape[0]; length != height + 1)
      throw_invalid_argument("row_starts has %d elements on rank %d, but its %d rows need %d",
                             length, rank, height, height + 1);
    if (const int64_t count = all_values.spec().box(rank).shape[0]; height == 0 && count != 0)
      throw_invalid_argument("rank %d has %d values, but no rows for them", rank, count);
  }
  const std::vector<int64_t> starts = own_indices(all_starts, all_starts.spec());
  const std::span begins = std::span(starts).first(rows.local_box().shape[0]);
  const std::span ends = std::span(starts).last(begins.size());
  assembler.agree(assembler.problem_in(begins, ends, all_values.local().numel(),
                                       /*has_first=*/true, /*has_last=*/true));
  return {assembler.pattern(all_values.spec(), assembler.rows_of_entries(begins, ends), all_columns,
                            lineage_of(all_columns)),
          all_values};
}

}  // namespace shardtensor
