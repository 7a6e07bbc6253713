#pragma once

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

/// A work item handles one head of one query or key.
template <typename T>
class NeighborhoodItem {
 public:
  SHARDTENSOR_FN NeighborhoodItem(const CompactArgs<Neighborhoods>& args, int64_t item)
      : args_(args), all_(args.operation), item_(item), head_(item % all_.heads) {
    const bool is_key = all_.pass == Neighborhoods::Pass::kToKeys;
    batch_ = item / all_.heads;
    for (int dim = 2; dim >= 0; --dim) {
      const Neighborhoods::Line& line = all_.lines[dim];
      const int64_t count = is_key ? line.keys : line.queries;
      position_[dim] = (is_key ? line.first_key : line.first_query) + batch_ % count;
      batch_ /= count;
      neighbors_ *= line.kernel;
    }
  }

  SHARDTENSOR_FN void run() const {
    if (all_.pass == Neighborhoods::Pass::kToKeys) return to_keys();
    set_weights();
    if (all_.pass == Neighborhoods::Pass::kToQueries) return to_queries();
    T* out = cleared(Neighborhoods::kOut, all_.value_width);
    const T* weights = row(Neighborhoods::kWeights, item_, neighbors_);
    for_each_key([&](int64_t neighbor, int64_t key) {
      add(out, weights[neighbor], row(Neighborhoods::kValues, key, all_.value_width),
          all_.value_width);
    });
  }

 private:
  // The dot product keeps several running sums, which a CPU holds in one vector.
  SHARDTENSOR_FN static T dot(const T* a, const T* b, int64_t width) {
    constexpr int kLanes = 8;
    T sums[kLanes] = {};
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
    }
    T sum =
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
    for (; i < width; ++i) sum += a[i] * b[i];
    return sum;
  }

  SHARDTENSOR_FN static void add(T* __restrict sums, T factor, const T* __restrict terms,
                                 int64_t width) {
    for (int64_t i = 0; i < width; ++i) sums[i] += factor * terms[i];
  }

  SHARDTENSOR_FN T* row(int array, int64_t index, int64_t width) const {
    return args_.array<T>(array) + index * width;
  }

  SHARDTENSOR_FN T* cleared(int array, int64_t width) const {
    T* own = row(array, item_, width);
    for (int64_t i = 0; i < width; ++i) own[i] = 0;
    return own;
  }

  // Calls `fn(neighbor, key)` with the number of each neighbour, and its row among the keys.
  template <typename Fn>
  SHARDTENSOR_FN void for_each_key(Fn fn) const {
    const auto& [z, y, x] = all_.lines;
    const int64_t first_z = batch_ * z.keys + z.first_key_of(position_[0]) - z.first_key;
    const int64_t first_y = y.first_key_of(position_[1]) - y.first_key;
    const int64_t first_x = x.first_key_of(position_[2]) - x.first_key;
    int64_t neighbor = 0;
    for (int64_t i = 0; i < z.kernel; ++i) {
      for (int64_t j = 0; j < y.kernel; ++j) {
        const int64_t line = (first_z + i * z.dilation) * y.keys + first_y + j * y.dilation;
        for (int64_t k = 0; k < x.kernel; ++k)
          fn(neighbor++, (line * x.keys + first_x + k * x.dilation) * all_.heads + head_);
      }
    }
  }

  // Calls `fn(query, neighbor)` for each query along `dim` whose window contains this key.
  // `neighbor` is the key's number in that window.
  template <typename Fn>
  SHARDTENSOR_FN void for_each_query(int dim, Fn fn) const {
    const Neighborhoods::Line& line = all_.lines[dim];
    const int64_t key = position_[dim] / line.dilation;
    const int64_t last_start = line.peers_of(position_[dim]) - line.kernel;
    const int64_t first = key < line.kernel ? 0 : key - (line.kernel - 1) + line.kernel / 2;
    const int64_t last =
        key + (key >= last_start ? last_start + line.kernel - 1 - key : line.kernel / 2);
    for (int64_t peer = first; peer <= last; ++peer) {
      const int64_t query = position_[dim] + (peer - key) * line.dilation - line.first_query;
      if (query < 0 || query >= line.queries) continue;
      const int64_t centered = peer - line.kernel / 2;
      fn(query, key - (centered < 0 ? 0 : centered > last_start ? last_start : centered));
    }
  }

  SHARDTENSOR_FN void set_weights() const {
    T* weights = row(Neighborhoods::kWeights, item_, neighbors_);
    const T* query = row(Neighborhoods::kQueries, item_, all_.width);
    auto row_max = static_cast<T>(-HUGE_VAL);
    for_each_key([&](int64_t neighbor, int64_t key) {
      weights[neighbor] = static_cast<T>(all_.scale) *
                          dot(query, row(Neighborhoods::kKeys, key, all_.width), all_.width);
      row_max = weights[neighbor] > row_max ? weights[neighbor] : row_max;
    });
    T total = 0;
    for (int64_t neighbor = 0; neighbor < neighbors_; ++neighbor)
      total += weights[neighbor] = std::exp(weights[neighbor] - row_max);
    for (int64_t neighbor = 0; neighbor < neighbors_; ++neighbor) weights[neighbor] /= total;
  }

  SHARDTENSOR_FN void to_queries() const {
    const T* weights = row(Neighborhoods::kWeights, item_, neighbors_);
    const T* gradient = row(Neighborhoods::kGradient, item_, all_.value_width);
    T* d_scores = row(Neighborhoods::kScoreGradients, item_, neighbors_);
    for_each_key([&](int64_t neighbor, int64_t key) {
      d_scores[neighbor] =
          dot(gradient, row(Neighborhoods::kValues, key, all_.value_width), all_.value_width);
    });
    const T mean = dot(weights, d_scores, neighbors_);
    T* out = cleared(Neighborhoods::kOut, all_.width);
    for_each_key([&](int64_t neighbor, int64_t key) {
      d_scores[neighbor] =
          static_cast<T>(all_.scale) * weights[neighbor] * (d_scores[neighbor] - mean);
      add(out, d_scores[neighbor], row(Neighborhoods::kKeys, key, all_.width), all_.width);
    });
  }

  SHARDTENSOR_FN void to_keys() const {
    const Neighborhoods::Line* lines = all_.lines;
    T* of_key = cleared(Neighborhoods::kOut, all_.width);
    T* of_value = cleared(Neighborhoods::kValueGradient, all_.value_width);
    for_each_query(0, [&](int64_t z, int64_t i) {
      for_each_query(1, [&](int64_t y, int64_t j) {
        for_each_query(2, [&](int64_t x, int64_t k) {
          const int64_t line = (batch_ * lines[0].queries + z) * lines[1].queries + y;
          const int64_t query = (line * lines[2].queries + x) * all_.heads + head_;
          const int64_t neighbor = (i * lines[1].kernel + j) * lines[2].kernel + k;
          add(of_key, row(Neighborhoods::kScoreGradients, query, neighbors_)[neighbor],
              row(Neighborhoods::kQueries, query, all_.width), all_.width);
          add(of_value, row(Neighborhoods::kWeights, query, neighbors_)[neighbor],
              row(Neighborhoods::kGradient, query, all_.value_width), all_.value_width);
        });
      });
    });
  }

  const CompactArgs<Neighborhoods>& args_;
  const Neighborhoods& all_;
  int64_t item_;
  int64_t head_;
  int64_t batch_;
  int64_t position_[3];  // The position is in global coordinates.
  int64_t neighbors_ = 1;
};

SHARDTENSOR_FN inline void neighborhood_item(const CompactArgs<Neighborhoods>& args, int64_t item) {
  args.dtype == DType::kFloat32 ? NeighborhoodItem<float>(args, item).run()
                                : NeighborhoodItem<double>(args, item).run();
}

}  // namespace shardtensor::internal
