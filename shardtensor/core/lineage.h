#pragma once

// A tensor's *lineage* is a hash of how the program computed it: of the operators, their numbers
// and the lineages of their operands. Each exchange carries the lineage of the tensors involved, so
// ranks that computed "the same" tensor differently get an error, at no extra message. Values that
// may differ by rank, as those of `from_local` do, never enter it.

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <ranges>
#include <type_traits>

#include "shardtensor/base/scalar.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/mesh/shard_spec.h"

namespace shardtensor::internal {

/// Holds the lineage of one tensor. Copies of this object belong to tensors that share their
/// elements, so a write through one of them changes the lineage of all.
class Lineage {
 public:
  Lineage() = default;
  Lineage(const Lineage& other);
  Lineage& operator=(const Lineage& other);
  ~Lineage() { release(); }

  uint64_t value() const { return view_ == 0 ? word() : Hash().add(word()).add(view_).value(); }

  /// Returns a hash of the views that led to the tensor, which is 0 if it is no view.
  uint64_t view_hash() const { return view_; }

  /// Gives a new tensor its lineage, which it shares with no other.
  void reset(uint64_t value) {
    release();
    own_ = value;
    view_ = 0;
    is_partial_view_ = false;
  }
  /// Records that the tensor is a view of the one that this lineage was copied from. `view` is the
  /// hash of the view. A partial view leaves out some elements.
  void narrow(uint64_t view, bool is_partial) {
    view_ = Hash().add(view_).add(view).value();
    is_partial_view_ |= is_partial;
  }
  /// Records that the tensor was overwritten with values of the lineage `written`. Overwriting all
  /// the elements erases their past, so a buffer that one rank has used for itself can be used
  /// again.
  void note_write(uint64_t written) {
    word() = is_partial_view_ ? Hash().add(value()).add(written).value() : written + view_;
  }

 private:
  struct Shared {
    std::atomic<int64_t> users;
    uint64_t word;
  };

  uint64_t& word() const {
    Shared* shared = shared_.load(std::memory_order_acquire);
    return shared != nullptr ? shared->word : own_;
  }
  Shared* share() const;
  void release() {
    Shared* shared = shared_.load(std::memory_order_relaxed);
    if (shared == nullptr) return;
    shared_.store(nullptr, std::memory_order_relaxed);
    if (--shared->users == 0) delete shared;
  }

  // The word moves to the heap at the first copy, which most tensors never see.
  mutable uint64_t own_ = 0;
  mutable std::atomic<Shared*> shared_ = nullptr;
  uint64_t view_ = 0;
  bool is_partial_view_ = false;
};

/// Puts `lineage` in the signature of all that the members of `mesh` exchange while this lives. An
/// enclosing scope takes precedence, since the steps inside an operator may differ between ranks.
class LineageScope {
 public:
  LineageScope(const MeshState* mesh, uint64_t lineage, ThreadContext& context = thread_context)
      : context_(mesh != nullptr && context.lineage_group == nullptr ? &context : nullptr) {
    if (context_ == nullptr) return;
    context.lineage_group = mesh->members.get();
    context.lineage = lineage;
  }
  LineageScope(const LineageScope&) = delete;
  LineageScope& operator=(const LineageScope&) = delete;
  ~LineageScope() {
    if (context_ != nullptr) context_->lineage_group = nullptr;
  }

 private:
  ThreadContext* context_;
};

/// Holds the hash of a name, which is computed at compile time.
struct HashedName {
  consteval HashedName(const char* name) {  // NOLINT(google-explicit-constructor)
    for (; *name != '\0'; ++name) hash.add(*name);
  }

  Hash hash;
};

/// Adds a number, an enumerator, a spec, or an optional or a range of those, to `hash`.
template <typename T>
void add_attribute(Hash& hash, const T& value) {
  if constexpr (std::is_same_v<T, double>) {
    hash.add(std::bit_cast<uint64_t>(value));
  } else if constexpr (std::is_same_v<T, Scalar>) {
    std::array<uint64_t, 2> words = {};
    std::memcpy(words.data(), value.data(), sizeof words);
    hash.add(words[0]).add(words[1] + static_cast<uint64_t>(value.dtype()));
  } else if constexpr (requires { value.hash(); }) {
    hash.add(value.hash());
  } else if constexpr (requires { value.has_value(); }) {
    hash.add(value.has_value());
    if (value) add_attribute(hash, *value);
  } else if constexpr (std::ranges::range<T>) {
    hash.add(value.size());
    for (const auto& element : value) add_attribute(hash, element);
  } else {
    hash.add(value);
  }
}

/// Returns the hash of an operation and its attributes, which is the same in every process.
template <typename... Attributes>
uint64_t hash_of(HashedName name, const Attributes&... attributes) {
  (add_attribute(name.hash, attributes), ...);
  return name.hash.value();
}

}  // namespace shardtensor::internal
