#pragma once

// HDF5 would follow a link to any file, and its environment variables can redirect it. So links are
// followed here, and HDF5 is given only paths of hard links. Callers hold an `Hdf5Lock`.

#include <filesystem>
#include <map>
#include <memory>
#include <optional>

#include "shardtensor/io/formats/hdf5_library.h"

namespace shardtensor::internal {

struct Netcdf4Index;
struct VirtualLayout;

/// An open HDF5 file, which its groups and arrays share.
class Hdf5File {
 public:
  /// Links may lead to files within `boundary`, which by default is the file's own folder.
  explicit Hdf5File(const std::string& path, std::filesystem::path boundary = {});

  /// Opens the object at a path of hard links. The root group has the empty path.
  Hdf5Handle open_object(const std::string& path);
  /// Returns the root group. If the host has called H5close, it opens the file again.
  hid_t root();

  /// Returns the real path of a file that this one names. It throws if that file is missing, or
  /// lies beyond the boundary.
  std::filesystem::path find_linked(const std::string& name) const;
  /// Opens the file that `find_linked` finds, with the same boundary.
  std::shared_ptr<Hdf5File> open_linked(const std::string& name) const;

  /// This keeps what takes long to work out, since a reader opens its arrays for every sample.
  struct Cache {
    std::optional<bool> is_netcdf;
    std::shared_ptr<const Netcdf4Index> scanned;
    std::map<std::string, std::shared_ptr<const VirtualLayout>> virtual_layouts;
  };
  Cache& cache() { return cache_; }

 private:
  std::filesystem::path real_folder() const;

  std::filesystem::path path_;
  std::filesystem::path boundary_;
  Hdf5Handle root_;
  Cache cache_;
};

/// The place of a group, dataset or named type, as a path of hard links within a file.
struct Hdf5Location {
  std::shared_ptr<Hdf5File> file;
  std::string path = {};

  Hdf5Handle open() const { return file->open_object(path); }
};

/// Follows `path` from the group `start`, through soft and external links. It returns nothing if
/// there is no such link, and throws if a link is broken, makes a loop or leaves the boundary.
std::optional<Hdf5Location> follow_hdf5_path(const Hdf5Location& start, const std::string& path);

}  // namespace shardtensor::internal
