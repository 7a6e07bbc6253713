#pragma once

// This attribute compiles a function, and all that it calls, for AVX2 as well. AVX2 alone has no
// fused multiply-add, so both forms give the same bits.
#if defined(__x86_64__) && !defined(__clang__)
#define SHARDTENSOR_ALSO_IN_AVX2 __attribute__((flatten, target_clones("avx2", "default")))
// This adds AVX-512, and relies on -ffp-contract=off for the same bits.
#define SHARDTENSOR_ALSO_IN_AVX512 \
  __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define SHARDTENSOR_ALSO_IN_AVX2
#define SHARDTENSOR_ALSO_IN_AVX512
#endif
