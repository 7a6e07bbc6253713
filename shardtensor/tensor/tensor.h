#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardtensor/base/box.h"
#include "shardtensor/base/device.h"
#include "shardtensor/base/dtype.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/shape.h"
#include "shardtensor/base/stream.h"

// <dlpack/dlpack.h> defines this struct. A program needs that header only to look inside it.
struct DLManagedTensor;

namespace shardtensor {

namespace internal {
class Storage;
struct Region;
}  // namespace internal

struct TransferOptions {
  /// This option lets a GPU read pinned memory in place, or write the result to new pinned memory,
  /// after the call has returned. The host must leave that memory alone until it has synchronised
  /// with the stream.
  bool non_blocking = false;
};

/// A `Tensor` is a strided array in the memory of one rank or its GPU. It is a handle: copies and
/// views share the elements, and `const` protects the handle but not the elements.
///
/// Calls on a CUDA tensor put their work on the current stream. Only calls that return values to
/// the host wait for that work.
class Tensor {
 public:
  /// Makes an undefined tensor, which ranks pass when they have no data to give.
  Tensor() noexcept {}  // If this were defaulted, `{}` would clear every slot of both shapes.

  /// Assignment rebinds a handle, so assigning to a temporary does not compile. Use `copy_from` to
  /// write to a view.
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  /// These make a row-major tensor that is aligned to 64 bytes. `empty` leaves the elements unset.
  static Tensor empty(const Shape& shape, DType dtype, Device device = {});
  static Tensor zeros(const Shape& shape, DType dtype, Device device = {});
  /// Works as `empty` does, in pinned host memory, which GPUs can copy to and from by themselves.
  /// `gpu` is any GPU that the process uses, since pinning needs a CUDA context. If `gpu` is the
  /// CPU, this is `empty`.
  static Tensor pinned(const Shape& shape, DType dtype, Device gpu);

  /// Copies `values`, in row-major order.
  template <typename T>
  static Tensor from_vector(const std::vector<T>& values, const Shape& shape) {
    const Tensor tensor = to_hold(values.size(), shape, dtype_of<T>());
    std::copy(values.begin(), values.end(), tensor.elements<T>());
    return tensor;
  }

  /// Views the caller's memory without copying it. The memory has to outlive the view, everything
  /// that shares it, and their work on a GPU. `strides` are in elements, and row-major if left out.
  /// Throws if `device` is a GPU that does not hold the memory.
  static Tensor borrow(void* pointer, DType dtype, const Shape& shape, const Shape& strides = {},
                       Device device = {});
  template <typename T>
  static Tensor borrow(T* pointer, const Shape& shape, const Shape& strides = {},
                       Device device = {}) {
    static_assert(!std::is_const_v<T>, "borrowed memory can be written; copy it with from_vector");
    return borrow(pointer, dtype_of<T>(), shape, strides, device);
  }

  bool defined() const { return storage_ != nullptr; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  bool is_pinned() const;
  const Shape& shape() const { return shape_; }
  int ndim() const { return shape_.size(); }
  int64_t numel() const { return defined() ? shape_.numel() : 0; }
  /// Returns the strides, in elements.
  const Shape& strides() const { return strides_; }
  /// Returns whether the elements are in row-major order with no gaps.
  bool is_contiguous() const;
  /// These return the first element's offset in the storage, in elements, and the storage's size in
  /// bytes.
  int64_t storage_offset() const { return offset_; }
  int64_t storage_bytes() const;

  /// Returns a pointer to the first element, in the device's memory. Throws unless `T` is the
  /// dtype.
  template <typename T>
  T* data() const {
    return static_cast<T*>(exposed_data(dtype_of<T>()));
  }

  /// Copies the elements to the host, in row-major order. Throws unless `T` is the dtype.
  template <typename T>
  std::vector<T> to_vector() const {
    typed_data("to_vector", dtype_of<T>());
    const Tensor packed = device_.is_cpu() && is_contiguous() ? *this : to(Device::cpu());
    return std::vector<T>(packed.elements<T>(), packed.elements<T>() + numel());
  }

  /// Returns the only element as a `T`. Throws if `T` cannot hold it.
  template <typename T>
  T item() const {
    return only_element().to<T>("item");
  }

  // The next methods return views. Negative dimensions and indices count from the end.

  /// Selects [start, stop) along `dim`. Bounds are clamped, as in Python, and `step` has to be
  /// positive.
  Tensor slice(int dim, int64_t start, int64_t stop, int64_t step = 1) const;
  Tensor slice(const Box& box) const;
  /// Selects one index along `dim`, and drops that dimension.
  Tensor select(int dim, int64_t index) const;
  Tensor transpose(int dim0, int dim1) const;
  Tensor permute(const std::vector<int>& dims) const;

  // The next methods return row-major copies.

  Tensor clone() const;
  /// Copies the tensor to `device`, even if it is there already. A copy to a GPU does not wait, and
  /// yet the host may change the source at once. A copy to the CPU waits.
  Tensor to(Device device, const TransferOptions& options = {}) const;
  /// Converts the elements to `dtype`. Integers wrap. A floating-point value rounds, or truncates
  /// and saturates if it becomes an integer, with NaN as 0. Imaginary parts are dropped.
  Tensor astype(DType dtype) const;

  // The next methods write to the elements.

  void fill(const Scalar& value) const;
  /// Copies `source`, which has the same shape and dtype. It may overlap this tensor or be on
  /// another device.
  void copy_from(const Tensor& source) const;

  /// Notes that `stream` uses the storage too. Once freed, the storage is not reused before
  /// `stream` has done the work that it had by then. This does nothing unless the library allocated
  /// the storage, on a GPU or pinned.
  void record_stream(Stream stream) const;

  // The remaining methods are for the library's own use.
  internal::Region region() const;
  /// Unlike `data`, these do not tell `backward` to look out for writes through the pointer.
  template <typename T>
  T* elements() const {
    return static_cast<T*>(typed_data("data", dtype_of<T>()));
  }
  void* raw_data() const;
  const internal::Storage& storage() const { return *storage_; }
  std::shared_ptr<const internal::Storage> shared_storage() const { return storage_; }
  /// Returns a row-major tensor that takes up all of `storage`.
  static Tensor filling(std::shared_ptr<internal::Storage> storage, DType dtype,
                        const Shape& shape) {
    return {std::move(storage), dtype, shape, internal::compact_strides(shape), 0};
  }
  /// Returns another view of the storage, counted in elements of `dtype`. Nothing is checked.
  Tensor restrided(DType dtype, const Shape& shape, const Shape& strides, int64_t offset) const {
    return {storage_, dtype, shape, strides, offset};
  }

 private:
  friend Tensor from_dlpack(DLManagedTensor* managed);

  /// Works as `borrow` does, but names `operation` in errors, and holds an `owner` that keeps the
  /// memory alive.
  static Tensor over(const char* operation, void* pointer, DType dtype, const Shape& shape,
                     const Shape& strides, Device device, std::shared_ptr<const void> owner);
  Tensor(std::shared_ptr<internal::Storage> storage, DType dtype, const Shape& shape,
         const Shape& strides, int64_t offset);

  static Tensor to_hold(size_t count, const Shape& shape, DType dtype);
  void require_defined(const char* operation) const;
  void* typed_data(const char* operation, DType wanted) const;
  void* exposed_data(DType wanted) const;
  Scalar only_element() const;
  /// Copies from a tensor of this shape and dtype on another device.
  void copy_across(const char* operation, const Tensor& source, bool is_in_place = false) const;

  std::shared_ptr<internal::Storage> storage_;
  Shape shape_;
  Shape strides_;
  int64_t offset_ = 0;
  DType dtype_ = DType::kFloat64;
  Device device_;
};

template <typename T>
Tensor from_vector(const std::vector<T>& values, const Shape& shape) {
  return Tensor::from_vector(values, shape);
}

template <typename T>
Tensor from_vector(std::initializer_list<T> values, const Shape& shape) {
  return Tensor::from_vector(std::vector<T>(values), shape);
}

template <typename T>
Tensor borrow(T* pointer, const Shape& shape, const Shape& strides = {}, Device device = {}) {
  return Tensor::borrow(pointer, shape, strides, device);
}

/// Returns the strides with which to `borrow` an array whose first index varies fastest, as in
/// Fortran.
Shape column_major_strides(Shape shape);

/// Formats a tensor as in "Tensor(float32, [2, 3])" or "Tensor(int8, [], cuda:1)".
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace shardtensor
