#pragma once

#include "shardtensor/io/formats/hdf5_library.h"
#include "shardtensor/io/formats/staged_read.h"

namespace shardtensor::internal {

/// The elements that HDF5's regular hyperslab picks from an array. They form an array of their own,
/// whose boxes are called *parts* here.
class Hdf5Selection {
 public:
  /// Selects all of an array.
  explicit Hdf5Selection(const Shape& shape);
  /// Takes the hyperslab of a dataspace, and throws if it is irregular or has no end. The caller
  /// holds an `Hdf5Lock`.
  static Hdf5Selection of_hyperslab(hid_t space);

  /// Returns the shape that the selected elements form.
  Shape shape() const;
  bool fits_in(const Shape& array) const;
  /// Returns the part that lies within a box of the array.
  Box part_within(const Box& box) const;

  /// Calls `read` on pieces of `part`, each with its place in `to`, which holds `box` of the array.
  void scatter(const Box& part, const Box& box, const Region& to, BoxReader read) const;
  /// Reads `part` into `to`, with a function that reads boxes of the array as `stored` elements.
  void gather(const Box& part, const Region& to, DType stored, BoxReader read) const;

 private:
  // Along one dimension, `count` blocks of `block` indices lie `stride` apart.
  struct Blocks {
    int64_t length() const { return count * block; }
    int64_t index_of(int64_t number) const {
      return start + number / block * stride + number % block;
    }
    int64_t count_below(int64_t index) const;

    int64_t start;
    int64_t stride;
    int64_t count;
    int64_t block;
  };

  // Cuts `part` into pieces whose elements are evenly spaced in the array.
  void for_each_even_piece(Box part, int dim, absl::FunctionRef<void(const Box&)> fn) const;
  // Returns the box of the array that reaches from a piece's first element to its last.
  Box span_of(const Box& piece) const;
  // Returns the piece's elements, given a region that holds its span.
  Region picked_from(Region span, const Box& piece) const;

  std::vector<Blocks> dims_;
};

}  // namespace shardtensor::internal
