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
  uint64_t stream = 0;  ///< The stream's serial number between these two ranks.
  int64_t chunk = kFirstMessage;
  /// The header of the call as the group made it, with nothing in it that depends on the peer.
  Header call = {};
};

/// A control message that passes from each blocked rank to the rank that it waits for; see
/// `DeadlockDetector`.
struct Probe {
  uint64_t id = 0;  ///< Says which wait of the originating rank sent the probe.
  int32_t hops = 0;
  bool is_from_control = false;
  bool wants_answers = false;
  Wait last = {};  ///< The wait of the rank that last passed the probe on.
};

/// A message about a fault or a long wait. It travels outside the order of the data messages.
struct ControlMessage {
  enum class Kind : uint8_t {
    kNone,
    kFailure,
    kRejection,
    kProbe,
    /// A probe that is not passed on: it is a reply to its origin, or is sent only to be compared.
    kAnswer,
    kDeparture,  ///< The origin has left the job.
  };

  void set_text(std::string_view words) { text[words.copy(text.data(), text.size() - 1)] = '\0'; }

  Kind kind = Kind::kNone;
  ErrorCode code = ErrorCode::kTransport;
  bool ends_all_meshes = false;  ///< Whether a failure also ends the meshes on other channels.
  int32_t origin = 0;
  /// In a rejection, these are the origin's counts of streams and rejections with the recipient,
  /// this rejection included.
  uint64_t streams = 0;
  uint64_t rejections = 0;
  Probe probe = {};
  std::array<char, 872> text = {};
};

}  // namespace shardtensor::internal
