#include "shardtensor/collectives/nccl/packed_messages.h"

#include <algorithm>
#include <map>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

// Segments are aligned for 16-byte accesses, and messages begin on a cache line.
constexpr int64_t kSegmentAlignment = 16;
constexpr int64_t kMessageAlignment = 256;

// The transfers in one direction, grouped by peer. Both the sender and the receiver leave out the
// empty ones.
class TransfersByPeer {
 public:
  // The staging memory of these transfers begins at the offset `staged`, which this advances.
  TransfersByPeer(const std::vector<Transfer>& transfers, int rank, int64_t& staged) {
    for (const Transfer& transfer : transfers) {
      offsets_.push_back(0);
      if (transfer.peer == rank || transfer.region.bytes() == 0) continue;
      PeerMessage& message = by_peer_[transfer.peer];
      const bool is_direct =
          message.bytes == 0 && !transfer.combine && transfer.region.is_compact();
      message.direct = is_direct ? transfer.region.data : nullptr;
      offsets_.back() = round_up(message.bytes, kSegmentAlignment);
      message.bytes = offsets_.back() + transfer.region.bytes();
      payload_ += transfer.region.bytes();
    }
    for (auto& [peer, message] : by_peer_) {
      message.offset = staged;
      if (message.direct == nullptr) staged += round_up(message.bytes, kMessageAlignment);
    }
  }

  int64_t payload() const { return payload_; }

  std::vector<PackedMessages::PackedMessage> messages(std::byte* staging) const {
    std::vector<PackedMessages::PackedMessage> messages;
    messages.reserve(by_peer_.size());
    for (const auto& [peer, message] : by_peer_) {
      messages.push_back({peer,
                          message.direct != nullptr ? message.direct : staging + message.offset,
                          message.bytes});
    }
    return messages;
  }

  // Returns where the transfer with this index is packed, unless it is not packed.
  std::optional<Region> packed(size_t index, const Transfer& transfer, std::byte* staging) const {
    const auto message = by_peer_.find(transfer.peer);
    const Region& region = transfer.region;
    if (message == by_peer_.end() || message->second.direct != nullptr || region.bytes() == 0)
      return {};
    return compact_region(staging + message->second.offset + offsets_[index], region.dtype,
                          region.shape, region.device);
  }

 private:
  struct PeerMessage {
    int64_t bytes = 0;
    std::byte* direct = nullptr;
    int64_t offset = 0;
  };

  std::map<int, PeerMessage> by_peer_;
  std::vector<int64_t> offsets_;  // Each transfer's offset within its peer's message.
  int64_t payload_ = 0;
};

}  // namespace

PackedMessages::PackedMessages(const P2POps& ops, int rank, Device device) {
  int64_t staged = 0;
  const TransfersByPeer sends(ops.sends, rank, staged);
  const TransfersByPeer receives(ops.receives, rank, staged);
  staging_ = std::make_unique<Storage>(staged, device);
  outgoing_ = sends.messages(staging_->data());
  incoming_ = receives.messages(staging_->data());
  traffic_ = {sends.payload(), receives.payload()};

  std::vector<Delivery> packing;
  for (size_t index = 0; index < ops.sends.size(); ++index) {
    const Transfer& send = ops.sends[index];
    if (const auto packed = sends.packed(index, send, staging_->data())) {
      packing.push_back({*packed, send.region, {}});
    }
  }
  deliver(packing);

  const bool combines = std::ranges::any_of(
      ops.receives, [](const Transfer& transfer) { return transfer.combine.has_value(); });
  auto own_send = ops.sends.begin();
  for (size_t index = 0; index < ops.receives.size(); ++index) {
    const auto& [peer, region, combine] = ops.receives[index];
    if (const auto packed = receives.packed(index, ops.receives[index], staging_->data())) {
      later_.push_back({region, *packed, combine});
    }
    if (peer != rank) continue;
    own_send = std::ranges::find(own_send, ops.sends.end(), rank, &Transfer::peer);
    if (own_send == ops.sends.end() || own_send->region.shape != region.shape) {
      fail(ErrorCode::kMismatch, "rank %d does not send itself the %s that it expects", rank,
           to_string(region.shape));
    }
    (combines ? later_ : own_).push_back({region, (own_send++)->region, combine});
  }
}

void PackedMessages::copy_own() { deliver(own_); }

void PackedMessages::unpack() {
  staging_->record_use(current_stream(staging_->device()));
  deliver(later_);
}

void PackedMessages::deliver(const std::vector<Delivery>& deliveries) {
  Assignments assignments;
  for (const auto& [to, from, combine] : deliveries) assignments.assign(to, from, combine);
  assignments.finish();
}

}  // namespace shardtensor::internal
