#include "shardtensor/collectives/same_host/neighbourhood.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "shardtensor/base/fail.h"
#include "shardtensor/base/hash.h"
#include "shardtensor/collectives/host.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/same_host/loan.h"
#include "shardtensor/collectives/wire.h"

namespace shardtensor::internal {
namespace {

constexpr Transport::Traits kWithinHost = {
    .chunk_bytes = 128 << 10, .window = Ring::kSlots, .has_wide_tags = false};

// A mailbox is its owner's door, and then a way out to each rank of the host.
struct MailboxLayout {
  MailboxLayout(const Transport::Traits& traits, int world_size)
      : first_bytes(Neighbourhood::kEnvelopeBytes + inline_bytes_for(world_size)),
        chunk_bytes(affordable(traits.chunk_bytes, world_size)) {}

  int64_t offset_of(int64_t place) const {
    return int64_t{sizeof(Door)} +
           place * (int64_t{sizeof(SharedCount)} + Ring::bytes_for(first_bytes) +
                    Ring::bytes_for(chunk_bytes));
  }

  Neighbour::Way way(const Mapping& mailbox, int64_t place) const {
    std::byte* start = mailbox.get() + offset_of(place);
    std::byte* firsts = start + sizeof(SharedCount);
    return {{firsts, first_bytes},
            {firsts + Ring::bytes_for(first_bytes), chunk_bytes},
            reinterpret_cast<SharedCount*>(start)};
  }

  int64_t first_bytes;
  int64_t chunk_bytes;
};

struct Address {
  SharedFile::Name mailbox;
  SharedFile::Name heap;
  // Something to try a cross-memory read on.
  std::byte* readable;
  cpu_set_t cores;
};

// The ranks of this host that want the path, or none if this one does not.
std::vector<int> ranks_of_host(ProcessGroup& everyone, const char* operation) {
  uint64_t own = 0;
  agree(gather_on(everyone, operation), [&] {
    if (is_same_host_path_wanted()) own = Hash().add_all(host_identity()).value() | 1;
  });
  const std::vector<uint64_t> hosts = gather_values(everyone, operation, own);
  std::vector<int> ranks;
  for (int rank = 0; rank < everyone.size() && own != 0; ++rank) {
    if (hosts[rank] == own) ranks.push_back(rank);
  }
  return ranks;
}

// What a rank can do with all its neighbours.
struct Reach {
  bool mailboxes = false;
  bool heaps = true;
  bool processes = true;
};

}  // namespace

bool is_same_host_path_wanted() {
  const char* set = std::getenv("SHARDTENSOR_SAME_HOST");
  const std::string_view text = set != nullptr ? set : "";
  if (!text.empty() && text != "0" && text != "1")
    fail_argument("DeviceMesh: SHARDTENSOR_SAME_HOST is \"%s\"; set it to 0 or 1", set);
  return text != "0";
}

std::unique_ptr<Neighbourhood> Neighbourhood::meet(ProcessGroup& everyone, const char* operation,
                                                   const Transport::Traits& backend) {
  const std::vector<int> ranks = ranks_of_host(everyone, operation);
  auto own = std::make_unique<Neighbourhood>();
  own->traits_ = std::ssize(ranks) == everyone.size() ? kWithinHost : backend;
  const MailboxLayout layout(own->traits_, everyone.size());
  const int64_t bytes = layout.offset_of(std::ssize(ranks));
  const SharedFile file = ranks.size() > 1 ? SharedFile(bytes) : SharedFile();
  own->mailbox_ = file.map(bytes, /*is_writable=*/true);
  Reach reach = {.mailboxes = own->mailbox_ != nullptr};
  if (reach.mailboxes) own->heap_ = share_pool();
  const std::vector<Address> addresses = gather_values(
      everyone, operation,
      Address{file.name(), own->heap_ != nullptr ? own->heap_->name() : SharedFile::Name(),
              own->mailbox_.get(), allowed_cores()});
  cpu_set_t cores = {};
  for (const int rank : ranks) CPU_OR(&cores, &cores, &addresses[rank].cores);
  own->is_crowded_ = std::ssize(ranks) > CPU_COUNT(&cores);

  own->by_rank_.resize(everyone.size());
  own->neighbours_.reserve(ranks.size());
  const int64_t own_place = std::ranges::find(ranks, everyone.rank()) - ranks.begin();
  for (int64_t place = 0; place < std::ssize(ranks) && reach.mailboxes; ++place) {
    if (place == own_place) continue;
    const Address& address = addresses[ranks[place]];
    Neighbour& neighbour = own->neighbours_.emplace_back();
    own->by_rank_[ranks[place]] = &neighbour;
    neighbour.mailbox = SharedFile(address.mailbox).map(bytes, /*is_writable=*/true);
    reach.mailboxes = neighbour.mailbox != nullptr;
    if (!reach.mailboxes) break;
    neighbour.out = layout.way(own->mailbox_, place);
    neighbour.in = layout.way(neighbour.mailbox, own_place);
    neighbour.door = reinterpret_cast<Door*>(neighbour.mailbox.get());
    neighbour.process = address.mailbox.process;
    neighbour.heap = SharedFile(address.heap);
    reach.heaps &= neighbour.heap.is_open() && own->heap_ != nullptr;
    std::byte tried = {};
    reach.processes &= read_process(neighbour.process, compact_region(&tried, DType::kUInt8, {}),
                                    compact_region(address.readable, DType::kUInt8, {}));
  }

  const std::vector<Reach> reaches = gather_values(everyone, operation, reach);
  const auto all = [&](bool Reach::* can) {
    return std::ranges::all_of(ranks, [&](int rank) { return reaches[rank].*can; });
  };
  if (!reach.mailboxes || !all(&Reach::mailboxes)) return nullptr;
  if (!all(&Reach::heaps)) own->heap_ = nullptr;
  own->can_read_processes_ = all(&Reach::processes);
  return own;
}

}  // namespace shardtensor::internal
