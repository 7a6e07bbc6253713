#pragma once

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// Throws unless libnetcdf can safely open `file`, which starts with the signature of a classic,
/// 64-bit offset or CDF-5 file. Returns the size below which the file would lack elements.
///
/// libnetcdf allocates whatever a header's counts say, and reads zeros beyond the end of a file. It
/// does not tell where a variable lies, so this function steps through the header itself.
int64_t check_netcdf_header(const ByteSource& file);

}  // namespace shardtensor::internal
