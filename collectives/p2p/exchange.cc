#include "shardtensor/collectives/p2p/exchange.h"

#include <algorithm>

namespace shardtensor::internal {

void Exchange::start(const Header& header, const P2POps& given, bool finishes_at_once) {
  const P2POps& ops = finishes_at_once ? given : kept_ops_ = given;
  streams_.form_outgoing(header, ops);
  // Streams to local peers are opened first, since such a peer may be waiting already.
  shm_.start(finishes_at_once);
  streams_.form_incoming(ops);
  network_.start();
}

void Exchange::finish(Await await) {
  using enum PeerStream::Path;
  int64_t chunks = 0;
  for (PeerStream& stream : streams_.outgoing) {
    if (stream.path == kSharedMemory) shm_.begin_send(stream, await);
    chunks = std::max(chunks, stream.chunks);
  }
  // If nothing is reduced, the order is free, so the rank copies its own part while the others' are
  // on their way.
  const auto comes_early = [&](const PeerStream& stream) {
    return stream.path == kOwnRank && !streams_.combines();
  };
  for (PeerStream& stream : streams_.incoming) {
    if (comes_early(stream)) receive_first_message(stream, await);
  }
  for (PeerStream& stream : streams_.incoming) {
    if (!comes_early(stream)) receive_first_message(stream, await);
    chunks = std::max(chunks, stream.chunks);
  }
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    for (PeerStream& stream : streams_.incoming) {
      if (chunk < stream.chunks) receive_chunk(stream, chunk, await);
    }
    for (PeerStream& stream : streams_.outgoing) {
      if (chunk >= stream.chunks) continue;
      if (stream.path == kSharedMemory) shm_.send_ahead_of(stream, chunk, await);
      if (stream.path == kTransport) network_.finish_chunk(stream, chunk, await);
    }
  }
  for (const PeerStream& stream : streams_.outgoing) {
    if (stream.path == kSharedMemory) shm_.end_send(stream, await);
    if (stream.path == kTransport) network_.end_send(stream, await);
  }
  network_.release_memory();
  shm_.release_memory();
}

void Exchange::receive_first_message(PeerStream& incoming, Await await) {
  switch (incoming.path) {
    case PeerStream::Path::kOwnRank:
      streams_.pair_own_segments(incoming);
      return streams_.copy_own(incoming, incoming.inlined_range());
    case PeerStream::Path::kSharedMemory:
      return shm_.receive_first_message(incoming, await);
    case PeerStream::Path::kTransport:
      return network_.receive_first_message(incoming, await);
  }
}

void Exchange::receive_chunk(PeerStream& incoming, int64_t chunk, Await await) {
  switch (incoming.path) {
    case PeerStream::Path::kOwnRank:
      return streams_.copy_own(incoming, incoming.range_of(chunk));
    case PeerStream::Path::kSharedMemory:
      return shm_.receive_chunk(incoming, chunk, await);
    case PeerStream::Path::kTransport:
      return network_.receive_chunk(incoming, chunk, await);
  }
}

void Exchange::add_traffic_to(Traffic& traffic) const {
  using enum PeerStream::Path;
  for (const PeerStream& stream : streams_.outgoing) {
    if (stream.path == kOwnRank) continue;
    ++traffic.messages_sent;
    traffic.bytes_sent += stream.payload;
    if (stream.path == kSharedMemory) traffic.bytes_sent_within_host += stream.payload;
  }
  for (const PeerStream& stream : streams_.incoming) {
    if (stream.path != kOwnRank) traffic.bytes_received += stream.payload;
  }
}

bool Exchange::holds_up(const Wait& wait) const {
  return std::ranges::any_of(
      wait.is_send ? streams_.incoming : streams_.outgoing, [&](const PeerStream& stream) {
        if (stream.peer != wait.rank || stream.serial != wait.stream) return false;
        if (stream.path == PeerStream::Path::kSharedMemory && wait.chunk == Wait::kFirstMessage)
          return !(wait.is_send ? stream.is_closed : stream.is_opened);
        return wait.chunk >= stream.chunks_posted || wait.call != streams_.call();
      });
}

void Exchange::keep_memory_alive() {
  for (const Segment& segment : streams_.segments) {
    if (const Storage* storage = segment.transfer->region.storage)
      kept_alive_.push_back(storage->keep_alive());
  }
}

}  // namespace shardtensor::internal
