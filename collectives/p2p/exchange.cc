#include "shardtensor/collectives/p2p/exchange.h"

#include <algorithm>
#include <cstring>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/transports/shm/shm_context.h"

namespace shardtensor::internal {
namespace {

constexpr uint64_t kFirstMessageTag = Transport::kFirstTag;
constexpr uint64_t kFirstChunkTag = kFirstMessageTag + 1;
constexpr uint64_t kNarrowTags = 32000;

// Segments and chunks begin at multiples of the largest item size, so no chunk splits an element.
constexpr int64_t kSegmentAlignment = 16;
constexpr int64_t kHeaderBytes = sizeof(Header);

// An output larger than this will have left the cache by the time it is read.
constexpr int64_t kStreamingOutput = 8 << 20;

}  // namespace

void Exchange::start(const Header& header, const P2POps& given, bool finishes_at_once) {
  const P2POps& ops = finishes_at_once ? given : kept_ops_ = given;
  remote_regions_.clear();
  header_ = header;
  finishes_at_once_ = finishes_at_once;
  segments_.clear();
  traffic_ = {.bytes_sent = form_streams(ops.sends, links_.to, outgoing_)};
  // Streams to local peers are opened first, since such a peer may be waiting already.
  for (Stream& stream : outgoing_) {
    if (is_own(stream)) continue;
    ++traffic_.messages_sent;
    if (stream.shm_peer == nullptr) continue;
    traffic_.bytes_sent_within_host += stream.payload;
    if (can_open(stream)) open(stream);
  }
  traffic_.bytes_received = form_streams(ops.receives, links_.from, incoming_);
  allocate_staging();

  combines_ = std::ranges::any_of(
      ops.receives, [](const Transfer& transfer) { return transfer.combine.has_value(); });
  int64_t output_bytes = 0;
  for (Stream& stream : incoming_) {
    output_bytes += stream.bytes;
    if (!uses_transport(stream)) continue;
    stream.first_request =
        links_.transport.receive(stream.peer, kFirstMessageTag, stream.first_message,
                                 kHeaderBytes + links_.sizes.inline_bytes);
    // A wide tag matches only a sender that agrees, so there is no need to see its header first.
    if (links_.has_wide_tags) {
      for (int chunk = 0; chunk < window_; ++chunk) post_chunk_receive(stream, chunk);
    }
  }
  stores_ = output_bytes >= kStreamingOutput && !combines_ ? Stores::kStreaming : Stores::kCached;

  for (Stream& stream : outgoing_) {
    if (uses_transport(stream)) send_first_message(stream);
  }
  for (int chunk = 0; chunk < window_; ++chunk) {
    for (Stream& stream : outgoing_) send_chunk(stream, chunk);
  }
}

Traffic Exchange::finish(Await await) {
  int64_t chunks = 0;
  for (Stream& stream : outgoing_) {
    if (stream.shm_peer != nullptr) begin_shm_send(stream, await);
    chunks = std::max(chunks, stream.chunks);
  }
  // If nothing is reduced, the order is free, so the rank copies its own part while the others' are
  // on their way.
  for (Stream& stream : incoming_) {
    if (is_own(stream) && !combines_) receive_first_message(stream, await);
  }
  for (Stream& stream : incoming_) {
    if (!is_own(stream) || combines_) receive_first_message(stream, await);
    chunks = std::max(chunks, stream.chunks);
  }

  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    for (Stream& stream : incoming_) receive_chunk(stream, chunk, await);
    for (Stream& stream : outgoing_) {
      if (stream.shm_peer != nullptr) send_shm_chunk(stream, chunk + kChunksAhead, await);
      if (!uses_transport(stream) || chunk >= stream.chunks) continue;
      await_message(stream, chunk, await);
      send_chunk(stream, chunk + window_);
    }
  }
  for (const Stream& stream : outgoing_) {
    if (stream.shm_peer != nullptr) end_shm_send(stream, await);
    if (uses_transport(stream)) await_message(stream, Wait::kFirstMessage, await);
  }
  staging_ = Buffer();
  scratch_ = Buffer();
  return traffic_;
}

Wait Exchange::current_wait() const {
  const Stream& stream = *awaited_stream_;
  const bool is_send =
      std::ranges::any_of(outgoing_, [&](const Stream& sent) { return &sent == &stream; });
  return {links_.rank, stream.peer, is_send, awaited_serial_, awaited_chunk_, header_};
}

bool Exchange::holds_up(const Wait& wait) const {
  return std::ranges::any_of(wait.is_send ? incoming_ : outgoing_, [&](const Stream& stream) {
    if (stream.peer != wait.rank || stream.serial != wait.stream) return false;
    if (stream.shm_peer != nullptr && wait.chunk == Wait::kFirstMessage)
      return !(wait.is_send ? stream.is_closed : stream.is_opened);
    return wait.chunk >= stream.chunks_posted || wait.call != header_;
  });
}

void Exchange::keep_memory_alive() {
  for (const Segment& segment : segments_) {
    if (const Storage* storage = segment.transfer->region.storage) {
      kept_alive_.push_back(storage->shared_from_this());
    }
  }
}

// Groups the transfers by peer into streams. Returns the bytes that cross between ranks.
int64_t Exchange::form_streams(const std::vector<Transfer>& transfers,
                               std::vector<LinkState::PeerCounters>& counters,
                               std::vector<Stream>& streams) {
  streams.clear();
  int64_t payload = 0;
  for (const Transfer& transfer : transfers) {
    int& slot = counters[transfer.peer].stream;
    if (slot == kNone) {
      slot = static_cast<int>(streams.size());
      streams
          .emplace_back(transfer.peer,
                        links_.shm != nullptr ? links_.shm->shm_peer(transfer.peer) : nullptr)
          .rejections = links_.rejections[transfer.peer];
    }
    Stream& stream = streams[slot];
    const int segment = static_cast<int>(segments_.size());
    const int64_t offset = round_up(stream.bytes, kSegmentAlignment);
    const int64_t bytes = transfer.region.bytes();
    segments_.push_back({&transfer, offset, bytes});
    (stream.last_segment == kNone ? stream.first_segment : segments_[stream.last_segment].next) =
        segment;
    stream.last_segment = segment;
    stream.bytes = offset + bytes;
    stream.payload += bytes;
  }
  for (Stream& stream : streams) {
    counters[stream.peer].stream = kNone;
    stream.serial = counters[stream.peer].streams++;
    cut_into_messages(stream);
    if (!is_own(stream)) payload += stream.payload;
  }
  return payload;
}

void Exchange::cut_into_messages(Stream& stream) {
  const MessageSizes::Cut cut = links_.sizes.cut(stream.bytes);
  stream.inlined = cut.inlined;
  stream.chunk_bytes = cut.chunk_bytes;
  if (cut.chunk_bytes == 0) return;
  const Segment& segment = segments_[stream.first_segment];
  stream.chunks = ceil_div(stream.bytes - stream.inlined, stream.chunk_bytes);
  if (!uses_transport(stream)) return;
  stream.is_direct =
      segment.next == kNone && !segment.transfer->combine && segment.transfer->region.is_compact();
  // The serial number keeps the chunks of overlapping exchanges apart.
  stream.tag = links_.has_wide_tags
                   ? Hash().add(header_of(stream).hash()).add(stream.serial).value() | uint64_t{1}
                                                                                           << 63
                   : kFirstChunkTag + stream.serial % kNarrowTags;
}

void Exchange::allocate_staging() {
  const auto for_each_on_transport = [this](auto fn) {
    for (Stream& stream : outgoing_) {
      if (uses_transport(stream)) fn(stream, stream.inlined);
    }
    for (Stream& stream : incoming_) {
      if (uses_transport(stream)) fn(stream, links_.sizes.inline_bytes);
    }
  };
  const auto slot_bytes = [](const Stream& stream) {
    return stream.is_direct ? 0 : stream.chunk_bytes;
  };

  int64_t first_messages = 0;
  int64_t one_slot_each = 0;
  for_each_on_transport([&](const Stream& stream, int64_t inlined) {
    first_messages += round_up(kHeaderBytes + inlined, kHeaderBytes);
    one_slot_each += slot_bytes(stream);
  });
  if (first_messages == 0) return;
  window_ = static_cast<int>(std::clamp<int64_t>(kStagingBudget / (one_slot_each + 1), 1,
                                                 std::min(links_.sizes.window, kMaxWindow)));
  staging_ = Buffer(first_messages + window_ * one_slot_each);

  std::byte* next = staging_.data();
  for_each_on_transport([&](Stream& stream, int64_t inlined) {
    stream.first_message = next;
    stream.slots = next + round_up(kHeaderBytes + inlined, kHeaderBytes);
    next = stream.slots + window_ * slot_bytes(stream);
  });
}

Header Exchange::header_of(const Stream& stream) const {
  Header header = header_;
  header.bytes = stream.bytes;
  header.history += stream.rejections;
  return header;
}

void Exchange::check_header(const Stream& stream, const std::byte* first_message) const {
  Header header;
  std::memcpy(&header, first_message, kHeaderBytes);
  if (header != header_of(stream)) {
    Header expected = header_of(stream);
    expected.history -= stream.rejections;
    header.history -= stream.rejections;
    throw HeaderMismatch{expected, header, stream.peer};
  }
}

Exchange::Span Exchange::span_of(const Stream& stream, int64_t chunk) {
  const int64_t offset = stream.inlined + chunk * stream.chunk_bytes;
  return {offset, std::min(stream.chunk_bytes, stream.bytes - offset)};
}

std::byte* Exchange::memory_of(const Stream& stream, int64_t chunk) const {
  return stream.is_direct
             ? segments_[stream.first_segment].transfer->region.data + span_of(stream, chunk).offset
             : stream.slots + chunk % window_ * stream.chunk_bytes;
}

void Exchange::await_message(const Stream& stream, int64_t chunk, Await await) {
  awaited_stream_ = &stream;
  awaited_serial_ = stream.serial;
  awaited_chunk_ = chunk;
  const Transport::Request request =
      chunk == Wait::kFirstMessage ? stream.first_request : stream.requests[chunk % window_];
  await([&] { return links_.transport.wait(request); });
}

void Exchange::send_first_message(Stream& stream) {
  const Header header = header_of(stream);
  std::memcpy(stream.first_message, &header, kHeaderBytes);
  pack(stream, {0, stream.inlined}, stream.first_message + kHeaderBytes);
  stream.first_request = links_.transport.send(stream.peer, kFirstMessageTag, stream.first_message,
                                               kHeaderBytes + stream.inlined);
}

void Exchange::receive_first_message(Stream& stream, Await await) {
  if (is_own(stream)) {
    pair_own_segments(stream);
    copy_own(stream, {0, stream.inlined});
    return;
  }
  if (stream.shm_peer != nullptr) return begin_shm_receive(stream, await);
  await_message(stream, Wait::kFirstMessage, await);
  check_header(stream, stream.first_message);
  if (!links_.has_wide_tags) {
    for (int chunk = 0; chunk < window_; ++chunk) post_chunk_receive(stream, chunk);
  }
  unpack(stream, {0, stream.inlined}, stream.first_message + kHeaderBytes);
}

void Exchange::send_chunk(Stream& stream, int64_t chunk) {
  if (!uses_transport(stream) || chunk >= stream.chunks) return;
  const Span span = span_of(stream, chunk);
  std::byte* memory = memory_of(stream, chunk);
  if (!stream.is_direct) pack(stream, span, memory);
  ++stream.chunks_posted;
  stream.requests[chunk % window_] =
      links_.transport.send(stream.peer, stream.tag, memory, span.bytes);
}

void Exchange::post_chunk_receive(Stream& stream, int64_t chunk) {
  if (chunk >= stream.chunks) return;
  ++stream.chunks_posted;
  stream.requests[chunk % window_] = links_.transport.receive(
      stream.peer, stream.tag, memory_of(stream, chunk), span_of(stream, chunk).bytes);
}

void Exchange::receive_chunk(Stream& stream, int64_t chunk, Await await) {
  if (chunk >= stream.chunks) return;
  if (is_own(stream)) {
    copy_own(stream, span_of(stream, chunk));
    return;
  }
  if (stream.shm_peer != nullptr) return receive_shm_chunk(stream, chunk, await);
  await_message(stream, chunk, await);
  if (!stream.is_direct) unpack(stream, span_of(stream, chunk), memory_of(stream, chunk));
  post_chunk_receive(stream, chunk + window_);
}

void Exchange::for_each_box(const Stream& stream, Span span,
                            absl::FunctionRef<void(const Segment&, const Box&, int64_t)> fn) const {
  for (int index = stream.first_segment; index != kNone; index = segments_[index].next) {
    const Segment& segment = segments_[index];
    int64_t position = std::max(span.offset, segment.offset);
    const int64_t end = std::min(span.offset + span.bytes, segment.offset + segment.bytes);
    if (position >= end) continue;
    const Region& region = segment.transfer->region;
    const int64_t item = item_size(region.dtype);
    for_each_box_in_range(region.shape, (position - segment.offset) / item, (end - position) / item,
                          [&](const Box& box) {
                            fn(segment, box, position - span.offset);
                            position += box.shape.numel() * item;
                          });
  }
}

void Exchange::pack(const Stream& stream, Span span, std::byte* packed) const {
  const auto pack_whole = [&](const Segment& segment) {
    const Region& region = segment.transfer->region;
    copy(compact_region(packed + segment.offset, region.dtype, region.shape), region);
  };
  if (for_each_whole_segment(stream, span, pack_whole)) return;
  for_each_box(stream, span, [&](const Segment& segment, const Box& box, int64_t offset) {
    const Region& region = segment.transfer->region;
    copy(compact_region(packed + offset, region.dtype, box.shape), region.subregion(box));
  });
}

void Exchange::unpack(const Stream& stream, Span span, const std::byte* packed) const {
  const auto unpack_whole = [&](const Segment& segment) {
    const Region& region = segment.transfer->region;
    deliver(segment, region, compact_region(packed + segment.offset, region.dtype, region.shape));
  };
  if (for_each_whole_segment(stream, span, unpack_whole)) return;
  for_each_box(stream, span, [&](const Segment& segment, const Box& box, int64_t offset) {
    deliver(segment, box,
            compact_region(packed + offset, segment.transfer->region.dtype, box.shape));
  });
}

void Exchange::pair_own_segments(const Stream& incoming) {
  const auto outgoing = std::ranges::find(outgoing_, links_.rank, &Stream::peer);
  int source = outgoing == outgoing_.end() ? kNone : outgoing->first_segment;
  for (int index = incoming.first_segment; index != kNone; index = segments_[index].next) {
    const Region& region = segments_[index].transfer->region;
    if (source == kNone || segments_[source].transfer->region.shape != region.shape ||
        segments_[source].transfer->region.dtype != region.dtype) {
      fail(ErrorCode::kMismatch, "rank %d does not send itself the %s %s that it expects",
           links_.rank, to_string(region.dtype), to_string(region.shape));
    }
    segments_[index].source = source;
    source = segments_[source].next;
  }
}

void Exchange::copy_own(const Stream& stream, Span span) const {
  const auto copy_whole = [&](const Segment& segment) {
    deliver(segment, segment.transfer->region, segments_[segment.source].transfer->region);
  };
  if (for_each_whole_segment(stream, span, copy_whole)) return;
  for_each_box(stream, span, [&](const Segment& segment, const Box& box, int64_t /*offset*/) {
    deliver(segment, box, segments_[segment.source].transfer->region.subregion(box));
  });
}

void Exchange::deliver(const Segment& segment, const Box& box, const Region& values) const {
  deliver(segment, segment.transfer->region.subregion(box), values);
}

void Exchange::deliver(const Segment& segment, const Region& target, const Region& values) const {
  if (segment.transfer->combine) {
    combine(*segment.transfer->combine, target, values);
  } else {
    copy(target, values, stores_);
  }
}

}  // namespace shardtensor::internal
