#pragma once

// libnetcdf is loaded at its first use, since it brings dozens of libraries with it, and would take
// the place of a host's own. If the host has one, we call that.

#include <netcdf.h>

#include <mutex>

namespace shardtensor::internal {

struct NetcdfFunctions {
  decltype(&nc__open) open;
  decltype(&nc_close) close;
  decltype(&nc_strerror) strerror;
  decltype(&nc_inq_format) inq_format;
  decltype(&nc_inq_nvars) inq_nvars;
  decltype(&nc_inq_dim) inq_dim;
  decltype(&nc_inq_var) inq_var;
  decltype(&nc_inq_varnatts) inq_varnatts;
  decltype(&nc_inq_attname) inq_attname;
  decltype(&nc_inq_att) inq_att;
  decltype(&nc_get_att) get_att;
  decltype(&nc_get_vara) get_vara;
};

/// Returns whether libnetcdf can be loaded and started.
bool can_use_libnetcdf();

/// Gives access to libnetcdf, which is not thread-safe, and keeps our other threads out of it. The
/// first lock loads the library, or throws. Locks may not be nested.
class NetcdfLock {
 public:
  NetcdfLock();

  const NetcdfFunctions* operator->() const { return &functions_; }

  /// Throws if `status`, which a function has returned, is an error.
  void check(int status) const;

 private:
  const NetcdfFunctions& functions_;
  std::lock_guard<std::mutex> guard_;
};

}  // namespace shardtensor::internal
