#include "shardtensor/kernels/resample.h"

#include <numeric>

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {
namespace {

template <typename T>
Tensor list_on(Device device, const std::vector<T>& values) {
  const Tensor list = from_vector(values, {values.size()});
  return device.is_cpu() ? list : list.to(device);
}

}  // namespace

Taps Taps::transposed(int64_t length) const {
  Taps other = {std::vector<int64_t>(length + 1), sources, weights};
  for (const int64_t source : sources) ++other.starts[source + 1];
  std::partial_sum(other.starts.begin(), other.starts.end(), other.starts.begin());
  std::vector<int64_t> next = other.starts;
  for (int64_t result = 0; result + 1 < std::ssize(starts); ++result) {
    for (int64_t tap = starts[result]; tap < starts[result + 1]; ++tap) {
      const int64_t place = next[sources[tap]]++;
      other.sources[place] = result;
      other.weights[place] = weights[tap];
    }
  }
  return other;
}

Resampler::Resampler(const Taps& taps, int dim, DType dtype, Device device)
    : dim_(dim),
      starts_(list_on(device, taps.starts)),
      sources_(list_on(device, taps.sources)),
      weights_(as_dtype(list_on(device, taps.weights), dtype)) {}

void Resampler::weigh(const Tensor& out, const Tensor& in) const {
  run(Resampling::Mode::kWeigh, out, in, {});
}

void Resampler::pick(const Tensor& out, const Tensor& in, const Tensor& choices) const {
  run(Resampling::Mode::kPick, out, in, choices);
}

void Resampler::route(const Tensor& out, const Tensor& in, const Tensor& choices) const {
  run(Resampling::Mode::kRoute, out, in, choices);
}

void Resampler::run(Resampling::Mode mode, const Tensor& out, const Tensor& in,
                    const Tensor& choices) const {
  if (out.numel() == 0) return;
  const Tensor source = contiguous(in);
  const Tensor target =
      out.is_contiguous() ? out : Tensor::empty(out.shape(), out.dtype(), out.device());
  const CompactArgs<Resampling> args = {
      out.device(),
      out.dtype(),
      out.numel(),
      {address_of(target), address_of(source), address_of(starts_), address_of(sources_),
       address_of(weights_), address_of(choices)},
      {mode, out.shape()[dim_], in.shape()[dim_], compact_strides(out.shape())[dim_]}};
  kernels_for(out.device()).resample(args);
  if (!out.is_contiguous()) out.copy_from(target);
}

}  // namespace shardtensor::internal
