#include "shardtensor/collectives/transports/shm/shm_context.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "shardtensor/base/util/affinity.h"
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

// A *mailbox* is a rank's shared file. It holds the rank's doorbell, and then its outgoing queues
// to each rank on the host. Each of those has pages of its own, so that a peer maps only the two
// parts that it uses.
struct MailboxLayout {
  static constexpr int64_t kLargestPage = 64 << 10;

  explicit MailboxLayout(const MessageSizes& sizes)
      : first_bytes(ShmContext::kShmHeaderBytes + sizes.inline_bytes),
        chunk_bytes(sizes.largest_chunk_bytes),
        queues_bytes(round_up(int64_t{sizeof(SharedCount)} + Ring::bytes_for(first_bytes) +
                                  Ring::bytes_for(chunk_bytes),
                              kLargestPage)) {}

  int64_t offset_of(int64_t place) const { return kLargestPage + place * queues_bytes; }

  ShmPeer::Queues queues_at(std::byte* start) const {
    std::byte* first_messages = start + sizeof(SharedCount);
    return {{first_messages, first_bytes},
            {first_messages + Ring::bytes_for(first_bytes), chunk_bytes},
            reinterpret_cast<SharedCount*>(start)};
  }

  int64_t first_bytes;
  int64_t chunk_bytes;
  int64_t queues_bytes;
};

struct Address {
  SharedFile::Name mailbox;
  // Peers try a cross-memory read on this address.
  std::byte* readable;
  cpu_set_t cores;
};

// Returns the ranks on this host that want the same-host path, or none if this rank does not.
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

// The kinds of access that a rank has to all its local peers.
struct Access {
  bool mailboxes = false;
  bool processes = true;
};

// Ranks that are threads of one process do not start a shared heap, which would keep a test from
// forking.
const SharedHeap* heap_for(const std::vector<int>& ranks, const ShmContext& shm) {
  const bool has_other_process = std::ranges::any_of(ranks, [&](int rank) {
    const ShmPeer* shm_peer = shm.shm_peer(rank);
    return shm_peer != nullptr && shm_peer->process != getpid();
  });
  return has_other_process ? share_pool() : pool_heap();
}

// Returns this rank's heap if all `ranks` could open each other's. Collective, also for the ranks
// with no `shm`, whose pools stay private.
const SharedHeap* open_heaps(ProcessGroup& world_group, const char* operation,
                             const std::vector<int>& ranks, const ShmContext* shm) {
  const SharedHeap* own = shm != nullptr ? heap_for(ranks, *shm) : nullptr;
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
    if (ShmPeer* shm_peer = shm->shm_peer(ranks[place])) shm_peer->heap = std::move(files[place]);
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

std::unique_ptr<ShmContext> ShmContext::connect(ProcessGroup& world_group, const char* operation,
                                                const Transport::Traits& backend) {
  const std::vector<int> ranks = ranks_of_host(world_group, operation);
  auto own = std::make_unique<ShmContext>();
  own->traits_ = std::ssize(ranks) == world_group.size() ? kWithinHost : backend;
  const MailboxLayout layout(MessageSizes(own->traits_, world_group.size()));
  const int64_t bytes = layout.offset_of(std::ssize(ranks));
  const SharedFile file = ranks.size() > 1 ? SharedFile(bytes) : SharedFile();
  own->mailbox_ = file.map(0, bytes, /*is_writable=*/true);
  Access own_access = {.mailboxes = own->mailbox_ != nullptr};
  const std::vector<Address> addresses = gather_values(
      world_group, operation, Address{file.name(), own->mailbox_.get(), cores_of_thread()});
  cpu_set_t cores = {};
  for (const int rank : ranks) CPU_OR(&cores, &cores, &addresses[rank].cores);
  own->is_oversubscribed_ = std::ssize(ranks) > CPU_COUNT(&cores);

  own->by_rank_.resize(world_group.size());
  own->shm_peers_.reserve(ranks.size());
  const int64_t own_place = std::ranges::find(ranks, world_group.rank()) - ranks.begin();
  for (int64_t place = 0; place < std::ssize(ranks) && own_access.mailboxes; ++place) {
    if (place == own_place) continue;
    const Address& address = addresses[ranks[place]];
    ShmPeer& shm_peer = own->shm_peers_.emplace_back();
    own->by_rank_[ranks[place]] = &shm_peer;
    const SharedFile mailbox(address.mailbox);
    shm_peer.doorbell_view = mailbox.map(0, sizeof(Doorbell), /*is_writable=*/true);
    shm_peer.queues_view =
        mailbox.map(layout.offset_of(own_place), layout.queues_bytes, /*is_writable=*/true);
    own_access.mailboxes = shm_peer.doorbell_view != nullptr && shm_peer.queues_view != nullptr;
    if (!own_access.mailboxes) break;
    shm_peer.out = layout.queues_at(own->mailbox_.get() + layout.offset_of(place));
    shm_peer.in = layout.queues_at(shm_peer.queues_view.get());
    shm_peer.doorbell = reinterpret_cast<Doorbell*>(shm_peer.doorbell_view.get());
    shm_peer.process = address.mailbox.process;
    std::byte tried = {};
    own_access.processes &=
        read_process(shm_peer.process, compact_region(&tried, DType::kUInt8, {}),
                     compact_region(address.readable, DType::kUInt8, {}));
  }

  const std::vector<Access> accesses = gather_values(world_group, operation, own_access);
  const auto all = [&](bool Access::* can) {
    return std::ranges::all_of(ranks, [&](int rank) { return accesses[rank].*can; });
  };
  own->can_read_processes_ = all(&Access::processes);
  if (!own_access.mailboxes || !all(&Access::mailboxes)) own = nullptr;
  const SharedHeap* heap = open_heaps(world_group, operation, ranks, own.get());
  if (own != nullptr) own->heap_ = heap;
  return own;
}

}  // namespace shardtensor::internal
