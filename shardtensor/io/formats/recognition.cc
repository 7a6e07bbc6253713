#include "shardtensor/io/formats/recognition.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

using namespace std::string_view_literals;

constexpr const char* kTorchPickleError =
    "is a PyTorch pickle, which only Python can read; convert its state dict with "
    "safetensors.torch.save_file({k: v.contiguous().clone() for k, v in torch.load(IN, "
    "map_location='cpu', weights_only=True).items()}, 'model.safetensors')";
constexpr const char* kTiffError =
    "is a TIFF image; convert it with numpy.save('out.npy', tifffile.imread(IN))";

struct ForeignFormat {
  size_t offset;
  std::string_view mark;
  const char* error;
};

constexpr ForeignFormat kForeignFormats[] = {
    {0, "version https://git-lfs",
     "is a Git LFS pointer, and not the file itself; fetch that with `git lfs pull`"},
    {0, "\x0e\x03\x13\x01",
     "is an HDF4 file; convert it with `nccopy -k nc4 IN out.nc`, from a NetCDF that was built "
     "with HDF4, as conda-forge's is"},
    {0, "PAR1",
     "is a Parquet table; convert it with numpy.savez('out.npz', **pandas.read_parquet(IN))"},
    {0, "ARROW1",
     "is an Arrow table; convert it with numpy.savez('out.npz', **pandas.read_feather(IN))"},
    {0, "MATLAB 5.0",
     "is a MATLAB file from before version 7.3; convert it with numpy.savez('out.npz', "
     "**scipy.io.loadmat(IN))"},
    {0, "II*\0"sv, kTiffError},
    {0, "MM\0*"sv, kTiffError},
    {0, "\x1f\x8b", "is compressed with gzip; unpack it with `gzip -dc IN > OUT`"},
    {0, "BZh", "is compressed with bzip2; unpack it with `bzip2 -dc IN > OUT`"},
    {0, "\3757zXZ", "is compressed with xz; unpack it with `xz -dc IN > OUT`"},
    {0, "\x28\xb5\x2f\xfd", "is compressed with zstd; unpack it with `zstd -dc IN > OUT`"},
    {257, "ustar", "is a tar archive; unpack it with `tar -xf IN`"},
};

// Returns up to `count` bytes, which are fewer at the end of the file.
std::string bytes_at_offset(const ByteSource& file, int64_t offset, int64_t count) {
  std::string found(std::min(count, file.size() - offset), '\0');
  file.read(offset, std::as_writable_bytes(std::span(found)));
  return found;
}

bool has_mark(std::string_view start, size_t offset, std::string_view mark) {
  return offset <= start.size() && start.substr(offset).starts_with(mark);
}

// An HDF5 file may start with a user block, whose size is 512 bytes or a larger power of two.
bool has_hdf5_signature(const ByteSource& file) {
  constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
  for (int64_t offset = 0; offset < file.size(); offset = std::max<int64_t>(2 * offset, 512)) {
    if (bytes_at_offset(file, offset, kSignature.size()) == kSignature) return true;
  }
  return false;
}

// A GRIB message may follow a bulletin's header. Its eighth byte is its edition.
bool has_grib_message(std::string_view start) {
  const size_t mark = start.find("GRIB");
  return mark != std::string_view::npos &&
         (has_mark(start, mark + 7, "\1") || has_mark(start, mark + 7, "\2"));
}

[[noreturn]] void fail_foreign_file(const std::string& start) {
  constexpr std::string_view kTorchMagicNumber = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  for (const ForeignFormat& format : kForeignFormats) {
    if (has_mark(start, format.offset, format.mark)) fail_io("%s", format.error);
  }
  if (start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    if (start.find(kTorchMagicNumber) != std::string::npos) fail_io("%s", kTorchPickleError);
    fail_io(
        "is a Python pickle; if you trust it, load it in Python, and write its arrays with "
        "numpy.savez");
  }
  if (has_grib_message(start))
    fail_io(
        "is a GRIB file; convert it with xarray.open_dataset(IN, "
        "engine='cfgrib').to_netcdf('out.nc')");
  const auto text = absl::StripLeadingAsciiWhitespace(start);
  if (absl::StartsWithIgnoreCase(text, "<!doctype html") ||
      absl::StartsWithIgnoreCase(text, "<html"))
    fail_io("is a web page, as a failed download often is; download the file again");
  fail_io("%s; name a Zarr store, or a NetCDF, HDF5, safetensors, .npy or .npz file",
          start.empty() ? "is empty" : "is of no known format");
}

}  // namespace

FileFormat recognize_format(const ByteSource& file) {
  const std::string start = bytes_at_offset(file, 0, 512);
  // A safetensors file starts with the length of its header, in 8 bytes of which the last 4 are 0.
  // It is tried first, since that length may look like another format's mark.
  if (has_mark(start, 4, "\0\0\0\0{"sv)) return FileFormat::kSafetensors;
  if (start.starts_with("\x93NUM")) return FileFormat::kNpy;
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) return FileFormat::kZip;
  if (start.starts_with("CDF\1") || start.starts_with("CDF\2") || start.starts_with("CDF\5"))
    return FileFormat::kClassicNetcdf;
  // A tar archive aligns its first file as a user block would.
  if (!has_mark(start, 257, "ustar") && has_hdf5_signature(file)) return FileFormat::kHdf5;
  constexpr const char* kByteOrderMark = "\xef\xbb\xbf";
  if (absl::StartsWith(absl::StripLeadingAsciiWhitespace(absl::StripPrefix(start, kByteOrderMark)),
                       "{"))
    return FileFormat::kJson;
  fail_foreign_file(start);
}

void fail_foreign_archive(const std::vector<std::string>& names) {
  const auto has = [&](std::string_view ending) {
    return std::ranges::any_of(names,
                               [&](const std::string& name) { return name.ends_with(ending); });
  };
  if (has("/constants.pkl"))
    fail_io(
        "is a TorchScript program, which only PyTorch can read; if you trust it, convert its state "
        "with safetensors.torch.save_file(torch.jit.load(IN).state_dict(), 'model.safetensors')");
  if (has("/data.pkl")) fail_io("%s", kTorchPickleError);
  fail_io("is a zip archive with no Zarr store and no .npy in it, but %s; unpack it",
          quoted_list(names));
}

}  // namespace shardtensor::internal
