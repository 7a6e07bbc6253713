#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "shardtensor/collectives/traffic.h"

namespace shardtensor {

namespace internal {
class WorldState;
}  // namespace internal

/// One rank's handle on the job. Copies share it, and meshes and tensors keep it alive. One thread
/// at a time may communicate through a world and all that is made from it.
class World {
 public:
  /// Joins the job that a launcher started; collective over all its processes. Initialises MPI, and
  /// finalises it at exit, unless the program already has initialised it. Without a launcher, and
  /// with MPI uninitialised, this is `alone()`. With SHARDTENSOR_RENDEZVOUS set, it is
  /// `from_directory`, with RANK and WORLD_SIZE or the launcher's own numbers. Throws
  /// `kUnavailable` in one task of several that cannot reach the others.
  static World init(int argc = 0, char** argv = nullptr);

  /// Joins a job without MPI, whose `size` processes find each other through files in `directory`,
  /// which no other running job uses. Collective. It has no MPI backend.
  static World from_directory(const std::string& directory, int rank, int size);

  /// A job of just this rank, which never touches MPI or the network.
  static World alone();

  int rank() const;
  int size() const;

  /// Runs `fn` and returns its result. If it throws on any rank, every rank throws an `Error` with
  /// the lowest such rank's code and message. Collective; it is also a barrier. For work that can
  /// fail on some ranks only:
  ///
  ///     Tensor field = world.agree([&] { return world.rank() == 0 ? load_npy(path) : Tensor(); });
  template <typename Fn>
  auto agree(Fn&& fn) const {
    using Result = std::decay_t<std::invoke_result_t<Fn&>>;
    if constexpr (std::is_void_v<Result>) {
      agree_on(std::ref(fn));
    } else {
      std::optional<Result> result;
      agree_on([&] { result.emplace(fn()); });
      return Result(std::move(result).value());
    }
  }

  /// What this rank has sent and received so far, on all meshes.
  Traffic traffic() const;

  // For the library's own use.
  explicit World(std::shared_ptr<internal::WorldState> state) : state_(std::move(state)) {}
  internal::WorldState& state() const { return *state_; }

 private:
  void agree_on(const std::function<void()>& fn) const;

  std::shared_ptr<internal::WorldState> state_;
};

/// Runs `fn` on `count` threads, each a rank of a new job, and joins them. It needs no MPI, and
/// has no MPI backend. Rethrows the earliest exception, after ranks that were waiting for
/// the thrower have thrown too.
void run_ranks(int count, const std::function<void(World&)>& fn);

}  // namespace shardtensor
