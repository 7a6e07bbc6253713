#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "shardtensor/base/error.h"
#include "shardtensor/collectives/p2p/signature.h"

namespace shardtensor::internal {

/// The one message that a blocked rank is waiting for.
struct Wait {
  static constexpr int64_t kFirstMessage = -1;

  int32_t rank = 0;
  int32_t peer = 0;
  bool is_send = false;
  uint64_t stream = 0;  ///< Its serial number on the link.
  int64_t chunk = kFirstMessage;
  Header call = {};  ///< As the group made it, with nothing in it that depends on the peer.
};

/// A question that passes from each blocked rank to the one that it waits for; see
/// `DeadlockDetector`.
struct Probe {
  uint64_t id = 0;  ///< Tells apart the waits of the origin.
  int32_t hops = 0;
  bool is_from_control = false;
  bool wants_answers = false;
  Wait last = {};  ///< Of the rank that passed it on.
};

/// Word of a fault or a long wait, which travels beside the ordered messages.
struct ControlMessage {
  enum class Kind : uint8_t {
    kNone,
    kFailure,
    kRejection,
    kProbe,
    kAnswer,    ///< A probe that goes no further: sent back, or only to be compared.
    kFarewell,  ///< The origin has left the job.
  };

  void set_text(std::string_view words) { text[words.copy(text.data(), text.size() - 1)] = '\0'; }

  Kind kind = Kind::kNone;
  ErrorCode code = ErrorCode::kTransport;
  bool ends_all_meshes = false;  ///< For a failure: those on other channels too.
  int32_t origin = 0;
  /// For a rejection: the origin's counts for its link to the recipient, this rejection included.
  uint64_t streams = 0;
  uint64_t rejections = 0;
  Probe probe = {};
  std::array<char, 872> text = {};
};

}  // namespace shardtensor::internal
