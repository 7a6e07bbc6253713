#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NETCDF

#include "shardtensor/io/formats/netcdf_library.h"

#include <dlfcn.h>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/hdf5_library.h"

namespace shardtensor::internal {
namespace {

void* load_libnetcdf() {
  void* library = dlopen("libnetcdf.so", RTLD_NOW);
  if (library != nullptr) return library;
  const std::string reason = dlerror();
  // A host with no development files has only a numbered name. Our functions are the same in all.
  constexpr int kNewestNumber = 30;
  constexpr int kOldestNumber = 11;
  for (int number = kNewestNumber; number >= kOldestNumber && library == nullptr; --number)
    library = dlopen(absl::StrFormat("libnetcdf.so.%d", number).c_str(), RTLD_NOW);
  if (library == nullptr) {
    fail(ErrorCode::kUnavailable,
         "is a classic NetCDF file, and libnetcdf cannot be loaded (%s); install it, or add its "
         "folder to LD_LIBRARY_PATH",
         reason);
  }
  return library;
}

template <typename Function>
void find_netcdf_function(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) {
    fail(ErrorCode::kUnavailable,
         "is a classic NetCDF file, and this program's libnetcdf lacks %s; link a shared one, or "
         "hide a static one with -Wl,--exclude-libs,ALL",
         name);
  }
}

NetcdfFunctions start_libnetcdf() {
  const bool is_the_hosts = dlsym(RTLD_DEFAULT, "nc_close") != nullptr;
  void* library = is_the_hosts ? RTLD_DEFAULT : load_libnetcdf();
  NetcdfFunctions functions = {};
  find_netcdf_function(library, "nc__open", functions.open);
  find_netcdf_function(library, "nc_close", functions.close);
  find_netcdf_function(library, "nc_strerror", functions.strerror);
  find_netcdf_function(library, "nc_inq_format", functions.inq_format);
  find_netcdf_function(library, "nc_inq_nvars", functions.inq_nvars);
  find_netcdf_function(library, "nc_inq_dim", functions.inq_dim);
  find_netcdf_function(library, "nc_inq_var", functions.inq_var);
  find_netcdf_function(library, "nc_inq_varnatts", functions.inq_varnatts);
  find_netcdf_function(library, "nc_inq_attname", functions.inq_attname);
  find_netcdf_function(library, "nc_inq_att", functions.inq_att);
  find_netcdf_function(library, "nc_get_att", functions.get_att);
  find_netcdf_function(library, "nc_get_vara", functions.get_vara);
  // As it starts, libnetcdf removes HDF5's error handler. A host that uses libnetcdf relies on
  // that. For any other host, the lock puts the handler back.
  if (is_the_hosts) return functions;
  int (*initialize)() = nullptr;
  find_netcdf_function(library, "nc_initialize", initialize);
  require_one_hdf5();
  const Hdf5Lock lock;
  if (const int status = initialize(); status != NC_NOERR) {
    fail(ErrorCode::kUnavailable, "is a classic NetCDF file, and libnetcdf cannot start (%s)",
         functions.strerror(status));
  }
  return functions;
}

const NetcdfFunctions& netcdf_functions() {
  static const NetcdfFunctions kFunctions = start_libnetcdf();
  return kFunctions;
}

constinit std::mutex netcdf_mutex;

}  // namespace

bool can_use_libnetcdf() {
  try {
    netcdf_functions();
    return true;
  } catch (const Error&) {
    return false;
  }
}

NetcdfLock::NetcdfLock() : functions_(netcdf_functions()), guard_(netcdf_mutex) {}

void NetcdfLock::check(int status) const {
  if (status != NC_NOERR)
    fail_io("cannot be read by libnetcdf (%s); write or copy it again",
            functions_.strerror(status));
}

}  // namespace shardtensor::internal

#endif
