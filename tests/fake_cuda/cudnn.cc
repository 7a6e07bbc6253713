// This file fakes the calls of cuDNN that the library makes, as plain loops that follow its manual.

#if __has_include(<cudnn.h>)
#include <cudnn.h>

#include <array>
#include <numeric>

#include "tests/fake_cuda/handle.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses)

struct cudnnTensorStruct {
  std::vector<int> extents;
  std::vector<int> strides;
};

struct cudnnFilterStruct {
  std::vector<int> extents;
};

struct cudnnConvolutionStruct {
  std::vector<int> padding;
  std::vector<int> stride;
  std::vector<int> dilation;
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace shardtensor::test {
namespace {

constexpr size_t kWorkspaceBytes = 256;
// Of the three suggestions, the first is unsupported and the second is not deterministic.
constexpr int kRightAlgorithm = 1;

enum class Result : uint8_t { kInput, kWeight, kOutput };

struct Problem {
  bool is_valid() const {
    const size_t dims = how.stride.size();
    if (dims < 2 || x.extents.size() != dims + 2 || y.extents.size() != dims + 2 ||
        w.extents.size() != dims + 2 || x.extents[0] != y.extents[0] ||
        x.extents[1] != w.extents[1] * how.groups || y.extents[1] != w.extents[0])
      return false;
    for (size_t dim = 0; dim < dims; ++dim) {
      const int span = (w.extents[dim + 2] - 1) * how.dilation[dim] + 1;
      if (how.padding[dim] != 0 ||
          y.extents[dim + 2] != 1 + (x.extents[dim + 2] - span) / how.stride[dim])
        return false;
    }
    return true;
  }

  // Calls `fn` on the offsets in x, w and y of each product.
  template <typename Fn>
  void for_each_term(Fn fn) const {
    const auto next = [](std::vector<int>& index, const std::vector<int>& extents, size_t first) {
      for (size_t dim = index.size(); dim-- > first; index[dim] = 0) {
        if (++index[dim] < extents[dim]) return true;
      }
      return false;
    };
    const int per_filter =
        std::accumulate(w.extents.begin() + 1, w.extents.end(), 1, std::multiplies());
    std::vector<int> at(y.extents.size());
    std::vector<int> tap(at.size());
    do {
      int weight = at[1] * per_filter;
      const int output = std::inner_product(at.begin(), at.end(), y.strides.begin(), 0);
      const int group = at[1] / (y.extents[1] / how.groups);
      do {
        int input = at[0] * x.strides[0] + (group * w.extents[1] + tap[1]) * x.strides[1];
        for (size_t dim = 2; dim < at.size(); ++dim)
          input +=
              (at[dim] * how.stride[dim - 2] + tap[dim] * how.dilation[dim - 2]) * x.strides[dim];
        fn(input, weight++, output);
      } while (next(tap, w.extents, 1));
    } while (next(at, y.extents, 0));
  }

  cudnnStatus_t run(cudnnHandle_t handle, Result result, std::array<const void*, 3> data,
                    const void* alpha, const void* beta, int algorithm, void* workspace,
                    size_t workspace_bytes) const {
    if (!is_valid() || workspace_bytes < kWorkspaceBytes) return CUDNN_STATUS_BAD_PARAM;
    Call()->require(algorithm == kRightAlgorithm && how.math == CUDNN_FMA_MATH,
                    "a convolution that is not deterministic, or not in full precision");
    enqueue(handle, {data[0], data[1], data[2], workspace},
            [=, *this, scale = *static_cast<const float*>(alpha),
             kept = *static_cast<const float*>(beta)] {
              const auto target = static_cast<int>(result);
              const std::vector<int>& extents = target == 0   ? x.extents
                                                : target == 1 ? w.extents
                                                              : y.extents;
              auto* out = static_cast<float*>(const_cast<void*>(data[target]));
              std::for_each_n(out,
                              std::accumulate(extents.begin(), extents.end(), 1, std::multiplies()),
                              [&](float& value) { value = kept == 0 ? 0 : kept * value; });
              for_each_term([&](auto... each) {
                const std::array offsets = {each...};
                const auto factor = [&](int operand) {
                  return static_cast<const float*>(data[operand % 3])[offsets[operand % 3]];
                };
                out[offsets[target]] += scale * factor(target + 1) * factor(target + 2);
              });
            });
    return CUDNN_STATUS_SUCCESS;
  }

  cudnnTensorStruct x;
  cudnnFilterStruct w;
  cudnnTensorStruct y;
  cudnnConvolutionStruct how;
};

// Like cuDNN, the fake has no algorithm for some problems. Here they are those with a batch of 3.
template <typename Suggestion>
cudnnStatus_t suggest(const Problem& problem, int wanted, int* count, Suggestion* suggestions) {
  if (!problem.is_valid() || wanted < 3) return CUDNN_STATUS_BAD_PARAM;
  *count = problem.x.extents[0] == 3 ? 2 : 3;
  for (int index = 0; index < *count; ++index) {
    suggestions[index].algo = static_cast<decltype(Suggestion::algo)>((index + 2) % 3);
    suggestions[index].status = index == 0 ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
    suggestions[index].determinism = index == 1 ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC;
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace
}  // namespace shardtensor::test

using namespace shardtensor::test;

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new Handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Handle*>(handle)->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

#define SHARDTENSOR_DESCRIPTOR(Kind)                                              \
  cudnnStatus_t cudnnCreate##Kind##Descriptor(cudnn##Kind##Struct** descriptor) { \
    *descriptor = new cudnn##Kind##Struct;                                        \
    return CUDNN_STATUS_SUCCESS;                                                  \
  }                                                                               \
  cudnnStatus_t cudnnDestroy##Kind##Descriptor(cudnn##Kind##Struct* descriptor) { \
    delete descriptor;                                                            \
    return CUDNN_STATUS_SUCCESS;                                                  \
  }

SHARDTENSOR_DESCRIPTOR(Tensor)
SHARDTENSOR_DESCRIPTOR(Filter)
SHARDTENSOR_DESCRIPTOR(Convolution)

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int dims, const int* extents, const int* strides) {
  *tensor = {{extents, extents + dims}, {strides, strides + dims}};
  return type == CUDNN_DATA_FLOAT && std::ranges::min(tensor->extents) > 0 ? CUDNN_STATUS_SUCCESS
                                                                           : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int dims, const int* extents) {
  filter->extents.assign(extents, extents + dims);
  return type == CUDNN_DATA_FLOAT && format == CUDNN_TENSOR_NCHW ? CUDNN_STATUS_SUCCESS
                                                                 : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t how, int dims,
                                              const int* padding, const int* stride,
                                              const int* dilation, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t type) {
  *how = {{padding, padding + dims}, {stride, stride + dims}, {dilation, dilation + dims}};
  return type == CUDNN_DATA_FLOAT && mode == CUDNN_CROSS_CORRELATION ? CUDNN_STATUS_SUCCESS
                                                                     : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t how, int groups) {
  how->groups = groups;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t how, cudnnMathType_t math) {
  how->math = math;
  return CUDNN_STATUS_SUCCESS;
}

// The operands `a` and `b` give `c`. Each is x, w or y.
#define SHARDTENSOR_PASS(Name, Short, result, A, a, B, b, C, c)                                 \
  cudnnStatus_t cudnnGetConvolution##Name##Algorithm_v7(                                        \
      cudnnHandle_t, cudnn##A##Struct* a, cudnn##B##Struct* b, cudnnConvolutionStruct* how,     \
      cudnn##C##Struct* c, int wanted, int* count,                                              \
      cudnnConvolution##Short##AlgoPerf_t* suggestions) {                                       \
    return suggest({*x, *w, *y, *how}, wanted, count, suggestions);                             \
  }                                                                                             \
  cudnnStatus_t cudnnGetConvolution##Name##WorkspaceSize(                                       \
      cudnnHandle_t, cudnn##A##Struct*, cudnn##B##Struct*, cudnnConvolutionStruct*,             \
      cudnn##C##Struct*, cudnnConvolution##Short##Algo_t, size_t* bytes) {                      \
    *bytes = kWorkspaceBytes;                                                                   \
    return CUDNN_STATUS_SUCCESS;                                                                \
  }                                                                                             \
  cudnnStatus_t cudnnConvolution##Name(                                                         \
      cudnnHandle_t handle, const void* alpha, cudnn##A##Struct* a, const void* a##_data,       \
      cudnn##B##Struct* b, const void* b##_data, cudnnConvolutionStruct* how,                   \
      cudnnConvolution##Short##Algo_t algorithm, void* workspace, size_t workspace_bytes,       \
      const void* beta, cudnn##C##Struct* c, void* c##_data) {                                  \
    return Problem{*x, *w, *y, *how}.run(handle, result, {x_data, w_data, y_data}, alpha, beta, \
                                         algorithm, workspace, workspace_bytes);                \
  }

SHARDTENSOR_PASS(Forward, Fwd, Result::kOutput, Tensor, x, Filter, w, Tensor, y)
SHARDTENSOR_PASS(BackwardData, BwdData, Result::kInput, Filter, w, Tensor, y, Tensor, x)
SHARDTENSOR_PASS(BackwardFilter, BwdFilter, Result::kWeight, Tensor, x, Tensor, y, Filter, w)

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses)
#endif
