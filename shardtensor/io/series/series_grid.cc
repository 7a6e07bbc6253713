#include "shardtensor/io/series/series_grid.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/named_arrays.h"

namespace shardtensor::internal {
namespace {

std::vector<double> for_each_grid_dimension(const char* what, const std::vector<double>& given,
                                            int ndim, double otherwise) {
  if (given.size() <= 1) return std::vector<double>(ndim, given.empty() ? otherwise : given[0]);
  if (std::ssize(given) != ndim) {
    fail_argument(
        "cannot have the %s [%s] for %d dimensions; give a number for each, or one for all", what,
        absl::StrJoin(given, ", "), ndim);
  }
  return given;
}

}  // namespace

void check_series_options(const SeriesOptions& options, const DeviceMesh& mesh) {
  check_dimension_names(options.dimensions);
  check_written_attributes(options.attributes);
  check_written_attributes(options.time_attributes);
  check_named_arrays(options.coordinates, mesh);
  if (!std::ranges::all_of(options.origin, [](double x) { return std::isfinite(x); }) ||
      !std::ranges::all_of(options.spacing, [](double h) { return std::isfinite(h) && h != 0; })) {
    fail_argument(
        "cannot have the origin [%s] with the spacing [%s]; give finite numbers, and spacings "
        "other than 0",
        absl::StrJoin(options.origin, ", "), absl::StrJoin(options.spacing, ", "));
  }
  if (!options.positions.empty() && has_grid_geometry(options))
    fail_argument("cannot have both particles and a grid; write a series for each");
  if (options.resume_after && options.overwrite)
    fail_argument("cannot be both resumed and overwritten; give resume_after or overwrite");
  if (options.resume_after && std::isnan(*options.resume_after))
    fail_argument("cannot be resumed after NaN; give the time of the checkpoint");
}

bool has_grid_geometry(const SeriesOptions& options) {
  return !options.origin.empty() || !options.spacing.empty() || !options.cell_fields.empty();
}

bool is_cell_field(const SeriesOptions& options, const std::string& name) {
  return std::ranges::count(options.cell_fields, name) != 0;
}

int grid_ndim(const SeriesOptions& options, const std::vector<NamedArray>& fields) {
  if (!options.dimensions.empty()) return static_cast<int>(options.dimensions.size());
  if (const size_t given = std::max(options.origin.size(), options.spacing.size()); given > 1)
    return static_cast<int>(given);
  int least = kMaxDims;
  for (const NamedArray& field : fields) {
    if (field.values.ndim() > 0) least = std::min(least, field.values.ndim());
  }
  return least;
}

SeriesGrid grid_of_fields(const SeriesOptions& options, int ndim,
                          const std::vector<NamedArray>& fields) {
  if (fields.empty()) fail_argument("has no field that lies on its grid; give one");
  const auto describe = [&](const NamedArray& field) {
    return absl::StrFormat("%s of shape %s on the %s", in_quotes(field.name),
                           to_string(field.values.shape()),
                           is_cell_field(options, field.name) ? "cells" : "nodes");
  };
  const auto nodes_of = [&](const NamedArray& field) {
    if (field.values.ndim() < ndim) {
      fail_argument("cannot have %s of a grid of %d dimensions; leave it out", describe(field),
                    ndim);
    }
    Shape nodes;
    for (int dim = 0; dim < ndim; ++dim)
      nodes.push_back(field.values.shape()[dim] + (is_cell_field(options, field.name) ? 1 : 0));
    return nodes;
  };
  const Shape nodes = nodes_of(fields[0]);
  for (const NamedArray& field : fields) {
    if (nodes_of(field) == nodes) continue;
    fail_argument(
        "cannot have both %s and %s of one grid, which has one more node than cells along each "
        "dimension; check cell_fields, or write a series for each",
        describe(fields[0]), describe(field));
  }
  return {nodes, for_each_grid_dimension("origin", options.origin, ndim, 0),
          for_each_grid_dimension("spacing", options.spacing, ndim, 1)};
}

}  // namespace shardtensor::internal
