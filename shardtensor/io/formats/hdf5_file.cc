#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_file.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"

namespace shardtensor::internal {
namespace {

Hdf5Handle open_hdf5_root(const std::string& path) {
  // This is H5F_ACC_RDONLY, whose macro aborts if the library is not the release of the headers.
  constexpr unsigned kReadOnly = 0;
  const Hdf5Handle access(H5Pcreate(H5P_CLS_FILE_ACCESS_ID_g));
  // HDF5 reads shorter runs of elements through a buffer of this size. With its default of 64 KiB,
  // a rank would read and copy the rows of other ranks too.
  hdf5_checked(H5Pset_sieve_buf_size(access, 4096));
  // The file stays open for as long as anything in it is.
  const Hdf5Handle file(H5Fopen(path.c_str(), kReadOnly, access));
  return Hdf5Handle(H5Gopen2(file, "/", H5P_DEFAULT));
}

class Hdf5PathWalk {
 public:
  std::optional<Hdf5Location> follow(Hdf5Location place, const std::string& path) {
    if (path.starts_with('/')) place.path.clear();
    const std::vector<std::string> names = absl::StrSplit(path, '/', absl::SkipEmpty());
    for (const std::string& name : names) {
      if (name == ".") continue;
      if (++names_ > kMaxNames) fail_loop();
      const std::string key = joined_key(place.path, name);
      const std::optional<Hdf5Link> link = find_hdf5_link(place.file->root(), key);
      if (!link) return std::nullopt;
      if (link->type == H5L_TYPE_HARD) {
        place.path = key;
      } else {
        place = follow_link(place, key, *link);
      }
    }
    return place;
  }

 private:
  // HDF5 has the same limit on links.
  static constexpr int kMaxLinks = 16;
  static constexpr int kMaxNames = 256;

  [[noreturn]] static void fail_loop() {
    fail_io("leads through over %d links or %d groups; look for a link that makes a loop",
            kMaxLinks, kMaxNames);
  }

  Hdf5Location follow_link(Hdf5Location group, const std::string& key, const Hdf5Link& link) {
    constexpr uint64_t kMaxValueBytes = 1 << 16;
    if (++links_ > kMaxLinks) fail_loop();
    if ((link.type != H5L_TYPE_SOFT && link.type != H5L_TYPE_EXTERNAL) ||
        link.value > kMaxValueBytes)
      fail_io("is a link of an unknown kind; copy its target into the file");
    std::string value(link.value, '\0');
    hdf5_checked(
        H5Lget_val(group.file->root(), key.c_str(), value.data(), value.size(), H5P_DEFAULT));
    const char* target = value.c_str();
    std::string where;
    if (link.type == H5L_TYPE_EXTERNAL) {
      const char* file = nullptr;
      hdf5_checked(H5Lunpack_elink_val(value.data(), value.size(), nullptr, &file, &target));
      where = " in " + in_quotes(file);
      with_error_subject("is a link to the file " + in_quotes(file) + ", which",
                         [&] { group = {group.file->open_linked(file)}; });
    }
    const std::optional<Hdf5Location> found = follow(std::move(group), target);
    if (!found)
      fail_io("is a link to %s%s, which is missing; restore it", in_quotes(target), where);
    return *found;
  }

  int links_ = 0;
  int names_ = 0;
};

}  // namespace

Hdf5File::Hdf5File(const std::string& path, std::filesystem::path boundary)
    : path_(std::filesystem::absolute(path)),
      boundary_(std::move(boundary)),
      root_(open_hdf5_root(path)) {}

Hdf5Handle Hdf5File::open_object(const std::string& path) {
  // A damaged group could give one name to a hard link and to an external one.
  const Hdf5Handle access(H5Pcreate(H5P_CLS_LINK_ACCESS_ID_g));
  const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t,
                         void*) { return -1; };
  hdf5_checked(H5Pset_elink_cb(access, refuse, nullptr));
  return Hdf5Handle(H5Oopen(root(), ("/" + path).c_str(), access));
}

hid_t Hdf5File::root() {
  // A reader keeps files between samples, where the host may call H5close.
  if (root_.was_closed()) {
    root_ = open_hdf5_root(path_);
    cache_ = {};
  }
  return root_;
}

std::filesystem::path Hdf5File::real_folder() const {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(path_, error);
  if (error) fail_io("cannot be found, since the file that names it is gone: %s", error.message());
  return real.parent_path();
}

std::filesystem::path Hdf5File::find_linked(const std::string& name) const {
  const std::filesystem::path folder = real_folder();
  const std::filesystem::path& boundary = boundary_.empty() ? folder : boundary_;
  std::error_code error;
  std::filesystem::path target = std::filesystem::canonical(folder / name, error);
  // HDF5 looks here next. h5py records a source's path from the working folder, and an absolute
  // path goes stale when the files are moved.
  if (error) {
    const std::filesystem::path given = name;
    target =
        std::filesystem::canonical(given.is_absolute() ? folder / given.filename() : given, error);
  }
  if (error) target = (folder / name).lexically_normal();
  if (std::mismatch(boundary.begin(), boundary.end(), target.begin(), target.end()).first !=
      boundary.end())
    fail_io("lies outside the folder %s; move it there, and name it by a relative path",
            in_quotes(boundary.string()));
  if (error) fail_io("is missing (%s); restore it", error.message());
  // Opening a pipe would block.
  if (!std::filesystem::is_regular_file(target, error)) fail_io("is not a regular file");
  return target;
}

std::shared_ptr<Hdf5File> Hdf5File::open_linked(const std::string& name) const {
  return std::make_shared<Hdf5File>(find_linked(name),
                                    boundary_.empty() ? real_folder() : boundary_);
}

std::optional<Hdf5Location> follow_hdf5_path(const Hdf5Location& start, const std::string& path) {
  return Hdf5PathWalk().follow(start, path);
}

}  // namespace shardtensor::internal

#endif
