#include "shardtensor/tensor/npy.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <string_view>

#include "shardtensor/base/strided/region.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/file.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor {
namespace {

using internal::InputFile;
using internal::NpyHeader;

constexpr int64_t kWriteBlock = 4 << 20;

Tensor read_npy(InputFile& file) {
  NpyHeader header =
      internal::read_npy_header([&](char* data, int64_t bytes) { return file.read(data, bytes); });
  const int64_t bytes = header.shape.numel() * item_size(header.dtype);
  const std::string content = to_string(header.dtype) + " " + to_string(header.shape);
  if (const int64_t present = file.bytes_left().value_or(bytes); present < bytes)
    internal::fail_truncated(content, bytes, present);

  if (header.is_column_major) std::ranges::reverse(header.shape);
  Tensor tensor = Tensor::empty(header.shape, header.dtype);
  const std::span data(static_cast<std::byte*>(tensor.raw_data()), bytes);
  if (const int64_t present = file.read(data.data(), bytes); present < bytes)
    internal::fail_truncated(content, bytes, present);
  internal::normalize_elements(data, header.dtype, header.is_byte_swapped);
  if (!header.is_column_major) return tensor;
  std::vector<int> reversed(tensor.ndim());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return tensor.permute(reversed).clone();
}

}  // namespace

Tensor load_npy(const std::string& path) {
  InputFile file("load_npy", path);
  try {
    return read_npy(file);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kOutOfMemory ||
        std::string_view(error.what()).starts_with("load_npy"))
      throw;
    internal::fail(ErrorCode::kIo, "load_npy: \"%s\" %s", path, error.what());
  }
}

void save_npy(const std::string& path, const Tensor& tensor) {
  if (!tensor.defined()) {
    internal::fail_argument(
        "save_npy: the tensor for \"%s\" is undefined; after gather(dst), save on rank dst only",
        path);
  }
  if (tensor.dtype() == DType::kBFloat16) {
    internal::fail_argument(
        "save_npy: NumPy has no bfloat16, so \"%s\" would not open; save astype(DType::kFloat32)",
        path);
  }
  internal::OutputFile file("save_npy", path);
  const std::string header = internal::encode_npy_header(tensor.dtype(), tensor.shape());
  file.write(header.data(), std::ssize(header));
  const int64_t block = kWriteBlock / item_size(tensor.dtype());
  for (int64_t first = 0; first < tensor.numel(); first += block) {
    internal::for_each_box_in_range(tensor.shape(), first, std::min(block, tensor.numel() - first),
                                    [&](const Box& box) {
                                      Tensor part = tensor.slice(box);
                                      if (!part.is_contiguous() || !part.device().is_cpu()) {
                                        part = part.to(Device::cpu());
                                      }
                                      file.write(part.raw_data(), part.region().bytes());
                                    });
  }
  file.commit();
}

}  // namespace shardtensor
