#include "shardtensor/kernels/ordering.h"

#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

Tensor with_bits_as(const Tensor& tensor, DType dtype) {
  return tensor.restrided(dtype, tensor.shape(), tensor.strides(), tensor.storage_offset());
}

uint64_t bits_of_infinity(DType dtype) {
  if (is_half(dtype)) return dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
  return dtype == DType::kFloat32 ? 0x7f800000 : 0x7ff0000000000000;
}

void* address_within(const Tensor& compact, int64_t index) {
  auto* first = static_cast<std::byte*>(address_of(compact));
  return first != nullptr ? first + index * item_size(compact.dtype()) : nullptr;
}

void run_ordering(const CompactArgs<Ordering>& args) {
  if (args.item_count != 0) kernels_for(args.device).order_lines(args);
}

}  // namespace

KeyOrder key_order(DType dtype, SortOrder order) {
  KeyOrder keys;
  const Kind kind = kind_of(dtype);
  if (kind == Kind::kFloat) {
    keys.sign = uint64_t{1} << (8 * item_size(dtype) - 1);
    keys.infinity = bits_of_infinity(dtype);
    keys.nan_key = order == SortOrder::kLargestFirst ? 0 : UINT64_MAX;
  }
  if (kind == Kind::kFloat || kind == Kind::kSigned)
    keys.flipped_bits = uint64_t{1} << (item_size(dtype) == 8 ? 63 : 31);
  if (order != SortOrder::kAscending) keys.flipped_bits = ~keys.flipped_bits;
  return keys;
}

// Narrow integers are extended by their sign, and the bits of 16-bit floats by zeros.
Tensor as_words(const Tensor& values) {
  const int64_t size = item_size(values.dtype());
  if (size >= 4)
    return with_bits_as(contiguous(values), size == 8 ? DType::kUInt64 : DType::kUInt32);
  return (is_half(values.dtype()) ? with_bits_as(values, DType::kUInt16) : values)
      .astype(DType::kUInt32);
}

Tensor from_words(const Tensor& words, DType dtype) {
  if (item_size(dtype) >= 4) return with_bits_as(words, dtype);
  return is_half(dtype) ? with_bits_as(words.astype(DType::kUInt16), dtype) : words.astype(dtype);
}

SortLines SortLines::empty(const Shape& shape, const Tensor& like, bool has_positions) {
  return {Tensor::empty(shape, like.dtype(), like.device()),
          has_positions ? Tensor::empty(shape, DType::kInt64, like.device()) : Tensor()};
}

SortLines sorted_lines(const SortLines& lines, const KeyOrder& order, int64_t kept,
                       std::optional<int64_t> first_position) {
  const Tensor& words = lines.words;
  SortLines out = SortLines::empty({words.shape()[0], kept}, words, first_position.has_value());
  if (kept == 0) return out;
  run_ordering({words.device(),
                words.dtype(),
                words.numel(),
                {address_of(out.words), address_of(words), address_of(out.positions),
                 address_of(lines.positions)},
                {.pass = Ordering::Pass::kSort,
                 .order = order,
                 .length = words.shape()[1],
                 .out_length = kept,
                 .kept = kept,
                 .first_position = first_position.value_or(0)}});
  return out;
}

void merge_runs(const SortLines& out, const SortLines& in, const KeyOrder& order, int64_t begin,
                int64_t middle, int64_t end) {
  const int64_t length = end - begin;
  run_ordering({in.words.device(),
                in.words.dtype(),
                length,
                {address_within(out.words, begin), address_within(in.words, begin),
                 address_within(out.positions, begin), address_within(in.positions, begin)},
                {.pass = Ordering::Pass::kMerge,
                 .order = order,
                 .length = length,
                 .out_length = length,
                 .kept = length,
                 .pair_length = length,
                 .run_length = middle - begin}});
}

Tensor search_lines(const Tensor& sorted, const KeyOrder& order, const Needles& needles,
                    int64_t first_position) {
  const Shape& shape = needles.words.shape();
  Tensor found = Tensor::empty(shape, DType::kInt64, sorted.device());
  run_ordering({sorted.device(),
                sorted.dtype(),
                found.numel(),
                {nullptr, address_of(sorted), address_of(found), nullptr, address_of(needles.words),
                 address_of(needles.lines)},
                {.pass = Ordering::Pass::kSearch,
                 .order = order,
                 .length = sorted.shape()[1],
                 .out_length = shape[shape.size() - 1],
                 .first_position = first_position,
                 .needle_order = needles.order,
                 .counts_equal = needles.counts_equal}});
  return found;
}

}  // namespace shardtensor::internal
