// This file replaces fftw.cc under --config=no_fftw.

#include "shardtensor/base/util/fail.h"
#include "shardtensor/kernels/cpu/kernels.h"

namespace shardtensor::internal::cpu {

bool can_transform() { return false; }

void transform(TransformKind /*kind*/, const Tensor& /*out*/, const Tensor& /*in*/, int /*dim*/,
               double /*scale*/) {
  fail(ErrorCode::kUnavailable, "this build has no FFTW");
}

void trig_transform(TrigKind /*kind*/, const Tensor& /*out*/, const Tensor& /*in*/, int /*dim*/,
                    double /*scale*/) {
  fail(ErrorCode::kUnavailable, "this build has no FFTW");
}

}  // namespace shardtensor::internal::cpu
