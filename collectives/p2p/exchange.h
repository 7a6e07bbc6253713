#pragma once

#include <absl/functional/function_ref.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/collectives/p2p/link_state.h"
#include "shardtensor/collectives/p2p/p2p_ops.h"
#include "shardtensor/collectives/p2p/signature.h"
#include "shardtensor/collectives/traffic.h"
#include "shardtensor/collectives/transports/shm/remote_regions.h"

namespace shardtensor::internal {

/// One batch on its way through a transport. An object serves many in turn, to save allocations.
///
/// The transfers with one peer in one direction form a *stream*. Its first message has a bounded
/// size and holds the header and, if they fit, all the data. Longer streams follow in chunks, which
/// go straight from and to the caller's memory where that is compact, and else through a few
/// staging slots that stay in cache. All ranks work through chunk 0 of every stream, then chunk 1,
/// and so on: that order cannot deadlock, and it fixes the order of every reduction.
///
/// A stream with a neighbour goes through shared memory, and is cut alike. Its sender *lends* the
/// regions if the receiver can read them where they are, and else packs them into the link's rings.
class Exchange {
 public:
  /// Repeats an attempt, which blocks for a tick at most, until that succeeds.
  using Await = absl::FunctionRef<void(absl::FunctionRef<bool()> attempt)>;

  explicit Exchange(LinkState& link_state) : link_state_(link_state) {}

  /// If it `finishes_at_once`, the batch has to last until then.
  void start(const Header& header, const P2POps& given, bool finishes_at_once);
  /// Checks each peer's header before using its data.
  Traffic finish(Await await);

  /// During an `Await`: what that is for.
  Wait current_wait() const;
  /// Whether this exchange has the stream that a peer waits on, and has yet to post its message.
  bool holds_up(const Wait& wait) const;

  /// Shares ownership of the regions' memory, for requests that can no longer be stopped.
  void keep_memory_alive();

 private:
  static constexpr int kMaxWindow = 4;
  static constexpr int kChunksAhead = 2;  // Of those packed for a neighbour.
  static constexpr int kNone = -1;

  struct Segment {
    const Transfer* transfer;
    int64_t offset;  // In its stream.
    int64_t bytes;
    int next = kNone;
    int source =
        kNone;  // What a receive copies: this rank's own piece, or one of `remote_regions_`.
  };

  struct Stream {
    Stream(int its_peer, ShmPeer* its_shm_peer) : peer(its_peer), shm_peer(its_shm_peer) {}

    int peer;
    ShmPeer* shm_peer;
    int first_piece = kNone;
    int last_piece = kNone;
    int64_t bytes = 0;    // With the padding that aligns each piece.
    int64_t payload = 0;  // Without it.
    int64_t inlined = 0;  // How many bytes the first message holds.
    uint64_t serial = 0;
    uint64_t rejections = 0;
    int64_t chunks = 0;
    int64_t chunks_posted = 0;
    int64_t chunk_bytes = 0;
    bool is_direct = false;  // Whether its chunks need no staging or scratch at this end.
    bool is_read_remotely = false;
    bool is_opened = false;  // Whether the first message to a neighbour has been posted.
    bool is_closed = false;  // Whether a neighbour's first message has been released.
    uint64_t tag = 0;
    std::byte* first_message = nullptr;
    std::byte* slots = nullptr;
    Transport::Request first_request = 0;
    std::array<Transport::Request, kMaxWindow> requests = {};
  };

  /// Part of a stream, in bytes.
  struct Span {
    int64_t offset;
    int64_t bytes;
  };

  int64_t form_streams(const std::vector<Transfer>& transfers,
                       std::vector<LinkState::PeerCounters>& lanes, std::vector<Stream>& streams);
  void cut_into_messages(Stream& stream);
  void allocate_staging();
  bool is_own(const Stream& stream) const { return stream.peer == link_state_.rank; }
  bool is_carried(const Stream& stream) const {
    return !is_own(stream) && stream.shm_peer == nullptr;
  }
  Header header_of(const Stream& stream) const;
  void check_header(const Stream& stream, const std::byte* first_message) const;
  static Span span_of(const Stream& stream, int64_t chunk);
  std::byte* memory_of(const Stream& stream, int64_t chunk) const;

  void await_message(const Stream& stream, int64_t chunk, Await await);
  void send_first_message(Stream& stream);
  void take_first_message(Stream& stream, Await await);
  void send_chunk(Stream& stream, int64_t chunk);
  void expect_chunk(Stream& stream, int64_t chunk);
  void take_chunk(Stream& stream, int64_t chunk, Await await);

  // With neighbours, in transports/shm/streams.cc.
  void await_shm_peer(const Stream& stream, uint64_t serial, int64_t chunk, Await await,
                      absl::FunctionRef<bool()> is_ready);
  /// If so it goes whole, even where it is cut for the backend's sake.
  bool fits_first_slot(const Stream& stream) const {
    return stream.bytes <= link_state_.sizes.inline_bytes;
  }
  static bool can_open(const Stream& outgoing);
  void open(Stream& outgoing);
  void begin_giving(Stream& outgoing, Await await);
  void give_chunk(Stream& outgoing, int64_t chunk, Await await);
  void end_giving(const Stream& outgoing, Await await);
  void begin_taking(Stream& incoming, Await await);
  void take_shared_chunk(Stream& incoming, int64_t chunk, Await await);
  void end_taking(Stream& incoming) const;
  void pair_remote_regions(Stream& incoming, const std::byte* region_list);
  void read_remote_regions(const Stream& incoming, Span span);

  /// Calls `fn(piece, box, offset within the span)` on the boxes that a span consists of.
  void for_each_box(const Stream& stream, Span span,
                    absl::FunctionRef<void(const Segment&, const Box&, int64_t)> fn) const;
  void pack(const Stream& stream, Span span, std::byte* packed) const;
  void unpack(const Stream& stream, Span span, const std::byte* packed) const;
  void pair_own_pieces(const Stream& incoming);
  void copy_own(const Stream& stream, Span span) const;
  void deliver(const Segment& piece, const Box& box, const Region& values) const;
  void deliver(const Segment& piece, const Region& target, const Region& values) const;
  /// Calls `fn(piece)` if the span is all of the stream, as it is for a short one.
  template <typename Fn>
  bool for_each_whole_piece(const Stream& stream, Span span, Fn fn) const {
    if (span.bytes != stream.bytes) return false;
    for (int index = stream.first_piece; index != kNone; index = pieces_[index].next)
      fn(pieces_[index]);
    return true;
  }

  LinkState& link_state_;
  Header header_;
  P2POps kept_ops_;  // Unless the caller's lasts.
  std::vector<RemoteRegion> remote_regions_;
  std::vector<Segment> pieces_;
  std::vector<Stream> outgoing_;
  std::vector<Stream> incoming_;
  Buffer staging_;
  Buffer scratch_;  // One span of a loan that cannot go straight to its place.
  int window_ = 1;
  bool combines_ = false;
  bool finishes_at_once_ = false;
  Stores stores_ = Stores::kCached;
  Traffic traffic_;
  const Stream* awaited_stream_ = nullptr;
  uint64_t awaited_serial_ = 0;
  int64_t awaited_chunk_ = 0;
  std::vector<std::shared_ptr<const Storage>> kept_alive_;
};

}  // namespace shardtensor::internal
