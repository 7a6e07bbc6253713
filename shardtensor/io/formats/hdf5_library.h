#pragma once

// A host may link an HDF5 of its own. The dynamic linker then binds our calls to that one, and also
// the inner calls of the HDF5 that we were linked with, which is therefore unusable. So we use
// whichever comes first in the process, and it may be of another release than these headers.
//
// Code that calls HDF5 has to keep to three rules:
// - It calls only functions that have one name and one signature from 1.10 to 2.x, and lists them
//   in hdf5_library.cc. This header wraps those that differ.
// - It uses no macro that calls the library, such as H5F_ACC_RDONLY or H5T_NATIVE_DOUBLE, but the
//   number or the variable behind it.
// - It holds an `Hdf5Lock`.

#include <hdf5.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardtensor::internal {

/// Throws unless all our calls reach one HDF5 library, of a release that we know. It has to succeed
/// before anything else here is used.
void require_one_hdf5();

/// While this lock is held, HDF5 is initialised, no other thread of ours calls it, and its errors
/// are neither printed nor passed to the host's handler. Locks may be nested.
class Hdf5Lock {
 public:
  Hdf5Lock();
  Hdf5Lock(const Hdf5Lock&) = delete;
  Hdf5Lock& operator=(const Hdf5Lock&) = delete;
  ~Hdf5Lock();
};

/// Throws the error of the last call to HDF5.
[[noreturn]] void fail_hdf5();

template <typename Result>
Result hdf5_checked(Result result) {
  if (result < 0) fail_hdf5();
  return result;
}

/// Owns an identifier that HDF5 has returned.
class Hdf5Handle {
 public:
  /// Throws if `id` is HDF5's sign of an error.
  explicit Hdf5Handle(hid_t id);
  Hdf5Handle(Hdf5Handle&& other) noexcept
      : id_(std::exchange(other.id_, -1)), generation_(other.generation_) {}
  Hdf5Handle& operator=(Hdf5Handle&& other) noexcept {
    std::swap(id_, other.id_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Hdf5Handle();

  /// Returns whether the host has called H5close since this handle was made. HDF5 then gives the
  /// same identifier to another object.
  bool was_closed() const;

  /// Throws if `was_closed`.
  operator hid_t() const;  // NOLINT(google-explicit-constructor)

 private:
  hid_t id_;
  uint64_t generation_;
};

struct Hdf5Link {
  std::string name;
  H5L_type_t type;
  /// For a hard link this is its object's address, and for others the size of what they store.
  uint64_t value;
};

/// Returns a group's links, sorted by name.
std::vector<Hdf5Link> hdf5_links_of(hid_t group);
/// Describes the link at the end of `path` without following it, or returns nothing if it is
/// missing.
std::optional<Hdf5Link> find_hdf5_link(hid_t group, const std::string& path);

/// Returns whether the next two functions may be called, which needs HDF5 1.10.3.
bool can_read_raw_chunks();
/// Returns the bytes that a chunk has in the file, or 0 if it was never written or is damaged.
hsize_t raw_chunk_size(hid_t dataset, const hsize_t* offset);
/// Reads a chunk without decoding it, and returns the mask of the filters that it has skipped.
uint32_t read_raw_chunk(hid_t dataset, const hsize_t* offset, std::span<std::byte> into);

}  // namespace shardtensor::internal
