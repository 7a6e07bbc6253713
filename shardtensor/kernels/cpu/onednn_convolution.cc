// oneDNN runs the convolutions in float32. It picks the formats, and tiles are reordered while they
// are in cache.
// Tiles with their channels last would save the reorders, but the weight's gradient would then take
// 1.7 times as long with AVX2.

#include <memory>
#include <mutex>
#include <optional>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

#if SHARDTENSOR_WITH_ONEDNN

#include <dnnl.hpp>

namespace shardtensor::internal::cpu {
namespace {

using enum ConvolutionPass;
using dnnl::memory;

constexpr size_t kMostPrimitives = 128;
constexpr memory::data_type kSingle = memory::data_type::f32;

const dnnl::engine& engine() {
  static const auto& instance = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return instance;
}

// Arrays of a pass's tensors are in this order.
enum TensorRole : uint8_t { kInput, kWeight, kOutput };

TensorRole result_of(ConvolutionPass pass) {
  return pass == kForward ? kOutput : pass == kToInput ? kInput : kWeight;
}

std::array<memory::dims, 3> extents_of(const ConvolutionShape& shape) {
  std::array<memory::dims, 3> extents = {
      memory::dims{shape.batch, shape.input_channels},
      memory::dims{shape.output_channels / shape.groups, shape.input_channels / shape.groups},
      memory::dims{shape.batch, shape.output_channels}};
  if (shape.groups > 1) extents[kWeight].insert(extents[kWeight].begin(), shape.groups);
  for (int dim = 0; dim < shape.dims; ++dim) {
    extents[kInput].push_back(shape.input[dim]);
    extents[kWeight].push_back(shape.taps[dim]);
    extents[kOutput].push_back(shape.output(dim));
  }
  return extents;
}

// This struct holds oneDNN's convolution, and the reorders between its formats and compact ones.
struct OneDnnPlan {
  OneDnnPlan(ConvolutionPass pass, const ConvolutionShape& shape) {
    const std::array<memory::dims, 3> extents = extents_of(shape);
    for (const TensorRole role : {kInput, kWeight, kOutput}) {
      const Shape strides = compact_strides(extents[role]);
      plain[role] = {extents[role], kSingle, memory::dims(strides.begin(), strides.end())};
      chosen[role] = {extents[role], kSingle, memory::format_tag::any};
    }
    const dnnl::primitive_desc description = describe(pass, shape);
    chosen = {pass == kToInput ? description.diff_src_desc(0) : description.src_desc(0),
              pass == kToWeight ? description.diff_weights_desc(0) : description.weights_desc(0),
              pass == kForward ? description.dst_desc(0) : description.diff_dst_desc(0)};
    scratch = description.scratchpad_desc();
    convolution = dnnl::primitive(description);
    for (const TensorRole role : {kInput, kWeight, kOutput}) {
      const bool is_result = role == result_of(pass);
      reorders[role] = dnnl::reorder(
          dnnl::reorder::primitive_desc(engine(), (is_result ? chosen : plain)[role], engine(),
                                        (is_result ? plain : chosen)[role]));
    }
  }

  dnnl::primitive_desc describe(ConvolutionPass pass, const ConvolutionShape& shape) const {
    const memory::dims stride(shape.stride.begin(), shape.stride.begin() + shape.dims);
    memory::dims gaps(shape.dilation.begin(), shape.dilation.begin() + shape.dims);
    for (int64_t& gap : gaps) --gap;
    const memory::dims padding(shape.dims, 0);
    // With scratch memory from the caller, threads can share a primitive.
    dnnl::primitive_attr options;
    options.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const auto make = [&]<typename Kind>(std::type_identity<Kind>, const auto& hint,
                                         auto... first) {
#if DNNL_VERSION_MAJOR >= 3
      return std::apply(
          [&](const auto&... forward) {
            return
                typename Kind::primitive_desc(engine(), first..., chosen[0], chosen[1], chosen[2],
                                              stride, gaps, padding, padding, forward..., options);
          },
          hint);
#else
      const typename Kind::desc operation(first..., chosen[0], chosen[1], chosen[2], stride, gaps,
                                          padding, padding);
      return std::apply(
          [&](const auto&... forward) {
            return typename Kind::primitive_desc(operation, options, engine(), forward...);
          },
          hint);
#endif
    };
    // Winograd's method is a fifth quicker, but spreads a NaN to cells that depend on the layout.
    constexpr dnnl::algorithm kDirect = dnnl::algorithm::convolution_direct;
    const std::tuple forward = {make(std::type_identity<dnnl::convolution_forward>(), std::tuple(),
                                     dnnl::prop_kind::forward_training, kDirect)};
    if (pass == kToInput)
      return make(std::type_identity<dnnl::convolution_backward_data>(), forward, kDirect);
    if (pass == kToWeight)
      return make(std::type_identity<dnnl::convolution_backward_weights>(), forward, kDirect);
    return std::get<0>(forward);
  }

  std::array<memory::desc, 3> plain;
  std::array<memory::desc, 3> chosen;
  memory::desc scratch;
  dnnl::primitive convolution;
  std::array<dnnl::reorder, 3> reorders;
};

std::shared_ptr<const OneDnnPlan> primitive_for(ConvolutionPass pass, const ConvolutionShape& shape,
                                                int threads) {
  // A primitive is made for a number of threads.
  using Key = std::tuple<ConvolutionPass, ConvolutionShape, int>;
  static std::mutex mutex;
  static auto& recent = *new LruCache<Key, std::shared_ptr<const OneDnnPlan>>(kMostPrimitives);
  const std::lock_guard lock(mutex);
  return recent.get({pass, shape, threads},
                    [&] { return std::make_shared<const OneDnnPlan>(pass, shape); });
}

Tensor allocate_for(const memory::desc& format) {
  return Tensor::empty({format.get_size()}, DType::kUInt8);
}

memory memory_of(const memory::desc& format, const Tensor& tensor) {
  return {format, engine(), tensor.raw_data()};
}

class Convolver {
 public:
  explicit Convolver(const Filter& filter) : filter_(filter) {}

  bool operator()(ConvolutionPass pass, const Tensor& input, const Tensor& weight,
                  const Tensor& output) {
    const OpenMpThreads threads;
    try {
      run(*primitive_for(pass, filter_.shape_for(input.shape(), weight.shape()), threads.count()),
          result_of(pass), {input, weight, output});
      return true;
    } catch (const dnnl::error& error) {
      fail(error.status == dnnl_out_of_memory ? ErrorCode::kOutOfMemory : ErrorCode::kExternal,
           "oneDNN cannot convolve a tile of shape %s with a weight of shape %s: %s",
           to_string(input.shape()), to_string(weight.shape()), error.what());
    }
  }

 private:
  struct Reordered {
    Tensor given;
    memory::desc format;
    Tensor blocked;
  };

  // The last reordered tensor is kept, since tiles share the weight, and the two passes of a
  // gradient share a tile.
  Tensor reordered(const OneDnnPlan& primitive, TensorRole role, const Tensor& given,
                   const dnnl::stream& stream) {
    Reordered& last = last_[role];
    if (!last.given.defined() || last.given.raw_data() != given.raw_data() ||
        last.given.strides() != given.strides() || last.format != primitive.chosen[role]) {
      // The old tensor is freed first, since its memory is the most likely to be in cache.
      last = {};
      last = {given, primitive.chosen[role], allocate_for(primitive.chosen[role])};
      const Tensor plain = contiguous(given);
      memory from = memory_of(primitive.plain[role], plain);
      memory to = memory_of(last.format, last.blocked);
      primitive.reorders[role].execute(stream, from, to);
    }
    return last.blocked;
  }

  void run(const OneDnnPlan& primitive, TensorRole result, const std::array<Tensor, 3>& given) {
    dnnl::stream stream(engine());
    std::array<Tensor, 3> blocked;
    for (const TensorRole role : {kInput, kWeight, kOutput}) {
      if (role != result) blocked[role] = reordered(primitive, role, given[role], stream);
    }
    blocked[result] = allocate_for(primitive.chosen[result]);
    const Tensor scratch = allocate_for(primitive.scratch);
    const auto argument = [&](TensorRole role, int name) {
      return std::pair(name, memory_of(primitive.chosen[role], blocked[role]));
    };
    primitive.convolution.execute(
        stream, {argument(kInput, result == kInput ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC),
                 argument(kWeight, result == kWeight ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS),
                 argument(kOutput, result == kOutput ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST),
                 {DNNL_ARG_SCRATCHPAD, memory_of(primitive.scratch, scratch)}});

    const Tensor& target = given[result];
    const Tensor plain = result == kWeight ? Tensor::empty(target.shape(), target.dtype()) : target;
    memory from = memory_of(primitive.chosen[result], blocked[result]);
    memory to = memory_of(primitive.plain[result], plain);
    primitive.reorders[result].execute(stream, from, to);
    stream.wait();
    if (result == kWeight) combine(ReduceOp::kSum, target.region(), plain.region());
  }

  Filter filter_;
  std::array<Reordered, 3> last_;
};

}  // namespace

LibraryConvolve convolution(const Filter& filter) { return Convolver(filter); }

}  // namespace shardtensor::internal::cpu

#else

namespace shardtensor::internal::cpu {

LibraryConvolve convolution(const Filter& /*filter*/) {
  return [](const auto&... /*arguments*/) { return false; };
}

}  // namespace shardtensor::internal::cpu

#endif
