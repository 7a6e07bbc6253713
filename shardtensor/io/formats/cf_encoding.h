#pragma once

// The CF conventions pack values and mark missing ones with the attributes scale_factor,
// add_offset, _Unsigned, _FillValue and missing_value. This file reads them as xarray does.

#include <complex>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Says how an array's stored elements give the values that its writer meant.
struct CfEncoding {
  /// The stored bytes are elements of this dtype, whose sign `_Unsigned` may have changed.
  DType element_dtype;
  DType decoded_dtype;
  /// Elements that equal one of these values are missing. The list holds no NaN.
  std::vector<std::complex<double>> fill_values = {};
  std::optional<double> scale_factor = {};
  std::optional<double> add_offset = {};
};

/// Reads an array's encoding from its attributes, and throws if one has a value that cannot be
/// applied.
CfEncoding cf_encoding_of(const StoreNode& array);

/// Returns the attributes that a Zarr v3 copy of the stored elements needs, so that xarray reads
/// the same values from it.
std::string attributes_for_zarr3(const StoredEntry& array);

}  // namespace shardtensor::internal
