#pragma once

// These Fourier transforms use NumPy's signs, and the sine and cosine transforms SciPy's. All are
// collective. Single and half precision give single precision, and all other dtypes give double.
//
// To transform a sharded dimension, the tensor is redistributed so that another dimension is
// sharded instead, and the result is left that way. So `fftn` of [Shard(0)] is [Shard(1)]. The
// inverse transform of that result, or of what elementwise operators make of it, returns to the
// placements that the first transform started from.
//
// With `modes`, the spectrum has only its lowest frequencies, as in a Fourier neural operator, and
// only those are sent. If they are few, the field is not redistributed, and the spectrum is
// replicated along the axes that sharded the transformed dimensions. Its inverse returns to the
// field's placements whatever operators have done to those of the spectrum.
//
// If `out` is given, the result is written to it and it is returned. It has the result's shape, and
// keeps its own layout. It may be `x` itself.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Says which direction is divided by the length. `kOrtho` divides both by its square root.
enum class FftNorm : uint8_t { kBackward, kOrtho, kForward };

struct FftOptions {
  /// This is the length in space. The input is cut short or padded with zeros to suit it. By
  /// default it is the input's, or for `irfft` twice that less 2.
  std::optional<int64_t> n = {};
  int dim = -1;
  FftNorm norm = FftNorm::kBackward;
  /// If this is m, the spectrum has only the frequencies 0 to m - 1, followed by -m to -1 unless it
  /// is a half spectrum. An inverse transform takes the others to be zero, and needs `n`.
  std::optional<int64_t> modes = {};
};

struct FftnOptions {
  /// This has one length for each of `dims`, or none.
  Shape n = {};
  /// By default all dimensions are transformed or, if `n` or `modes` is given, as many of the last
  /// as that has entries.
  Dims dims = {};
  FftNorm norm = FftNorm::kBackward;
  /// This has one count for each of `dims`, as in `FftOptions`, or none to keep all frequencies.
  Shape modes = {};
};

ShardTensor fft(const ShardTensor& x, const FftOptions& options = {}, const ShardTensor& out = {});
ShardTensor ifft(const ShardTensor& x, const FftOptions& options = {}, const ShardTensor& out = {});
/// `rfft` takes real numbers to the n / 2 + 1 non-negative frequencies, and `irfft` takes them
/// back.
ShardTensor rfft(const ShardTensor& x, const FftOptions& options = {}, const ShardTensor& out = {});
ShardTensor irfft(const ShardTensor& x, const FftOptions& options = {},
                  const ShardTensor& out = {});

ShardTensor fftn(const ShardTensor& x, const FftnOptions& options = {},
                 const ShardTensor& out = {});
ShardTensor ifftn(const ShardTensor& x, const FftnOptions& options = {},
                  const ShardTensor& out = {});
/// These two halve the last of `dims`.
ShardTensor rfftn(const ShardTensor& x, const FftnOptions& options = {},
                  const ShardTensor& out = {});
ShardTensor irfftn(const ShardTensor& x, const FftnOptions& options = {},
                   const ShardTensor& out = {});

/// These options serve the sine transforms too. Apart from `type`, they are as in `FftOptions`.
struct DctOptions {
  /// This is from 1 to 4. An inverse transform takes the type of the transform that it undoes.
  int type = 2;
  std::optional<int64_t> n = {};
  int dim = -1;
  /// `kOrtho` also weighs the ends, so that the transform's matrix is orthogonal.
  FftNorm norm = FftNorm::kBackward;
};

/// These are the options of `DctOptions`, for several dimensions as in `FftnOptions`.
struct DctnOptions {
  int type = 2;
  Shape n = {};
  Dims dims = {};
  FftNorm norm = FftNorm::kBackward;
};

/// These are the discrete cosine transform and its inverse. Real numbers give real numbers, and the
/// two parts of complex ones are transformed separately. Type 1 needs a length of 2 or more.
ShardTensor dct(const ShardTensor& x, const DctOptions& options = {}, const ShardTensor& out = {});
ShardTensor idct(const ShardTensor& x, const DctOptions& options = {}, const ShardTensor& out = {});
ShardTensor dctn(const ShardTensor& x, const DctnOptions& options = {},
                 const ShardTensor& out = {});
ShardTensor idctn(const ShardTensor& x, const DctnOptions& options = {},
                  const ShardTensor& out = {});

/// These are the discrete sine transform and its inverse.
ShardTensor dst(const ShardTensor& x, const DctOptions& options = {}, const ShardTensor& out = {});
ShardTensor idst(const ShardTensor& x, const DctOptions& options = {}, const ShardTensor& out = {});
ShardTensor dstn(const ShardTensor& x, const DctnOptions& options = {},
                 const ShardTensor& out = {});
ShardTensor idstn(const ShardTensor& x, const DctnOptions& options = {},
                  const ShardTensor& out = {});

}  // namespace shardtensor
