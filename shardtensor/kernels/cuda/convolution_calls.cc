// cuDNN runs the convolutions in float32, if the build found its header.

#include "shardtensor/kernels/cuda/vendor.h"

#if __has_include(<cudnn.h>)
#include <cudnn.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/kernels/cuda/current_device.h"

#define CUDNN(function) SHARDTENSOR_VENDOR("libcudnn", CUDNN_MAJOR, function)

namespace shardtensor::internal::cuda {
namespace {

using enum ConvolutionPass;

constexpr size_t kMostPlans = 128;
constexpr size_t kLargestWorkspace = size_t{1} << 30;

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <typename Handle>
Owned<Handle> created(VendorCall<cudnnStatus_t(Handle*)> create,
                      VendorCall<cudnnStatus_t(Handle)> destroy) {
  Handle handle = nullptr;
  create(&handle);
  return {handle, [destroy](Handle owned) { destroy.status(owned); }};
}

Owned<cudnnTensorDescriptor_t> compact_tensor(const std::vector<int>& extents) {
  std::vector<int> strides(extents.size(), 1);
  for (size_t dim = extents.size() - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * extents[dim];
  auto tensor = created(CUDNN(cudnnCreateTensorDescriptor), CUDNN(cudnnDestroyTensorDescriptor));
  CUDNN(cudnnSetTensorNdDescriptor)(tensor.get(), CUDNN_DATA_FLOAT,
                                    static_cast<int>(extents.size()), extents.data(),
                                    strides.data());
  return tensor;
}

class CudnnPlan {
 public:
  CudnnPlan(cudnnHandle_t handle, ConvolutionPass pass, const ConvolutionShape& shape) {
    describe(shape);
    if (pass == kForward) {
      choose(CUDNN(cudnnGetConvolutionForwardAlgorithm_v7),
             CUDNN(cudnnGetConvolutionForwardWorkspaceSize), handle, input_.get(), weight_.get(),
             output_.get());
    } else if (pass == kToInput) {
      choose(CUDNN(cudnnGetConvolutionBackwardDataAlgorithm_v7),
             CUDNN(cudnnGetConvolutionBackwardDataWorkspaceSize), handle, weight_.get(),
             output_.get(), input_.get());
    } else {
      choose(CUDNN(cudnnGetConvolutionBackwardFilterAlgorithm_v7),
             CUDNN(cudnnGetConvolutionBackwardFilterWorkspaceSize), handle, input_.get(),
             output_.get(), weight_.get());
    }
  }

  bool run(Driver& driver, cudnnHandle_t handle, const Convolution& call, Stream stream) const {
    if (!algorithm_) return false;
    const Workspace workspace(driver, workspace_bytes_, stream);
    const float one = 1;
    const float zero = 0;
    if (call.pass == kForward) {
      CUDNN(cudnnConvolutionForward)(
          handle, &one, input_.get(), call.input, weight_.get(), call.weight, convolution_.get(),
          static_cast<cudnnConvolutionFwdAlgo_t>(*algorithm_), workspace.data(), workspace_bytes_,
          &zero, output_.get(), call.output);
    } else if (call.pass == kToInput) {
      CUDNN(cudnnConvolutionBackwardData)(
          handle, &one, weight_.get(), call.weight, output_.get(), call.output, convolution_.get(),
          static_cast<cudnnConvolutionBwdDataAlgo_t>(*algorithm_), workspace.data(),
          workspace_bytes_, &zero, input_.get(), call.input);
    } else {
      CUDNN(cudnnConvolutionBackwardFilter)(
          handle, &one, input_.get(), call.input, output_.get(), call.output, convolution_.get(),
          static_cast<cudnnConvolutionBwdFilterAlgo_t>(*algorithm_), workspace.data(),
          workspace_bytes_, &one, weight_.get(), call.weight);
    }
    return true;
  }

 private:
  // cuDNN wants two or three dimensions of space, so a 1-D convolution gains one of extent 1.
  void describe(const ConvolutionShape& shape) {
    const auto listed = [&](std::vector<int64_t> values, auto along) {
      if (shape.dims == 1) values.push_back(1);
      for (int dim = 0; dim < shape.dims; ++dim) values.push_back(along(dim));
      return std::vector<int>(values.begin(), values.end());
    };
    input_ = compact_tensor(
        listed({shape.batch, shape.input_channels}, [&](int dim) { return shape.input[dim]; }));
    output_ = compact_tensor(
        listed({shape.batch, shape.output_channels}, [&](int dim) { return shape.output(dim); }));
    const std::vector<int> taps =
        listed({shape.output_channels, shape.input_channels / shape.groups},
               [&](int dim) { return shape.taps[dim]; });
    weight_ = created(CUDNN(cudnnCreateFilterDescriptor), CUDNN(cudnnDestroyFilterDescriptor));
    CUDNN(cudnnSetFilterNdDescriptor)(weight_.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW,
                                      static_cast<int>(taps.size()), taps.data());
    const std::vector<int> stride = listed({}, [&](int dim) { return shape.stride[dim]; });
    const std::vector<int> dilation = listed({}, [&](int dim) { return shape.dilation[dim]; });
    const std::vector<int> padding(stride.size(), 0);
    convolution_ =
        created(CUDNN(cudnnCreateConvolutionDescriptor), CUDNN(cudnnDestroyConvolutionDescriptor));
    CUDNN(cudnnSetConvolutionNdDescriptor)(convolution_.get(), static_cast<int>(stride.size()),
                                           padding.data(), stride.data(), dilation.data(),
                                           CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
    CUDNN(cudnnSetConvolutionGroupCount)(convolution_.get(), static_cast<int>(shape.groups));
    // By default, cuDNN would round operands to TF32's 10 bits.
    CUDNN(cudnnSetConvolutionMathType)(convolution_.get(), CUDNN_FMA_MATH);
  }

  // Takes the first algorithm that cuDNN suggests among those that give the same bits in every run,
  // as replicas need.
  template <typename A, typename B, typename C, typename Suggestion, typename Measure>
  void choose(VendorCall<cudnnStatus_t(cudnnHandle_t, A, B, cudnnConvolutionDescriptor_t, C, int,
                                       int*, Suggestion*)>
                  suggest,
              Measure measure, cudnnHandle_t handle, A first, B second, C result) {
    constexpr int kAllAlgorithms = 16;
    std::vector<Suggestion> suggestions(kAllAlgorithms);
    int count = 0;
    if (suggest.status(handle, first, second, convolution_.get(), result, kAllAlgorithms, &count,
                       suggestions.data()) != CUDNN_STATUS_SUCCESS)
      return;
    suggestions.resize(count);
    for (const Suggestion& suggestion : suggestions) {
      if (suggestion.status == CUDNN_STATUS_SUCCESS &&
          suggestion.determinism == CUDNN_DETERMINISTIC &&
          measure.status(handle, first, second, convolution_.get(), result, suggestion.algo,
                         &workspace_bytes_) == CUDNN_STATUS_SUCCESS &&
          workspace_bytes_ <= kLargestWorkspace) {
        algorithm_ = suggestion.algo;
        return;
      }
    }
  }

  Owned<cudnnTensorDescriptor_t> input_;
  Owned<cudnnFilterDescriptor_t> weight_;
  Owned<cudnnTensorDescriptor_t> output_;
  Owned<cudnnConvolutionDescriptor_t> convolution_;
  std::optional<int> algorithm_;
  size_t workspace_bytes_ = 0;
};

// Each GPU has its own state and lock, since a call may wait for work that another rank's thread
// has yet to start.
struct CudnnState {
  std::mutex mutex;
  cudnnHandle_t handle = nullptr;
  LruCache<std::pair<ConvolutionPass, ConvolutionShape>, CudnnPlan> plans{kMostPlans};
};

CudnnState& state_of(Device device) {
  static std::mutex mutex;
  static auto& states = *new std::map<int, CudnnState>;
  const std::lock_guard lock(mutex);
  return states[device.index];
}

bool has_cudnn() {
  try {
    const auto create = CUDNN(cudnnCreate);
    return vendor_function(create.library, create.name) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

bool run_convolution(Driver& driver, const Convolution& call, Stream stream) {
  static const bool is_installed = has_cudnn();
  if (!is_installed) return false;
  CudnnState& state = state_of(stream.device);
  const std::lock_guard lock(state.mutex);
  const CurrentDevice current(stream.device);
  cudnnHandle_t& handle = state.handle;
  if (handle == nullptr) CUDNN(cudnnCreate)(&handle);
  CUDNN(cudnnSetStream)(handle, stream.handle);
  const CudnnPlan& plan = state.plans.get({call.pass, call.shape},
                                          [&] { return CudnnPlan(handle, call.pass, call.shape); });
  return plan.run(driver, handle, call, stream);
}

}  // namespace shardtensor::internal::cuda
#else
bool shardtensor::internal::cuda::run_convolution(Driver&, const Convolution&, Stream) {
  return false;
}
#endif
