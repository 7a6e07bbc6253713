#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/util/fingerprint.h"

namespace shardtensor::internal {

/// What the ranks of an operation must agree on.
struct Signature {
  /// The name of the public call, as a string literal. Errors begin with it.
  const char* operation = "";
  /// The dtype of the call's tensors. If it is left out, a collective uses that of its regions.
  std::optional<DType> dtype = {};
  ReduceOp reduction = ReduceOp::kSum;
  int root = -1;
  Fingerprint specs = {};
  /// Whether the call moves only metadata such as shapes, which `traffic()` does not count.
  bool is_metadata = false;
  /// Whether only some members make this call. It then stays out of the group's history.
  bool is_among_some = false;
};

/// The start of the first message from one rank to another in an operation.
struct Header {
  Header() = default;
  Header(const Signature& signature, uint64_t group_history, uint64_t operand_lineage = 0);

  uint64_t hash() const;

  friend bool operator==(const Header&, const Header&) = default;

  std::array<char, 21> operation = {};
  bool has_unique_history = false;  ///< Whether no other call of the group has this history.
  DType dtype = DType::kUInt8;
  ReduceOp reduction = ReduceOp::kSum;
  int32_t root = -1;
  uint32_t lineage = 0;  ///< The low bits of `ThreadContext::lineage`.
  Fingerprint specs;
  uint64_t history = 0;  ///< A running hash of the group's earlier operations.
  int64_t bytes = 0;     ///< The size of all that the sender has for this peer.
};

static_assert(sizeof(Header) == 64, "payloads follow the header, aligned for any dtype");
static_assert(std::has_unique_object_representations_v<Header>, "headers are compared as bytes");

/// A call that a group has begun. All its rounds have the same header.
struct SignedCall {
  const char* operation = "";
  bool is_metadata = false;
  Header header;
};

/// Returns a text such as "gather with root 1".
std::string describe_call(const Header& call);

/// Describes what differs between the signatures of `rank` and `peer`, if anything does.
std::optional<std::string> describe_difference(const Header& ours, int rank, const Header& theirs,
                                               int peer);

}  // namespace shardtensor::internal
