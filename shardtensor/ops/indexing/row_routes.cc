#include "shardtensor/ops/indexing/row_routes.h"

#include <algorithm>
#include <unordered_map>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Acts as `add_rows` does on zeros, but sums in the dtype of the `terms`.
void sum_rows(const Tensor& zeros, const Tensor& terms, int dim, const std::vector<int64_t>& rows) {
  if (zeros.dtype() == terms.dtype()) return add_rows(zeros, terms, dim, rows);
  const auto sums_at = [&](int64_t count, const std::vector<int64_t>& places) {
    Tensor sums =
        Tensor::zeros(with_extent(zeros.shape(), dim, count), terms.dtype(), terms.device());
    add_rows(sums, terms, dim, places);
    return sums;
  };
  const int64_t extent = zeros.shape()[dim];
  if (extent <= 4 * std::ssize(rows)) return cast(zeros.region(), sums_at(extent, rows).region());
  // Of a large table, only the rows that get a term are held in the wider dtype.
  std::unordered_map<int64_t, int64_t> place_of_row;
  std::vector<int64_t> distinct;
  std::vector<int64_t> places;
  places.reserve(rows.size());
  for (const int64_t row : rows) {
    const auto [entry, is_new] = place_of_row.try_emplace(row, std::ssize(distinct));
    if (is_new) distinct.push_back(row);
    places.push_back(entry->second);
  }
  add_rows(zeros, sums_at(std::ssize(distinct), places).astype(zeros.dtype()), dim, distinct);
}

}  // namespace

RowRoutes::RowRoutes(const DeviceMesh& mesh, const std::vector<int>& axes,
                     const std::vector<RowAddress>& wanted, const Fingerprint& specs)
    : places_(wanted.size()) {
  if (axes.empty() || !mesh.is_member()) {
    std::ranges::transform(wanted, places_.begin(), &RowAddress::row);
    return;
  }
  holders_.emplace(mesh, axes, specs);

  asked_ = list_distinct_rows(wanted, holders_->size(), places_);
  served_.starts = holders_->incoming_for(asked_.starts);
  const Peers::RowBuffers rows = {from_vector(asked_.rows, {asked_.rows.size()}),
                                  Tensor::empty({served_.starts.back()}, DType::kInt64)};
  holders_->exchange({&rows, 1}, asked_.starts, served_.starts, 0, /*is_metadata=*/true);
  served_.rows = rows.incoming.to_vector<int64_t>();
}

void RowRoutes::fetch(const Tensor& out, const Tensor& held, int dim) const {
  if (!holders_) return take_rows(out, held, dim, places_);
  const auto room_for = [&](const RowLists& listing) {
    return Tensor::empty(with_extent(held.shape(), dim, listing.starts.back()), held.dtype(),
                         held.device());
  };
  const Tensor outgoing = room_for(served_);
  const Tensor incoming = room_for(asked_);
  take_rows(outgoing, held, dim, served_.rows);
  holders_->exchange(std::array{Peers::RowBuffers{outgoing, incoming}}, served_.starts,
                     asked_.starts, dim);
  take_rows(out, incoming, dim, places_);
}

void RowRoutes::sum_into(const Tensor& held, const Tensor& updates, int dim) const {
  if (!holders_) return sum_rows(held, updates, dim, places_);
  const Tensor outgoing = Tensor::zeros(with_extent(held.shape(), dim, asked_.starts.back()),
                                        updates.dtype(), held.device());
  const Tensor incoming = Tensor::empty(with_extent(held.shape(), dim, served_.starts.back()),
                                        updates.dtype(), held.device());
  add_rows(outgoing, updates, dim, places_);
  holders_->exchange(std::array{Peers::RowBuffers{outgoing, incoming}}, asked_.starts,
                     served_.starts, dim);
  sum_rows(held, incoming, dim, served_.rows);
}

}  // namespace shardtensor::internal
