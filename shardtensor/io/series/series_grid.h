#pragma once

#include "shardtensor/io/series.h"

namespace shardtensor::internal {

/// The uniform grid of a series. Each member has an entry for each of its dimensions.
struct SeriesGrid {
  /// This counts the nodes, of which there is one more than there are cells.
  Shape nodes;
  std::vector<double> origin;
  std::vector<double> spacing;
};

/// Throws if the options contradict each other, or have a bad name or number.
void check_series_options(const SeriesOptions& options, const DeviceMesh& mesh);

/// Returns whether the options say where a grid is, or that it has cells.
bool has_grid_geometry(const SeriesOptions& options);
bool is_cell_field(const SeriesOptions& options, const std::string& name);

/// Returns the number of the grid's dimensions. Unless the options tell, it is the least that any
/// field but a single number has.
int grid_ndim(const SeriesOptions& options, const std::vector<NamedArray>& fields);

/// Returns the grid of `ndim` dimensions that the fields lie on. Throws unless there are some, and
/// all of them fit it.
SeriesGrid grid_of_fields(const SeriesOptions& options, int ndim,
                          const std::vector<NamedArray>& fields);

}  // namespace shardtensor::internal
