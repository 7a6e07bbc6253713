#pragma once

// Kernels on compact tensors, each a number of independent *jobs*. Their bodies, in the
// files that end in _job.h, serve both devices.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shardtensor/base/dtype.h"

namespace shardtensor::internal {

/// Lines of [outer, length, inner], each result made of some elements of its line, its *taps*.
struct Resampling {
  enum class Mode : uint8_t {
    kWeigh,  ///< Their weighted sum.
    kPick,   ///< The first of the largest, or the last NaN. Its index goes to any `kChoices`.
    kRoute,  ///< The sum of those whose entry in `kChoices` is the result's own index.
  };
  /// The taps of result i are from `kStarts[i]` on, in `kSources` and `kWeights`.
  enum Array : uint8_t { kOut, kIn, kStarts, kSources, kWeights, kChoices };

  Mode mode;
  int64_t results;
  int64_t length;
  int64_t inner;
};

/// Attention of a box of queries to a box of keys, all as [batch, 3 dimensions, heads, width].
struct Neighborhoods {
  enum class Pass : uint8_t {
    kForward,  ///< A job per query sets `kWeights` and `kOut`.
    /// A job per query sets `kWeights`, `kSlopes`, and in `kOut` the query's gradient.
    kToQueries,
    kToKeys,  ///< From those, a job per key sets its gradient in `kOut`, and `kValueGradient`.
  };
  /// `kWeights` and `kSlopes` have an entry for each neighbour of each query.
  enum Array : uint8_t {
    kOut,
    kQueries,
    kKeys,
    kValues,
    kWeights,
    kGradient,
    kSlopes,
    kValueGradient
  };

  struct Line {
    /// The first of the `kernel` keys, `dilation` apart, that a global position attends to. Near
    /// the ends, the window shifts so as to stay whole.
    constexpr int64_t first_key_of(int64_t query) const {
      const int64_t centred = query / dilation - kernel / 2;
      const int64_t last = peers_of(query) - kernel;
      return (centred < 0 ? 0 : centred > last ? last : centred) * dilation + query % dilation;
    }
    /// How many positions are a multiple of `dilation` away from this one.
    constexpr int64_t peers_of(int64_t position) const {
      return (extent - position % dilation + dilation - 1) / dilation;
    }

    int64_t extent;
    int64_t kernel;
    int64_t dilation;
    int64_t first_query;
    int64_t queries;
    int64_t first_key;
    int64_t keys;
  };

  Pass pass;
  Line lines[3];
  int64_t heads;
  int64_t width;
  int64_t value_width;
  double scale;
};

/// A point that a search has found. The lesser is the nearer.
struct Neighbor {
  friend constexpr bool operator<(const Neighbor& a, const Neighbor& b) {
    return a.squared < b.squared || (a.squared == b.squared && a.index < b.index);
  }

  double squared;  ///< The square of its distance.
  int64_t index;
};

/// A job per query goes through all the float64 points. A query's last coordinate is followed by
/// the greatest squared distance that it accepts.
struct Search {
  /// Without `kFound`, a job puts in `kStarts` how many it would find, up to `most`. With it, a job
  /// puts them in order from its entry in `kStarts` on.
  enum Array : uint8_t { kFound, kPoints, kQueries, kStarts };

  int64_t points;
  int64_t dims;
  int64_t first_index;
  int64_t most;
};

/// An optimiser's step, with a job for each real number of a parameter.
struct Update {
  enum class Rule : uint8_t { kPlain, kMomentum, kNesterov, kAdam };
  enum Array : uint8_t { kValues, kGradient, kFirstMoment, kSecondMoment };
  /// A moment becomes `kept` times itself plus `taken` times the gradient, or its square.
  struct Blend {
    double kept;
    double taken;
  };

  Rule rule;
  double rate;
  /// This times the value is added to the gradient.
  double penalty;
  /// The value is multiplied by this before the step.
  double shrinkage;
  Blend first;
  Blend second;
  /// Adam divides by the second moment's root times this, plus `eps`.
  double correction;
  double eps;
};

enum class JobKernel : uint8_t { kResample, kNeighborhoods, kUpdate, kSearch };

/// Returns `fn(kernel)`, with `kernel` as a type.
template <typename Fn>
auto dispatch_jobs(JobKernel kernel, Fn fn) {
  using enum JobKernel;
  if (kernel == kResample) return fn(std::integral_constant<JobKernel, kResample>());
  if (kernel == kNeighborhoods) return fn(std::integral_constant<JobKernel, kNeighborhoods>());
  if (kernel == kUpdate) return fn(std::integral_constant<JobKernel, kUpdate>());
  return fn(std::integral_constant<JobKernel, kSearch>());
}

struct Jobs {
  template <typename T>
  constexpr T* array(int which) const {
    return static_cast<T*>(data[which]);
  }

  JobKernel kernel;
  /// Float32 or float64, or for resampling int64.
  DType dtype;
  int64_t count;
  /// By the kernel's `Array`.
  void* data[8];
  union {
    Resampling resampling;
    Neighborhoods neighborhoods;
    Search search;
    Update update;
  };
};

}  // namespace shardtensor::internal
