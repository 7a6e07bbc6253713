#pragma once

/// This marks a function for both the CPU and CUDA. In a lambda, it follows the captures.
#ifdef __CUDACC__
#define SHARDTENSOR_FN __host__ __device__
#else
#define SHARDTENSOR_FN
#endif

#define SHARDTENSOR_INLINE inline __attribute__((always_inline))
