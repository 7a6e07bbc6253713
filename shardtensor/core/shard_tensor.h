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
  /// Keeps the saved tensors, for another `backward` through the same operators.
  bool retain_graph = false;
  /// Leaves' gradients are summed over the ranks in buckets of about this size. Each sets out once
  /// it is full, while `backward` goes on.
  int64_t bucket_bytes = 1 << 20;
  /// Records how the gradients are computed, so that they can be differentiated in turn. This
  /// retains the graph too.
  bool create_graph = false;
};

/// One tensor spread over a mesh. It is a cheap handle: copies share the elements, and `const`
/// fixes the handle, not them. It keeps its storage and its mesh alive.
///
/// Every member of the mesh makes each collective call, in the same order, even with an empty
/// shard. On a rank outside the mesh the tensor is metadata: calls pass that on, and reading values
/// throws.
class ShardTensor {
 public:
  /// No tensor yet. All that it allows is assignment and `defined()`.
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
  /// The global shape.
  const Shape& shape() const { return spec().shape(); }
  int ndim() const { return shape().size(); }
  DType dtype() const;
  Device device() const { return mesh().device(); }

  /// This rank's part, as a view: writes reach the tensor. With a halo it is not contiguous.
  const Tensor& local() const&;
  Tensor local() const&& { return local(); }
  /// Where that part lies in the global tensor.
  Box local_box() const { return spec().local_box(); }
  /// `local()` with its ghost cells around it, if it has any.
  const Tensor& local_with_halo() const&;
  Tensor local_with_halo() const&& { return local_with_halo(); }

  /// The same value under other placements, in new storage and with no halo. A dimension that the
  /// same axes go on sharding keeps its cuts; others get the default. Collective.
  ShardTensor redistribute(const std::vector<Placement>& placements) const;
  /// Likewise under any spec of the same shape. Collective over the members of both meshes. To or
  /// from another mesh, a sub-mesh stands for all those parallel to it, as replicas.
  ShardTensor redistribute(const ShardSpec& spec) const;

  /// A copy of the whole tensor on every member. Collective.
  Tensor full_tensor() const;
  /// A copy of the whole tensor on world rank `dst`, and an undefined tensor elsewhere. Collective
  /// over the members and `dst`. It is on the CPU if `dst` is outside the mesh.
  Tensor gather(int dst) const;

  /// The only element of a replicated tensor, as a `T`. Never communicates, so it throws under any
  /// other placement.
  template <typename T>
  T item() const {
    return replicated_local().item<T>();
  }

  /// Makes this tensor, and every copy of the handle, a *leaf*, whose gradient `backward` keeps.
  /// Returns it.
  ShardTensor set_requires_grad(bool wanted = true) const;
  /// Whether it is a leaf, or was computed from one.
  bool requires_grad() const;

  /// Adds the gradient of this real, one-element tensor to that of each leaf. Collective over all
  /// ranks that took part in computing it.
  void backward(const BackwardOptions& options = {}) const;
  /// Likewise for any tensor, given the gradient of the loss with respect to it.
  void backward(const ShardTensor& gradient, const BackwardOptions& options = {}) const;

  /// A leaf's gradient, under its spec and of its dtype. Undefined until there is one.
  ShardTensor grad() const;
  /// Makes it undefined again.
  void clear_grad() const;

  /// The same storage and halo, needing no gradient.
  ShardTensor detach() const;

  /// `Tensor::record_stream` on this rank's part.
  void record_stream(Stream stream) const { local().record_stream(stream); }

  // For the library's own use.
  explicit ShardTensor(std::shared_ptr<const internal::TensorState> state)
      : state_(std::move(state)) {}
  /// Throws in the name of `operation` if the tensor is undefined.
  const internal::TensorState& state(const char* operation) const;
  const std::shared_ptr<const internal::TensorState>& shared_state() const { return state_; }
  /// Says that this very handle, and not its copies, is the one that a module keeps.
  void mark_as_registered() const { is_registered_ = true; }

 private:
  const Tensor& replicated_local() const;
  void note_assignment(const ShardTensor& other);

  std::shared_ptr<const internal::TensorState> state_;
  mutable bool is_registered_ = false;
};

inline ShardTensor detach(const ShardTensor& tensor) { return tensor.detach(); }

/// The dtype and the spec, without the values.
std::string to_string(const ShardTensor& tensor);
std::ostream& operator<<(std::ostream& out, const ShardTensor& tensor);

}  // namespace shardtensor
