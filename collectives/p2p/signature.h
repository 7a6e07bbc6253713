#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/util/fingerprint.h"

namespace shardtensor::internal {

/// What the ranks of an operation must agree on.
struct Signature {
  const char* operation = "";  ///< The public call, as a string literal. Errors begin with it.
  /// Of the call's tensors. Collectives take that of their regions if it is left out.
  std::optional<DType> dtype = {};
  ReduceOp reduction = ReduceOp::kSum;
  int root = -1;
  Fingerprint specs = {};
  /// Shapes and the like, which `traffic()` leaves out.
  bool is_metadata = false;
  /// Only some members make this call, so it stays out of the group's history.
  bool is_among_some = false;
};

/// Begins the first message from one rank to another in an operation.
struct Header {
  Header() = default;
  Header(const Signature& signature, uint64_t group_history, uint64_t operand_lineage = 0);

  uint64_t hash() const;

  friend bool operator==(const Header&, const Header&) = default;

  std::array<char, 21> operation = {};
  bool has_place = false;  ///< Whether no other call of the group has this history.
  DType dtype = DType::kUInt8;
  ReduceOp reduction = ReduceOp::kSum;
  int32_t root = -1;
  uint32_t lineage = 0;  ///< The low bits of `ThreadContext::lineage`.
  Fingerprint specs;
  uint64_t history = 0;  ///< A running hash of the group's earlier operations.
  int64_t bytes = 0;     ///< All that the sender has for this peer.
};

static_assert(sizeof(Header) == 64, "payloads follow the header, aligned for any dtype");

/// As in "gather with root 1".
std::string describe_call(const Header& call);

/// What differs between the signatures of `rank` and `peer`, if anything does.
std::optional<std::string> describe_difference(const Header& ours, int rank, const Header& theirs,
                                               int peer);

}  // namespace shardtensor::internal
