#pragma once

namespace shardtensor {

namespace internal {
struct TangentLevel;
}  // namespace internal

// Each guard applies to its thread for as long as it lives, and is named like std::lock_guard.
// NOLINTBEGIN(readability-identifier-naming)

/// Under this guard, operators record nothing for `backward`, and may write to leaves, as an
/// optimiser does. Inside a `jvp`, their results have no tangents either.
class no_grad {
 public:
  [[nodiscard]] no_grad();
  no_grad(const no_grad&) = delete;
  no_grad& operator=(const no_grad&) = delete;
  ~no_grad();

 private:
  bool was_recording_;
  internal::TangentLevel* tangent_level_;
};

/// Under this guard, an operator that would send elements between ranks throws instead, on every
/// rank and before it sends any. Calls whose purpose is to move data, such as `redistribute` and
/// halo exchanges, work.
class no_communication {
 public:
  [[nodiscard]] no_communication();
  no_communication(const no_communication&) = delete;
  no_communication& operator=(const no_communication&) = delete;
  ~no_communication();

 private:
  bool was_forbidden_;
};

// NOLINTEND(readability-identifier-naming)

}  // namespace shardtensor
