#pragma once

// This file moves lines between a tensor and the lanes of vectors, for lane_fft.cc.

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "shardtensor/kernels/cpu/lane_passes.h"
#include "shardtensor/kernels/cpu/lines.h"

// This sets `to` to the lanes with the given indices, which count through `a` and then `b`. GCC 11
// lacks the built-in function.
// NOLINTBEGIN(bugprone-macro-parentheses)
#if __has_builtin(__builtin_shufflevector)
#define SHARDTENSOR_SHUFFLE(to, a, b, ...) to = __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHARDTENSOR_SHUFFLE(to, a, b, ...)                                              \
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {                           \
    constexpr int kCount = sizeof(a) / sizeof(Real);                                    \
    to = decltype(+to){(kIndex < kCount ? a[kIndex % kCount] : b[kIndex % kCount])...}; \
  }(std::integer_sequence<int, __VA_ARGS__>())
#endif
// NOLINTEND(bugprone-macro-parentheses)

namespace shardtensor::internal::cpu {

/// Holds one line of a tensor for each lane. In vectors, a line is a list of real numbers, in which
/// the two parts of a complex one follow each other.
template <typename Real>
class LaneLines {
 public:
  static constexpr int kLanes = 32 / sizeof(Real);

  LaneLines() = default;
  /// Takes an operand's lines from `first` on. Spare lanes repeat the last line.
  LaneLines(const Lines& lines, int operand, int64_t first, int64_t count)
      : step_(lines.steps[operand]),
        line_step_(lines.nest.loops[0].steps[operand]),
        item_(item_size(lines.operands[operand].dtype)) {
    const int64_t in_run = lines.run() - first % lines.run();
    const Tile::Operand run = lines.at(operand, first);
    are_adjacent_ = in_run >= kLanes && line_step_ == item_;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t line = std::min<int64_t>(line_in(lane), count - 1);
      starts_[lane] =
          line < in_run ? run.at<std::byte>(line) : lines.at(operand, first + line).data;
    }
  }

  /// Returns a guess at the memory of the lines that come so many groups later.
  Upcoming upcoming(int64_t groups, bool is_written) const {
    return {reinterpret_cast<uintptr_t>(starts_[0]) + groups * kLanes * line_step_,
            step_ == item_ ? 64 : step_, is_written};
  }

  /// Reads the elements from `begin` to `end` of each line to their places in `to`.
  SHARDTENSOR_ALSO_IN_AVX2 void load(int64_t begin, int64_t end, Lanes<Real>* to) const {
    const auto [starts, step, item] = std::tuple(starts_at(begin), step_, item_);
    to += begin * item / kRealBytes;
    const int64_t reals = (end - begin) * item / kRealBytes;
    int64_t done = 0;
    if (are_adjacent_) {
      for (const std::byte* at = starts[0]; done < reals; at += step) {
        Lanes<Real> first = *reinterpret_cast<const Whole*>(at);
        if (item == kRealBytes) {
          swap_middle(first, to[done++]);
          continue;
        }
        const Lanes<Real> second = *reinterpret_cast<const Whole*>(at + 32);
        separate(first, second, to[done], to[done + 1]);
        done += 2;
      }
    }
    const int64_t piece_step = step_of_pieces();
    for (int64_t offset = 0; piece_step != 0 && done + kPiece <= reals; offset += piece_step) {
      Block block;
#pragma GCC unroll 4
      for (int row = 0; row < kPiece; ++row) {
        join(*reinterpret_cast<const Half*>(starts[row] + offset),
             *reinterpret_cast<const Half*>(starts[row + kPiece] + offset), block.rows[row]);
      }
      transpose(block.rows, to + done);
      done += kPiece;
    }
    for (; done < reals; ++done) {
      const int64_t offset = offset_of(done);
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane)
        to[done][lane] = *reinterpret_cast<const Real*>(starts[lane] + offset);
    }
  }

  /// Does the reverse of `load`, and multiplies by `scale`.
  SHARDTENSOR_ALSO_IN_AVX2 void store(int64_t begin, int64_t end, const Lanes<Real>* from,
                                      Real scale) const {
    const auto [starts, step, item] = std::tuple(starts_at(begin), step_, item_);
    from += begin * item / kRealBytes;
    const int64_t reals = (end - begin) * item / kRealBytes;
    int64_t done = 0;
    if (are_adjacent_) {
      for (std::byte* at = starts[0]; done < reals; at += step) {
        Lanes<Real> first;
        Lanes<Real> second;
        if (item == kRealBytes) {
          swap_middle(from[done++], first);
        } else {
          interleave(from[done], from[done + 1], first, second);
          *reinterpret_cast<Whole*>(at + 32) = second * scale;
          done += 2;
        }
        *reinterpret_cast<Whole*>(at) = first * scale;
      }
    }
    const int64_t piece_step = step_of_pieces();
    for (int64_t offset = 0; piece_step != 0 && done + kPiece <= reals; offset += piece_step) {
      Block block;
      transpose(from + done, block.rows);
#pragma GCC unroll 4
      for (int row = 0; row < kPiece; ++row) {
        split(block.rows[row] * scale, *reinterpret_cast<Half*>(starts[row] + offset),
              *reinterpret_cast<Half*>(starts[row + kPiece] + offset));
      }
      done += kPiece;
    }
    for (; done < reals; ++done) {
      const int64_t offset = offset_of(done);
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane)
        *reinterpret_cast<Real*>(starts[lane] + offset) = from[done][lane] * scale;
    }
  }

 private:
  static constexpr int64_t kRealBytes = sizeof(Real);
  /// A piece is half a vector. Shuffles are quickest within one.
  static constexpr int kPiece = kLanes / 2;
  static constexpr bool kIsDouble = sizeof(Real) == 8;

  using Vector = Lanes<Real>;
  using Whole [[gnu::vector_size(32), gnu::aligned(sizeof(Real)), gnu::may_alias]] = Real;
  using Half [[gnu::vector_size(16), gnu::aligned(sizeof(Real)), gnu::may_alias]] = Real;
  struct Block {
    Vector rows[kPiece];
  };

  /// The middle two quarters of the lines have swapped lanes, which is how `separate` leaves them.
  static constexpr int line_in(int lane) {
    constexpr int kQuarter = kLanes / 4;
    return lane + (lane / kQuarter == 1 ? kQuarter : lane / kQuarter == 2 ? -kQuarter : 0);
  }

  std::array<std::byte*, kLanes> starts_at(int64_t element) const {
    std::array<std::byte*, kLanes> starts;
    for (int lane = 0; lane < kLanes; ++lane) starts[lane] = starts_[lane] + element * step_;
    return starts;
  }
  /// Returns the bytes from one piece of a line to the next, or 0 if pieces are not contiguous.
  int64_t step_of_pieces() const { return step_ == item_ ? 16 : item_ == 16 ? step_ : 0; }
  int64_t offset_of(int64_t real) const {
    return item_ == kRealBytes ? real * step_ : real / 2 * step_ + real % 2 * kRealBytes;
  }

  static void swap_middle(const Vector& a, Vector& to) {
    if constexpr (kIsDouble) {
      SHARDTENSOR_SHUFFLE(to, a, a, 0, 2, 1, 3);
    } else {
      SHARDTENSOR_SHUFFLE(to, a, a, 0, 1, 4, 5, 2, 3, 6, 7);
    }
  }
  /// Within each piece, this takes the even and the odd elements of `a` and then of `b`.
  static void separate(const Vector& a, const Vector& b, Vector& even, Vector& odd) {
    if constexpr (kIsDouble) {
      interleave(a, b, even, odd);
    } else {
      SHARDTENSOR_SHUFFLE(even, a, b, 0, 2, 8, 10, 4, 6, 12, 14);
      SHARDTENSOR_SHUFFLE(odd, a, b, 1, 3, 9, 11, 5, 7, 13, 15);
    }
  }
  /// This undoes `separate`.
  static void interleave(const Vector& even, const Vector& odd, Vector& a, Vector& b) {
    if constexpr (kIsDouble) {
      SHARDTENSOR_SHUFFLE(a, even, odd, 0, 4, 2, 6);
      SHARDTENSOR_SHUFFLE(b, even, odd, 1, 5, 3, 7);
    } else {
      SHARDTENSOR_SHUFFLE(a, even, odd, 0, 8, 1, 9, 4, 12, 5, 13);
      SHARDTENSOR_SHUFFLE(b, even, odd, 2, 10, 3, 11, 6, 14, 7, 15);
    }
  }
  /// Transposes the square of the rows' first pieces, and that of their second pieces.
  static void transpose(const Vector* from, Vector* to) {
    if constexpr (kIsDouble) {
      separate(Vector(from[0]), Vector(from[1]), to[0], to[1]);
    } else {
      Block half_done;
      separate(from[0], from[1], half_done.rows[0], half_done.rows[2]);
      separate(from[2], from[3], half_done.rows[1], half_done.rows[3]);
      separate(half_done.rows[0], half_done.rows[1], to[0], to[2]);
      separate(half_done.rows[2], half_done.rows[3], to[1], to[3]);
    }
  }
  static void join(Half low, Half high, Vector& to) {
    if constexpr (kIsDouble) {
      SHARDTENSOR_SHUFFLE(to, low, high, 0, 1, 2, 3);
    } else {
      SHARDTENSOR_SHUFFLE(to, low, high, 0, 1, 2, 3, 4, 5, 6, 7);
    }
  }
  static void split(const Vector& from, Half& low, Half& high) {
    if constexpr (kIsDouble) {
      SHARDTENSOR_SHUFFLE(low, from, from, 0, 1);
      SHARDTENSOR_SHUFFLE(high, from, from, 2, 3);
    } else {
      SHARDTENSOR_SHUFFLE(low, from, from, 0, 1, 2, 3);
      SHARDTENSOR_SHUFFLE(high, from, from, 4, 5, 6, 7);
    }
  }

  std::array<std::byte*, kLanes> starts_;
  int64_t step_;
  int64_t line_step_;
  int64_t item_;
  /// This says whether each line starts one element after the one before it.
  bool are_adjacent_;
};

}  // namespace shardtensor::internal::cpu

#undef SHARDTENSOR_SHUFFLE
