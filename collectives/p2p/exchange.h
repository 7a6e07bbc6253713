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

/// Carries out one `P2POps` over a transport. An object serves many of them in turn, to save
/// allocations.
///
/// The transfers with one peer in one direction form a *stream*, in which each is a *segment*. A
/// stream's first message has a bounded size, and holds the header and, if they fit, all the data.
/// The data of a longer stream follow in *chunks*. These go straight from and to the caller's
/// memory where that is compact, and otherwise through a few staging slots that stay in cache. All
/// ranks work through chunk 0 of every stream, then chunk 1, and so on. That order cannot deadlock,
/// and it fixes the order of every reduction.
///
/// A stream with a *local peer*, which is another rank on this host, goes through shared memory and
/// is cut into the same chunks. If the receiver can read the sender's regions where they are, the
/// sender passes only a list of them. Otherwise it packs them into ring buffers.
class Exchange {
 public:
  /// A function that repeats an attempt until it succeeds. Each attempt blocks for one tick at
  /// most.
  using Await = absl::FunctionRef<void(absl::FunctionRef<bool()> attempt)>;

  explicit Exchange(LinkState& link_state) : links_(link_state) {}

  /// Posts the first messages. If `finishes_at_once` is set, `given` is not copied, and has to last
  /// until `finish` returns.
  void start(const Header& header, const P2POps& given, bool finishes_at_once);
  /// Completes the exchange. It checks each peer's header before using that peer's data.
  Traffic finish(Await await);

  /// Returns the message that the current `Await` is waiting for.
  Wait current_wait() const;
  /// Whether this exchange has the stream that a peer waits on, and has not yet posted the message.
  bool holds_up(const Wait& wait) const;

  /// Shares ownership of the regions' memory, for requests that can no longer be stopped.
  void keep_memory_alive();

 private:
  static constexpr int kMaxWindow = 4;
  static constexpr int kChunksAhead = 2;  // How far a sender packs ahead for a local peer.
  static constexpr int kNone = -1;

  struct Segment {
    const Transfer* transfer;
    int64_t offset;  // The offset within its stream.
    int64_t bytes;
    int next = kNone;
    // What a receive copies from: a segment that the rank sends itself, or one of
    // `remote_regions_`.
    int source = kNone;
  };

  struct Stream {
    Stream(int its_peer, ShmPeer* its_shm_peer) : peer(its_peer), shm_peer(its_shm_peer) {}

    int peer;
    ShmPeer* shm_peer;
    int first_segment = kNone;
    int last_segment = kNone;
    int64_t bytes = 0;    // The size, with the padding that aligns each segment.
    int64_t payload = 0;  // The size without padding.
    int64_t inlined = 0;  // How many bytes the first message holds.
    uint64_t serial = 0;
    uint64_t rejections = 0;
    int64_t chunks = 0;
    int64_t chunks_posted = 0;
    int64_t chunk_bytes = 0;
    bool is_direct = false;  // Whether the chunks need no staging or scratch memory at this end.
    bool is_read_remotely = false;
    bool is_opened = false;  // Whether the first message to a local peer has been posted.
    bool is_closed = false;  // Whether a local peer's first message has been released.
    uint64_t tag = 0;
    std::byte* first_message = nullptr;
    std::byte* slots = nullptr;
    Transport::Request first_request = 0;
    std::array<Transport::Request, kMaxWindow> requests = {};
  };

  /// A range of bytes within a stream.
  struct Span {
    int64_t offset;
    int64_t bytes;
  };

  int64_t form_streams(const std::vector<Transfer>& transfers,
                       std::vector<LinkState::PeerCounters>& counters,
                       std::vector<Stream>& streams);
  void cut_into_messages(Stream& stream);
  void allocate_staging();
  bool is_own(const Stream& stream) const { return stream.peer == links_.rank; }
  bool uses_transport(const Stream& stream) const {
    return !is_own(stream) && stream.shm_peer == nullptr;
  }
  Header header_of(const Stream& stream) const;
  void check_header(const Stream& stream, const std::byte* first_message) const;
  static Span span_of(const Stream& stream, int64_t chunk);
  std::byte* memory_of(const Stream& stream, int64_t chunk) const;

  void await_message(const Stream& stream, int64_t chunk, Await await);
  void send_first_message(Stream& stream);
  void receive_first_message(Stream& stream, Await await);
  void send_chunk(Stream& stream, int64_t chunk);
  void post_chunk_receive(Stream& stream, int64_t chunk);
  void receive_chunk(Stream& stream, int64_t chunk, Await await);

  // These functions handle local peers, and are defined in transports/shm/streams.cc.
  void await_shm_peer(const Stream& stream, uint64_t serial, int64_t chunk, Await await,
                      absl::FunctionRef<bool()> is_ready);
  /// Whether the stream fits in a first message in shared memory. It is then sent whole, even if it
  /// is cut into chunks for the backend's sake.
  bool fits_first_slot(const Stream& stream) const {
    return stream.bytes <= links_.sizes.inline_bytes;
  }
  static bool can_open(const Stream& outgoing);
  void open(Stream& outgoing);
  void begin_shm_send(Stream& outgoing, Await await);
  void send_shm_chunk(Stream& outgoing, int64_t chunk, Await await);
  void end_shm_send(const Stream& outgoing, Await await);
  void begin_shm_receive(Stream& incoming, Await await);
  void receive_shm_chunk(Stream& incoming, int64_t chunk, Await await);
  void end_shm_receive(Stream& incoming) const;
  void pair_remote_regions(Stream& incoming, const std::byte* region_list);
  void read_remote_regions(const Stream& incoming, Span span);

  /// Calls `fn(segment, box, offset within the span)` on the boxes that a span consists of.
  void for_each_box(const Stream& stream, Span span,
                    absl::FunctionRef<void(const Segment&, const Box&, int64_t)> fn) const;
  void pack(const Stream& stream, Span span, std::byte* packed) const;
  void unpack(const Stream& stream, Span span, const std::byte* packed) const;
  void pair_own_segments(const Stream& incoming);
  void copy_own(const Stream& stream, Span span) const;
  void deliver(const Segment& segment, const Box& box, const Region& values) const;
  void deliver(const Segment& segment, const Region& target, const Region& values) const;
  /// If the span is the whole stream, as it is for a short one, calls `fn(segment)` on each segment
  /// and returns true.
  template <typename Fn>
  bool for_each_whole_segment(const Stream& stream, Span span, Fn fn) const {
    if (span.bytes != stream.bytes) return false;
    for (int index = stream.first_segment; index != kNone; index = segments_[index].next)
      fn(segments_[index]);
    return true;
  }

  LinkState& links_;
  Header header_;
  P2POps kept_ops_;  // A copy of the caller's, unless those last long enough.
  std::vector<RemoteRegion> remote_regions_;
  std::vector<Segment> segments_;
  std::vector<Stream> outgoing_;
  std::vector<Stream> incoming_;
  Buffer staging_;
  // Holds one span of a local peer's regions that cannot be read straight into place.
  Buffer scratch_;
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
