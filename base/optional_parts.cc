#include "shardtensor/base/optional_parts.h"

#include <algorithm>
#include <string>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/build_options.h"

namespace shardtensor::internal {
namespace {

using enum OptionalPart;

constexpr BuildOption kOptions[] = {
    {kBlosc, "SHARDTENSOR_BLOSC", SHARDTENSOR_WITH_BLOSC != 0, "the Blosc codec"},
    {kBz2, "SHARDTENSOR_BZ2", SHARDTENSOR_WITH_BZ2 != 0, "the BZ2 codec"},
    {kCuda, "SHARDTENSOR_CUDA", SHARDTENSOR_WITH_CUDA != 0, "GPUs and the NCCL backend"},
    {kDlpack, "SHARDTENSOR_DLPACK", SHARDTENSOR_WITH_DLPACK != 0, "DLPack exchange"},
    {kFftw, "SHARDTENSOR_FFTW", SHARDTENSOR_WITH_FFTW != 0, "fast transforms of any length"},
    {kFftwMpi, "SHARDTENSOR_FFTW_MPI", SHARDTENSOR_WITH_FFTW_MPI != 0,
     "the benchmark beside FFTW-MPI"},
    {kGloo, "SHARDTENSOR_GLOO", SHARDTENSOR_WITH_GLOO != 0, "the Gloo backend"},
    {kHdf5, "SHARDTENSOR_HDF5", SHARDTENSOR_WITH_HDF5 != 0, "HDF5 and NetCDF-4 files"},
    {kHighway, "SHARDTENSOR_HIGHWAY", SHARDTENSOR_WITH_HIGHWAY != 0, "fast elementwise functions"},
    {kJson, "SHARDTENSOR_JSON", SHARDTENSOR_WITH_JSON != 0,
     "traces, safetensors files and TensorDict folders"},
    {kLz4, "SHARDTENSOR_LZ4", SHARDTENSOR_WITH_LZ4 != 0, "the LZ4 codec"},
    {kLzf, "SHARDTENSOR_LZF", SHARDTENSOR_WITH_LZF != 0, "the LZF codec"},
    {kNanoflann, "SHARDTENSOR_NANOFLANN", SHARDTENSOR_WITH_NANOFLANN != 0, "fast neighbour search"},
    {kNetcdf, "SHARDTENSOR_NETCDF", SHARDTENSOR_WITH_NETCDF != 0, "classic NetCDF files"},
    {kNpz, "SHARDTENSOR_NPZ", SHARDTENSOR_WITH_NPZ != 0, ".npz files and zipped Zarr"},
    {kOnednn, "SHARDTENSOR_ONEDNN", SHARDTENSOR_WITH_ONEDNN != 0,
     "fast float32 convolutions and products"},
    {kOpenblas, "SHARDTENSOR_OPENBLAS", SHARDTENSOR_WITH_OPENBLAS != 0,
     "fast products and factorisations"},
    {kOpenmp, "SHARDTENSOR_OPENMP", SHARDTENSOR_WITH_OPENMP != 0, "several threads in a rank"},
    {kXbyak, "SHARDTENSOR_XBYAK", SHARDTENSOR_WITH_XBYAK != 0, "machine code for compiled steps"},
    {kZarr, "SHARDTENSOR_ZARR", SHARDTENSOR_WITH_ZARR != 0, "Zarr arrays and checkpoints"},
};

const BuildOption& option_of(OptionalPart part) {
  return *std::ranges::find(kOptions, part, &BuildOption::part);
}

}  // namespace

std::span<const BuildOption> build_options() { return kOptions; }

bool has_part(OptionalPart part) { return option_of(part).is_on; }

void fail_missing_part(std::string_view operation, OptionalPart part) {
  const BuildOption& option = option_of(part);
  fail(ErrorCode::kUnavailable,
       "%s: this build of shardtensor leaves out %s; build it again with %s=ON",
       std::string(operation), option.provides, option.name);
}

}  // namespace shardtensor::internal
