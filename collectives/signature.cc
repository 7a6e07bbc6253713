#include "shardtensor/collectives/signature.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <bit>
#include <string_view>

#include "shardtensor/base/hash.h"

namespace shardtensor::internal {

Header::Header(const Signature& signature, uint64_t group_history)
    : dtype(signature.dtype.value_or(DType::kUInt8)),
      reduction(signature.reduction),
      root(signature.root),
      shape_hash(signature.shape_hash),
      spec_hash(signature.spec_hash),
      history(group_history) {
  std::string_view(signature.operation).copy(operation.data(), operation.size() - 1);
}

uint64_t Header::hash() const {
  return Hash().add_all(std::bit_cast<std::array<uint64_t, sizeof(Header) / 8>>(*this)).value();
}

std::string describe_mismatch(const Header& expected, int rank, const Header& received, int peer) {
  const auto contrast = [&](const char* what, const std::string& ours, const std::string& theirs) {
    return absl::StrFormat("ranks disagree on the %s: rank %d has %s and rank %d has %s", what,
                           rank, ours, peer, theirs);
  };
  const auto differ_in = [&](const char* what) {
    return absl::StrFormat("ranks %d and %d disagree on %s", rank, peer, what);
  };
  const auto name = [](const Header& header) {
    return std::string(header.operation.begin(), std::ranges::find(header.operation, '\0'));
  };

  std::string difference;
  if (expected.operation != received.operation) {
    difference = contrast("operation", name(expected), name(received));
  } else if (expected.dtype != received.dtype) {
    difference = contrast("dtype", to_string(expected.dtype), to_string(received.dtype));
  } else if (expected.reduction != received.reduction) {
    difference =
        contrast("reduction", to_string(expected.reduction), to_string(received.reduction));
  } else if (expected.root != received.root) {
    difference = contrast("root", std::to_string(expected.root), std::to_string(received.root));
  } else if (expected.shape_hash != received.shape_hash) {
    difference = differ_in("the global shape");
  } else if (expected.spec_hash != received.spec_hash) {
    difference = differ_in("the mesh, placements, cuts or halo");
  } else if (expected.history != received.history) {
    difference = differ_in("the mesh, or on the calls that they made on it before this one");
  } else {
    difference = absl::StrFormat("rank %d expects %d bytes and rank %d sends %d", rank,
                                 expected.bytes, peer, received.bytes);
  }
  return difference + "; make the same calls, with the same arguments, on every rank";
}

}  // namespace shardtensor::internal
