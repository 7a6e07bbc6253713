// The part of `Exchange` that deals with neighbours.

#include <cerrno>
#include <cstring>
#include <system_error>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/p2p/exchange.h"
#include "shardtensor/collectives/transports/shm/remote_regions.h"

namespace shardtensor::internal {
namespace {

// Below this, a second copy costs less than waiting for the receiver.
constexpr int64_t kSmallestLoan = 8 << 10;
// A loan that goes straight to its place is read so many chunks at a time.
constexpr int64_t kChunksPerStride = 32;

// Starts a first message, before the inline data or the loan.
struct Envelope {
  Header header;
  uint64_t released;  // Of the first messages that went the other way.
  bool is_read_remotely;
};
static_assert(sizeof(Envelope) <= ShmContext::kEnvelopeBytes);

std::byte* content_of(const Ring& firsts) { return firsts.slot() + ShmContext::kEnvelopeBytes; }

bool has_dense_rows(const Region& region) {
  return region.shape.empty() || region.strides[region.shape.size() - 1] == item_size(region.dtype);
}

}  // namespace

void Exchange::await_shm_peer(const Stream& stream, uint64_t serial, int64_t chunk, Await await,
                              absl::FunctionRef<bool()> is_ready) {
  if (is_ready()) return;
  awaited_stream_ = &stream;
  awaited_serial_ = serial;
  awaited_chunk_ = chunk;
  await([&] {
    if (link_state_.host->doorbell().wait(is_ready, link_state_.transport,
                                          link_state_.host->is_crowded()))
      return true;
    // It may have done its part just before it left.
    if (link_state_.transport.has_lost(stream.peer) && !is_ready())
      fail_connection(link_state_.rank, stream.peer);
    return false;
  });
}

// An earlier exchange may have found no room.
bool Exchange::can_open(const Stream& outgoing) {
  Ring& firsts = outgoing.shm_peer->out.firsts;
  return firsts.next() == outgoing.serial && firsts.has_room() &&
         !outgoing.shm_peer->doorbell->is_closed();
}

void Exchange::open(Stream& outgoing) {
  Ring& firsts = outgoing.shm_peer->out.firsts;
  // A loan would have ranks with other work in hand wait for each other's.
  const bool fits = fits_first_slot(outgoing);
  if (!fits || (finishes_at_once_ && outgoing.bytes >= kSmallestLoan)) {
    RemoteRegionListWriter region_list(
        *link_state_.host,
        {content_of(firsts), static_cast<size_t>(link_state_.sizes.inline_bytes)});
    outgoing.is_read_remotely = true;
    for (int index = outgoing.first_piece; index != kNone && outgoing.is_read_remotely;
         index = pieces_[index].next)
      outgoing.is_read_remotely = region_list.add(pieces_[index].transfer->region);
  }
  const int64_t packed = fits ? outgoing.bytes : outgoing.inlined;
  if (!outgoing.is_read_remotely) pack(outgoing, {0, packed}, content_of(firsts));
  if (outgoing.is_read_remotely || fits) outgoing.chunks_posted = outgoing.chunks;
  new (firsts.slot())
      Envelope{header_of(outgoing), outgoing.shm_peer->in.firsts.next(), outgoing.is_read_remotely};
  firsts.publish();
  outgoing.shm_peer->doorbell->ring();
  outgoing.is_opened = true;
  firsts.warm_up(ShmContext::kEnvelopeBytes + (outgoing.is_read_remotely ? 0 : packed));
}

void Exchange::begin_giving(Stream& outgoing, Await await) {
  if (!outgoing.is_opened) {
    const uint64_t in_the_way =
        outgoing.serial - (outgoing.shm_peer->out.firsts.has_room() ? 0 : Ring::kSlots);
    await_shm_peer(outgoing, in_the_way, Wait::kFirstMessage, await,
                   [&] { return can_open(outgoing); });
    open(outgoing);
  }
  for (int chunk = 0; chunk < kChunksAhead; ++chunk) give_chunk(outgoing, chunk, await);
}

// The ring is empty when a stream begins, since the one before was taken to its end.
void Exchange::give_chunk(Stream& outgoing, int64_t chunk, Await await) {
  if (chunk >= outgoing.chunks || outgoing.is_read_remotely || fits_first_slot(outgoing)) return;
  Ring& chunks = outgoing.shm_peer->out.chunks;
  await_shm_peer(outgoing, outgoing.serial, chunk - Ring::kSlots, await,
                 [&] { return chunks.has_room(); });
  pack(outgoing, span_of(outgoing, chunk), chunks.slot());
  chunks.publish();
  outgoing.shm_peer->doorbell->ring();
  ++outgoing.chunks_posted;
}

void Exchange::end_giving(const Stream& outgoing, Await await) {
  if (!outgoing.is_read_remotely && fits_first_slot(outgoing)) return;
  ShmPeer::Way& way = outgoing.shm_peer->out;
  // A reader that keeps moving gets a new deadline.
  while (!way.firsts.is_released(outgoing.serial)) {
    const uint64_t progress = way.progress->value.load(std::memory_order_relaxed);
    await_shm_peer(outgoing, outgoing.serial, Wait::kFirstMessage, await, [&] {
      return way.firsts.is_released(outgoing.serial) ||
             way.progress->value.load(std::memory_order_relaxed) != progress;
    });
  }
}

void Exchange::begin_taking(Stream& incoming, Await await) {
  const Ring& firsts = incoming.shm_peer->in.firsts;
  await_shm_peer(incoming, incoming.serial, Wait::kFirstMessage, await,
                 [&] { return firsts.has_message(); });
  firsts.prefetch(ShmContext::kEnvelopeBytes + (fits_first_slot(incoming) ? incoming.bytes : 0));
  check_header(incoming, firsts.slot());
  const auto& envelope = *reinterpret_cast<const Envelope*>(firsts.slot());
  incoming.shm_peer->out.firsts.hear_of(envelope.released);
  incoming.is_read_remotely = envelope.is_read_remotely;
  if (incoming.is_read_remotely) {
    pair_remote_regions(incoming, content_of(firsts));
    read_remote_regions(incoming, {0, incoming.inlined});
  } else {
    unpack(incoming, {0, incoming.inlined}, content_of(firsts));
  }
  if (incoming.chunks == 0) end_taking(incoming);
}

void Exchange::take_shared_chunk(Stream& incoming, int64_t chunk, Await await) {
  ShmPeer::Way& way = incoming.shm_peer->in;
  if (incoming.is_read_remotely) {
    Span span = span_of(incoming, chunk);
    if (incoming.is_direct)
      span.bytes = std::min(kChunksPerStride * incoming.chunk_bytes, incoming.bytes - span.offset);
    if (!incoming.is_direct || chunk % kChunksPerStride == 0) read_remote_regions(incoming, span);
    if ((chunk + 1) % kChunksPerStride == 0) ++way.progress->value;
  } else if (fits_first_slot(incoming)) {
    const Span span = span_of(incoming, chunk);
    unpack(incoming, span, content_of(way.firsts) + span.offset);
  } else {
    await_shm_peer(incoming, incoming.serial, chunk, await,
                   [&] { return way.chunks.has_message(); });
    unpack(incoming, span_of(incoming, chunk), way.chunks.slot());
    way.chunks.release();
    incoming.shm_peer->doorbell->ring();
  }
  if (++incoming.chunks_posted == incoming.chunks) end_taking(incoming);
}

void Exchange::end_taking(Stream& incoming) const {
  ShmPeer& sender = *incoming.shm_peer;
  if (incoming.is_read_remotely && sender.doorbell->is_closed())
    fail_connection(link_state_.rank, incoming.peer);
  sender.in.firsts.release();
  sender.doorbell->ring();
  incoming.is_closed = true;
}

void Exchange::pair_remote_regions(Stream& incoming, const std::byte* region_list) {
  int index = incoming.first_piece;
  bool fits = true;
  incoming.is_direct = !combines_;
  for_each_remote_region(*incoming.shm_peer, region_list, [&](const RemoteRegion& remote) {
    fits = fits && index != kNone && pieces_[index].transfer->region.dtype == remote.region.dtype &&
           pieces_[index].bytes == remote.region.bytes();
    if (!fits) return;
    pieces_[index].source = static_cast<int>(remote_regions_.size());
    Region& source = remote_regions_.emplace_back(remote).region;
    const Shape& shape = pieces_[index].transfer->region.shape;
    if (source.shape != shape && source.is_compact())
      source = compact_region(source.data, source.dtype, shape);
    incoming.is_direct &= source.shape == shape && has_dense_rows(pieces_[index].transfer->region);
    index = pieces_[index].next;
  });
  if (!fits || index != kNone)
    fail(ErrorCode::kMismatch, "rank %d does not send the pieces that rank %d expects",
         incoming.peer, link_state_.rank);
}

void Exchange::read_remote_regions(const Stream& incoming, Span span) {
  for_each_box(incoming, span, [&](const Segment& piece, const Box& box, int64_t offset) {
    const RemoteRegion& remote = remote_regions_[piece.source];
    const Region& source = remote.region;
    const Region& target = piece.transfer->region;
    const auto fetch = [&](const Region& to, const Box& part) {
      if (remote.is_mapped) return copy(to, source.subregion(part));
      if (read_process(incoming.shm_peer->process, to, source.subregion(part))) return;
      if (errno == ESRCH || incoming.shm_peer->doorbell->is_closed())
        fail_connection(link_state_.rank, incoming.peer);
      fail(ErrorCode::kTransport,
           "rank %d cannot read the memory of rank %d (%s); set SHARDTENSOR_SAME_HOST=0",
           link_state_.rank, incoming.peer, std::generic_category().message(errno));
    };
    if (source.shape == target.shape) {
      if (remote.is_mapped) return deliver(piece, box, source.subregion(box));
      if (!piece.transfer->combine && has_dense_rows(target))
        return fetch(target.subregion(box), box);
    }
    if (scratch_.data() == nullptr)
      scratch_ = Buffer(std::max(link_state_.sizes.inline_bytes, link_state_.sizes.chunk_bytes));
    std::byte* next = scratch_.data();
    const int64_t first = (span.offset + offset - piece.offset) / item_size(source.dtype);
    for_each_box_in_range(source.shape, first, box.shape.numel(), [&](const Box& part) {
      const Region packed = compact_region(next, source.dtype, part.shape);
      fetch(packed, part);
      next += packed.bytes();
    });
    deliver(piece, box, compact_region(scratch_.data(), source.dtype, box.shape));
  });
}

}  // namespace shardtensor::internal
