#pragma once

// The attributes by which the CF conventions pack values and mark missing ones, as xarray reads
// them: scale_factor, add_offset, _Unsigned, _FillValue and missing_value.

#include <complex>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// How an array's stored elements give the values that its writer meant.
struct CfEncoding {
  /// The stored bytes are elements of this dtype, whose sign `_Unsigned` may have changed.
  DType element_dtype;
  DType decoded_dtype;
  /// Elements that equal one of these are missing. None is NaN.
  std::vector<std::complex<double>> fill_values = {};
  std::optional<double> scale_factor = {};
  std::optional<double> add_offset = {};
};

/// Throws if an attribute has a value that cannot be applied.
CfEncoding cf_encoding_of(const Stored& array);

/// The attributes under which the same stored elements mean the same to xarray in Zarr v3.
std::string attributes_for_zarr3(const StoredEntry& array);

}  // namespace shardtensor::internal
