#include "shardtensor/collectives/transports/shm/shm_context.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/bootstrap/host.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/p2p/message_sizes.h"
#include "shardtensor/collectives/transports/shm/remote_regions.h"

namespace shardtensor::internal {
namespace {

constexpr Transport::Traits kWithinHost = {
    .chunk_bytes = 128 << 10, .window = Ring::kSlots, .has_wide_tags = false};

// A mailbox is its owner's door, and then a way out to each rank of the host. Each has pages of its
// own, so that a neighbour maps only the two that it uses.
struct MailboxLayout {
  static constexpr int64_t kLargestPage = 64 << 10;

  explicit MailboxLayout(const MessageSizes& sizes)
      : first_bytes(ShmContext::kEnvelopeBytes + sizes.inline_bytes),
        chunk_bytes(sizes.chunk_bytes),
        way_bytes(round_up(int64_t{sizeof(SharedCount)} + Ring::bytes_for(first_bytes) +
                               Ring::bytes_for(chunk_bytes),
                           kLargestPage)) {}

  int64_t offset_of(int64_t place) const { return kLargestPage + place * way_bytes; }

  ShmPeer::Way way_at(std::byte* start) const {
    std::byte* firsts = start + sizeof(SharedCount);
    return {{firsts, first_bytes},
            {firsts + Ring::bytes_for(first_bytes), chunk_bytes},
            reinterpret_cast<SharedCount*>(start)};
  }

  int64_t first_bytes;
  int64_t chunk_bytes;
  int64_t way_bytes;
};

struct Address {
  SharedFile::Name mailbox;
  // Something to try a cross-memory read on.
  std::byte* readable;
  cpu_set_t cores;
};

// The ranks of this host that want the path, or none if this one does not.
std::vector<int> ranks_of_host(ProcessGroup& world_group, const char* operation) {
  uint64_t own = 0;
  agree(gather_on(world_group, operation), [&] {
    if (is_same_host_path_wanted()) own = Hash().add_all(host_identity()).value() | 1;
  });
  const std::vector<uint64_t> hosts = gather_values(world_group, operation, own);
  std::vector<int> ranks;
  for (int rank = 0; rank < world_group.size() && own != 0; ++rank) {
    if (hosts[rank] == own) ranks.push_back(rank);
  }
  return ranks;
}

// What a rank can do with all its neighbours.
struct Reach {
  bool mailboxes = false;
  bool processes = true;
};

// Ranks that are threads do not start a heap, which would keep a test from forking.
const SharedHeap* heap_for(const std::vector<int>& ranks, const ShmContext& host) {
  const bool has_other_process = std::ranges::any_of(ranks, [&](int rank) {
    const ShmPeer* shm_peer = host.shm_peer(rank);
    return shm_peer != nullptr && shm_peer->process != getpid();
  });
  return has_other_process ? share_pool() : pool_heap();
}

// Collective, also for the ranks with no `host`, whose pools stay private. Returns this rank's heap
// if all `ranks` could open each other's.
const SharedHeap* open_heaps(ProcessGroup& world_group, const char* operation,
                             const std::vector<int>& ranks, const ShmContext* host) {
  const SharedHeap* own = host != nullptr ? heap_for(ranks, *host) : nullptr;
  const std::vector<SharedFile::Name> names =
      gather_values(world_group, operation, own != nullptr ? own->name() : SharedFile::Name());
  std::vector<SharedFile> files;
  files.reserve(ranks.size());
  for (const int rank : ranks)
    files.emplace_back(own != nullptr ? names[rank] : SharedFile::Name());
  const std::vector<uint8_t> opened = gather_values<uint8_t>(
      world_group, operation, std::ranges::all_of(files, &SharedFile::is_open) ? 1 : 0);
  if (own == nullptr || std::ranges::any_of(ranks, [&](int rank) { return opened[rank] == 0; }))
    return nullptr;
  for (size_t place = 0; place < ranks.size(); ++place) {
    if (ShmPeer* shm_peer = host->shm_peer(ranks[place])) shm_peer->heap = std::move(files[place]);
  }
  return own;
}

}  // namespace

bool is_same_host_path_wanted() {
  const char* set = std::getenv("SHARDTENSOR_SAME_HOST");
  const std::string_view text = set != nullptr ? set : "";
  if (!text.empty() && text != "0" && text != "1")
    fail_argument("DeviceMesh: SHARDTENSOR_SAME_HOST is \"%s\"; set it to 0 or 1", set);
  return text != "0";
}

std::unique_ptr<ShmContext> ShmContext::meet(ProcessGroup& world_group, const char* operation,
                                             const Transport::Traits& backend) {
  const std::vector<int> ranks = ranks_of_host(world_group, operation);
  auto own = std::make_unique<ShmContext>();
  own->traits_ = std::ssize(ranks) == world_group.size() ? kWithinHost : backend;
  const MailboxLayout layout(MessageSizes(own->traits_, world_group.size()));
  const int64_t bytes = layout.offset_of(std::ssize(ranks));
  const SharedFile file = ranks.size() > 1 ? SharedFile(bytes) : SharedFile();
  own->mailbox_ = file.map(0, bytes, /*is_writable=*/true);
  Reach reach = {.mailboxes = own->mailbox_ != nullptr};
  const std::vector<Address> addresses = gather_values(
      world_group, operation, Address{file.name(), own->mailbox_.get(), allowed_cores()});
  cpu_set_t cores = {};
  for (const int rank : ranks) CPU_OR(&cores, &cores, &addresses[rank].cores);
  own->is_crowded_ = std::ssize(ranks) > CPU_COUNT(&cores);

  own->by_rank_.resize(world_group.size());
  own->shm_peers_.reserve(ranks.size());
  const int64_t own_place = std::ranges::find(ranks, world_group.rank()) - ranks.begin();
  for (int64_t place = 0; place < std::ssize(ranks) && reach.mailboxes; ++place) {
    if (place == own_place) continue;
    const Address& address = addresses[ranks[place]];
    ShmPeer& shm_peer = own->shm_peers_.emplace_back();
    own->by_rank_[ranks[place]] = &shm_peer;
    const SharedFile mailbox(address.mailbox);
    shm_peer.doorbell_view = mailbox.map(0, sizeof(Doorbell), /*is_writable=*/true);
    shm_peer.way_view =
        mailbox.map(layout.offset_of(own_place), layout.way_bytes, /*is_writable=*/true);
    reach.mailboxes = shm_peer.doorbell_view != nullptr && shm_peer.way_view != nullptr;
    if (!reach.mailboxes) break;
    shm_peer.out = layout.way_at(own->mailbox_.get() + layout.offset_of(place));
    shm_peer.in = layout.way_at(shm_peer.way_view.get());
    shm_peer.doorbell = reinterpret_cast<Doorbell*>(shm_peer.doorbell_view.get());
    shm_peer.process = address.mailbox.process;
    std::byte tried = {};
    reach.processes &= read_process(shm_peer.process, compact_region(&tried, DType::kUInt8, {}),
                                    compact_region(address.readable, DType::kUInt8, {}));
  }

  const std::vector<Reach> reaches = gather_values(world_group, operation, reach);
  const auto all = [&](bool Reach::* can) {
    return std::ranges::all_of(ranks, [&](int rank) { return reaches[rank].*can; });
  };
  own->can_read_processes_ = all(&Reach::processes);
  if (!reach.mailboxes || !all(&Reach::mailboxes)) own = nullptr;
  const SharedHeap* heap = open_heaps(world_group, operation, ranks, own.get());
  if (own != nullptr) own->heap_ = heap;
  return own;
}

}  // namespace shardtensor::internal
