#include "shardtensor/collectives/transports/gloo/connect.h"

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_GLOO

// Newer Gloo headers use these types without including them.
#include <cstdint>
//
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/collectives/bootstrap/host.h"
#include "shardtensor/collectives/bootstrap/interfaces.h"
#include "shardtensor/collectives/transports/gloo/sigpipe.h"

namespace shardtensor::internal {
namespace {

constexpr Seconds kLongestConnect{60};
// One thread makes the device, one is Gloo's own, and one is the transport's timer.
constexpr int kThreads = 3;
constexpr int64_t kBytesForConnections = 4 << 20;

// A Gloo store that is built on an all-gather. Gloo reads the host names under "rank_<i>", sets the
// key "<own rank>" once, and then reads the other ranks' keys. So that one `set` can be the
// all-gather.
class GatheringStore final : public gloo::rendezvous::Store {
 public:
  GatheringStore(const RanksToConnect& ranks, const std::vector<std::string>& hosts)
      : participants_(ranks) {
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      values_["rank_" + std::to_string(rank)] = hosts[rank];
    }
  }

  void set(const std::string& key, const std::vector<char>& data) override {
    if (key != std::to_string(participants_.rank)) return;
    const std::vector<std::string> addresses = share({data.data(), data.size()});
    for (size_t rank = 0; rank < addresses.size(); ++rank) {
      if (addresses[rank].empty()) throw PeerFailed();
      values_[std::to_string(rank)] = addresses[rank];
    }
  }

  std::vector<char> get(const std::string& key) override {
    const std::string& value = values_.at(key);
    return {value.begin(), value.end()};
  }

  void wait(const std::vector<std::string>& /*keys*/) override {}
  void wait(const std::vector<std::string>& /*keys*/,
            const std::chrono::milliseconds& /*timeout*/) override {}

#ifdef GLOO_SHARED_STORE
  std::vector<char> wait_get(const std::string& key,
                             const std::chrono::milliseconds& /*timeout*/) override {
    return get(key);
  }
#endif

  /// Lets the other ranks go on if this one failed before it had an address to share.
  void withdraw() {
    if (!has_shared_) share("");
  }

  /// This is thrown when another rank has withdrawn. That rank reports why.
  struct PeerFailed {};

 private:
  std::vector<std::string> share(std::string_view address) {
    has_shared_ = true;
    return participants_.gather(address);
  }

  const RanksToConnect& participants_;
  std::map<std::string, std::string> values_;
  bool has_shared_ = false;
};

// Gloo's I/O thread spins while another thread holds a connection's lock, as each of our sends and
// receives does. If it preempts that thread on waking, it spins for a whole time slice. SCHED_BATCH
// takes away just that preemption, and the I/O thread inherits it from the thread that makes the
// device.
std::shared_ptr<gloo::transport::Device> make_device(const std::string& address,
                                                     IoThread io_thread) {
  const auto make = [&] {
    if (io_thread == IoThread::kYielding) {
      const sched_param no_priority = {};
      pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
    }
    gloo::transport::tcp::attr attributes;
    attributes.hostname = address;
    return gloo::transport::tcp::CreateDevice(attributes);
  };
  return std::async(std::launch::async, make).get();
}

std::shared_ptr<gloo::Context> connect_all(const RanksToConnect& ranks,
                                           std::shared_ptr<gloo::transport::Device> device,
                                           const std::shared_ptr<GatheringStore>& store,
                                           Seconds timeout) {
  auto context = std::make_shared<gloo::rendezvous::Context>(ranks.rank, ranks.size);
  // Gloo gives a connection five times its timeout.
  context->setTimeout(
      std::chrono::ceil<std::chrono::milliseconds>(std::min(timeout, kLongestConnect) / 5));
#ifdef GLOO_SHARED_STORE
  context->connectFullMesh(store, device);
#else
  context->connectFullMesh(*store, device);
#endif
  return context;
}

// Gloo gives the system's errors as text. A thread with no room for its stack fails with EAGAIN.
bool is_lack_of_memory(const std::exception& error) {
  const auto mentions = [&](int code) {
    return std::strstr(error.what(), std::strerror(code)) != nullptr;
  };
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr || mentions(ENOMEM) ||
         (mentions(EAGAIN) && address_limit() != kNoLimit);
}

}  // namespace

std::shared_ptr<gloo::Context> connect_gloo(const RanksToConnect& ranks, Seconds timeout,
                                            const std::string& network_interface,
                                            IoThread io_thread) {
  const std::vector<std::string> hosts = ranks.gather(host_identity());
  const bool is_one_host = std::ranges::count(hosts, hosts.front()) == ranks.size;
  std::string address;
  agree(ranks.gather, [&] {
    address = listening_address(ranks.operation, is_one_host, network_interface);
    const ScopedValue call(thread_context.call_name, ranks.operation);
    require_addresses(kThreads * thread_stack_bytes() + kBytesForConnections, "Gloo's threads");
  });

  // The final agreement on errors also keeps a quick rank from disconnecting from one that is still
  // connecting.
  std::shared_ptr<gloo::Context> context;
  const auto store = std::make_shared<GatheringStore>(ranks, hosts);
  std::optional<Error> failure;
  try {
    const SigpipeBlock block;
    context = connect_all(ranks, make_device(address, io_thread), store, timeout);
  } catch (const GatheringStore::PeerFailed&) {  // NOLINT(bugprone-empty-catch)
  } catch (const Error&) {
    throw;  // The exchange of addresses itself has failed.
  } catch (const std::exception& error) {
    store->withdraw();
    if (is_lack_of_memory(error)) {
      failure.emplace(ErrorCode::kOutOfMemory,
                      absl::StrFormat("%s: Gloo has no memory to connect %d ranks (%s); raise the "
                                      "limit on addresses (ulimit)",
                                      ranks.operation, ranks.size, error.what()));
    } else {
      failure.emplace(
          ErrorCode::kTransport,
          absl::StrFormat("%s: Gloo cannot connect %d ranks from %s (%s); check "
                          "GLOO_SOCKET_IFNAME, and that `ulimit -n` allows a socket per "
                          "pair of ranks",
                          ranks.operation, ranks.size, address, error.what()));
    }
  }
  if (const auto first = first_error(ranks.gather, failure)) throw Error(*first);
  return context;
}

}  // namespace shardtensor::internal

#else

#include "shardtensor/base/optional_parts.h"

namespace shardtensor::internal {

std::shared_ptr<gloo::Context> connect_gloo(const RanksToConnect& ranks, Seconds /*timeout*/,
                                            const std::string& /*network_interface*/,
                                            IoThread /*io_thread*/) {
  fail_missing_part(ranks.operation, OptionalPart::kGloo);
}

}  // namespace shardtensor::internal

#endif

namespace shardtensor::internal {

RanksToConnect ranks_to_connect(ProcessGroup& control, const char* operation) {
  return {operation, control.rank(), control.size(), gather_on(control, operation)};
}

}  // namespace shardtensor::internal
