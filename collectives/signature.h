#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/reduce_op.h"

namespace shardtensor::internal {

/// What the ranks of an operation must agree on.
struct Signature {
  const char* operation = "";  ///< The public call, as a string literal. Errors begin with it.
  /// Of the call's tensors. Collectives take that of their regions if it is left out.
  std::optional<DType> dtype = {};
  ReduceOp reduction = ReduceOp::kSum;
  int root = -1;
  uint64_t shape_hash = 0;
  uint64_t spec_hash = 0;
  /// Shapes and the like, which `traffic()` leaves out.
  bool is_metadata = false;
  /// Only some members make this call, so it stays out of the group's history.
  bool is_among_some = false;
};

/// Begins the first message from one rank to another in an operation.
struct Header {
  Header() = default;
  Header(const Signature& signature, uint64_t group_history);

  uint64_t hash() const;

  friend bool operator==(const Header&, const Header&) = default;

  std::array<char, 26> operation = {};
  DType dtype = DType::kUInt8;
  ReduceOp reduction = ReduceOp::kSum;
  int32_t root = -1;
  uint64_t shape_hash = 0;
  uint64_t spec_hash = 0;
  uint64_t history = 0;  ///< A running hash of the group's earlier operations.
  int64_t bytes = 0;     ///< All that the sender has for this peer.
};

static_assert(sizeof(Header) == 64, "payloads follow the header, aligned for any dtype");

/// Says what differs between the header that `rank` expected and the one that `peer` sent.
std::string describe_mismatch(const Header& expected, int rank, const Header& received, int peer);

}  // namespace shardtensor::internal
