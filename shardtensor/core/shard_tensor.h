#pragma once

#include <iosfwd>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardtensor/mesh/shard_spec.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor {

namespace internal {
struct TensorState;
}  // namespace internal

struct BackwardOptions {
  /// This keeps the saved tensors, for another `backward` through the same operators.
  bool retain_graph = false;
  /// The gradients of leaves are summed over the ranks in buckets of about this size. Each bucket
  /// is sent once it is full, while `backward` goes on.
  int64_t bucket_bytes = 1 << 20;
  /// This records how the gradients are computed, so that they can be differentiated in turn. This
  /// retains the graph too.
  bool create_graph = false;
  /// If this is false, each rank keeps its own terms of the leaves' gradients, and does not send
  /// them. They are summed by the next `backward` that synchronises and reaches that leaf, or else
  /// by `grad()`. It has no effect with `create_graph`.
  bool sync_gradients = true;
};

/// A `ShardTensor` is one tensor distributed over a mesh. It is a cheap handle: copies share the
/// elements, and `const` fixes the handle, not them. It keeps its storage and its mesh alive.
///
/// Every member of the mesh makes each collective call, in the same order, even with an empty
/// shard. On a rank outside the mesh the tensor is metadata: calls pass that on, and reading values
/// throws.
class ShardTensor {
 public:
  /// Makes an undefined tensor, which allows only assignment and `defined()`.
  ShardTensor() = default;

  /// Assignment rebinds a handle, so it does not compile for a temporary. See `assign`.
  ShardTensor(const ShardTensor& other) : state_(other.state_) {}
  ShardTensor(ShardTensor&& other) noexcept
      : state_(std::move(other.state_)),
        is_registered_(std::exchange(other.is_registered_, false)) {}
  ShardTensor& operator=(const ShardTensor& other) &;
  ShardTensor& operator=(ShardTensor&& other) & noexcept;
  ~ShardTensor() = default;

  bool defined() const { return state_ != nullptr; }
  const ShardSpec& spec() const;
  const DeviceMesh& mesh() const { return spec().mesh(); }
  const std::vector<Placement>& placements() const { return spec().placements(); }
  /// Returns the global shape.
  const Shape& shape() const { return spec().shape(); }
  int ndim() const { return shape().size(); }
  DType dtype() const;
  Device device() const { return mesh().device(); }

  /// Returns this rank's part, as a view: writes reach the tensor. With a halo it is not
  /// contiguous.
  const Tensor& local() const&;
  Tensor local() const&& { return local(); }
  /// Returns where this rank's shard lies in the global tensor.
  Box local_box() const { return spec().local_box(); }
  /// Returns `local()` with its ghost cells around it, if it has any.
  const Tensor& local_with_halo() const&;
  Tensor local_with_halo() const&& { return local_with_halo(); }

  /// Returns the same value under other placements, in new storage and with no halo. A dimension
  /// that the same axes go on sharding keeps its cuts; others get the default. Collective over the
  /// mesh's members.
  ShardTensor redistribute(const std::vector<Placement>& placements) const;
  /// Returns a copy under any spec of the same shape. Collective over the members of both meshes.
  /// In a move to or from another mesh, a sub-mesh stands for all those parallel to it, as
  /// replicas.
  ShardTensor redistribute(const ShardSpec& spec) const;

  /// Returns a copy of the whole tensor on every member. Collective.
  Tensor full_tensor() const;
  /// Returns a copy of the whole tensor on world rank `dst`, and an undefined tensor elsewhere.
  /// Collective over the members and `dst`. It is on the CPU if `dst` is outside the mesh.
  Tensor gather(int dst) const;

  /// Returns the only element of a replicated tensor, as a `T`. This never communicates, so it
  /// throws under any other placement.
  template <typename T>
  T item() const {
    return replicated_local().item<T>();
  }

  /// Makes this tensor, and every copy of the handle, a *leaf*, whose gradient `backward` keeps.
  /// Returns the tensor.
  ShardTensor set_requires_grad(bool wanted = true) const;
  /// Returns whether the tensor is a leaf, or was computed from one.
  bool requires_grad() const;

  /// Adds the gradient of this real, one-element tensor to that of each leaf. Collective over all
  /// ranks that took part in computing it.
  void backward(const BackwardOptions& options = {}) const;
  /// Runs `backward` from a tensor of any shape, given the gradient of the loss with respect to it.
  void backward(const ShardTensor& gradient, const BackwardOptions& options = {}) const;

  /// Returns a leaf's gradient, which has the leaf's spec and dtype. It is undefined until
  /// `backward` has computed one. If a `backward` has left it unsynchronised, this sums it over the
  /// ranks first, and is then collective.
  ShardTensor grad() const;
  /// Makes the gradient undefined again.
  void clear_grad() const;

  /// Returns a tensor that shares this one's storage and halo, and needs no gradient.
  ShardTensor detach() const;

  /// Calls `Tensor::record_stream` on this rank's shard.
  void record_stream(Stream stream) const { local().record_stream(stream); }

  // The members below are for the library's own use.
  explicit ShardTensor(std::shared_ptr<const internal::TensorState> state)
      : state_(std::move(state)) {}
  /// Throws in the name of `operation` if the tensor is undefined.
  const internal::TensorState& state(const char* operation) const {
    if (!defined()) fail_undefined(operation);
    return *state_;
  }
  const std::shared_ptr<const internal::TensorState>& shared_state() const { return state_; }
  /// Records that this very handle, and not its copies, is the one that a module keeps.
  void mark_as_registered() const { is_registered_ = true; }

 private:
  [[noreturn]] static void fail_undefined(const char* operation);
  const Tensor& replicated_local() const;
  void note_assignment(const ShardTensor& other);

  std::shared_ptr<const internal::TensorState> state_;
  mutable bool is_registered_ = false;
};

inline ShardTensor detach(const ShardTensor& tensor) { return tensor.detach(); }

/// Describes the dtype and the spec, without the values.
std::string to_string(const ShardTensor& tensor);
std::ostream& operator<<(std::ostream& out, const ShardTensor& tensor);

}  // namespace shardtensor
