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

/// One rank's handle on the *job*, which is the set of all ranks that run the program together.
/// Copies share the job, and meshes and tensors keep it alive. One thread at a time may communicate
/// through a world and all that is made from it.
class World {
 public:
  /// Joins the job that a launcher started. Collective over all its processes.
  ///
  /// Unless the program has initialised MPI already, this does so, and finalises it at exit.
  /// Without a launcher, and with MPI uninitialised, the result is `alone()`. With
  /// SHARDTENSOR_RENDEZVOUS set, it is `from_directory`, with RANK and WORLD_SIZE or the launcher's
  /// own numbers. Throws `kUnavailable` in a process that is one of several but cannot reach the
  /// others.
  static World init(int argc = 0, char** argv = nullptr);

  /// Joins a job without MPI, whose `size` processes find each other through files in `directory`.
  /// No other running job may use that directory. Collective. The world has no MPI backend. Throws
  /// `kUnavailable` in a build without Gloo.
  static World from_directory(const std::string& directory, int rank, int size);

  /// Makes a job that has only the calling rank, and never touches MPI or the network.
  static World alone();

  int rank() const;
  int size() const;

  /// Runs `fn` and returns its result. If it throws on any rank, every rank throws an `Error` with
  /// the lowest such rank's code and message. Collective; it is also a barrier. Use it for work
  /// that can fail on some ranks only:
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

  /// Returns what this rank has sent and received so far, on all meshes.
  Traffic traffic() const;

  // The remaining members are for the library's own use.
  explicit World(std::shared_ptr<internal::WorldState> state) : state_(std::move(state)) {}
  internal::WorldState& state() const { return *state_; }

 private:
  void agree_on(const std::function<void()>& fn) const;

  std::shared_ptr<internal::WorldState> state_;
};

/// Runs `fn` on `count` threads, each a rank of a new job, and joins them. The job never touches
/// MPI. Rethrows the earliest exception, after the ranks that were waiting for the thrower have
/// thrown too.
void run_ranks(int count, const std::function<void(World&)>& fn);

}  // namespace shardtensor
