#pragma once

// This header says which cells `for_each_cell` visits, and how each field lies against them.

#include <concepts>
#include <cstdint>
#include <optional>
#include <utility>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor {

/// Selects some of the cells of a grid, by their global indices. The default selects all.
struct Cells {
  /// If this is set, only the cells within it are visited.
  std::optional<Box> box = std::nullopt;
  /// This many cells are left out at the ends of each dimension, so `{1, 1}` is the interior.
  PerDimension<int64_t> margin = {};
  /// This is the distance between cells along each dimension, counted from the first that is left.
  Shape step = {};
  /// If this is 0 or 1, only the cells whose indices add up to an even or an odd number are
  /// visited.
  std::optional<int> color = std::nullopt;
};

/// Says whether a field has about as many cells as are visited, or more, or fewer.
enum class Resolution : uint8_t { kSame, kFiner, kCoarser };

/// A field together with the way in which a kernel uses it. The functions below make these, and may
/// be nested.
template <Resolution kResolution = Resolution::kSame>
struct CellField {
  ShardTensor tensor;
  Shape ratio = {};
  int component_dim = 0;
  bool is_constant = false;
};

namespace internal {

inline CellField<> as_cell_field(ShardTensor tensor) { return {std::move(tensor)}; }
template <Resolution kResolution>
CellField<kResolution> as_cell_field(CellField<kResolution> field) {
  return field;
}

template <Resolution kResolution>
CellField<kResolution> with_ratio(const CellField<>& field, const Shape& ratio) {
  return {field.tensor, ratio, field.component_dim, field.is_constant};
}

}  // namespace internal

/// Marks an input as lying on a finer grid. Cell `i` reads it around `i * ratio`. There is one
/// ratio for each dimension of the cells, and they are 2 by default.
template <typename Field>
CellField<Resolution::kFiner> finer(const Field& field, const Shape& ratio = {}) {
  return internal::with_ratio<Resolution::kFiner>(internal::as_cell_field(field), ratio);
}

/// Marks an input as lying on a coarser grid. Cell `i` reads it around `i / ratio`, rounded down.
template <typename Field>
CellField<Resolution::kCoarser> coarser(const Field& field, const Shape& ratio = {}) {
  return internal::with_ratio<Resolution::kCoarser>(internal::as_cell_field(field), ratio);
}

/// Says that a field's components lie along `dim`, and not along its first dimension.
template <typename Field>
auto components_along(const Field& field, int dim) {
  auto marked = internal::as_cell_field(field);
  marked.component_dim = dim;
  return marked;
}

/// Promises that an input has not changed since its ghost cells were last filled, so that they are
/// not sent again. The kernel throws if the library itself has written to it since then.
template <typename Field>
auto as_constant(const Field& field) {
  auto marked = internal::as_cell_field(field);
  marked.is_constant = true;
  return marked;
}

/// Returns a spec for a staggered or finer grid of this `shape`, whose shards lie over those of
/// `spec`. A kernel can use fields under both without moving either. That holds for a coarser
/// grid only if `spec` is cut at multiples of the ratio. The call does not communicate.
ShardSpec aligned_spec(const ShardSpec& spec, const Shape& shape);

}  // namespace shardtensor
