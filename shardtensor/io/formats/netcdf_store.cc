#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NETCDF

#include "shardtensor/io/errors.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

std::unique_ptr<StoreNode> open_classic_netcdf(const std::string&) { fail_io("is not read yet"); }

}  // namespace shardtensor::internal

#endif
