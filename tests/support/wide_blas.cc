// This library stands for a host's BLAS and LAPACK with 64-bit integers, such as the ILP64 forms of
// MKL and OpenBLAS. Those would overrun the arrays of a caller with 32-bit integers, so these
// routines end the process.

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming): Fortran's names.
extern "C" {

int64_t isamax_(const int64_t* length, const float* values, const int64_t* step) {
  int64_t largest = 0;
  for (int64_t i = 0; i < *length; ++i) {
    if (i == 0 || std::abs(values[i * *step]) > std::abs(values[(largest - 1) * *step]))
      largest = i + 1;
  }
  return largest;
}

#define FORBID(name)                                                 \
  void name() {                                                      \
    std::fputs(#name " of the host's library was called\n", stderr); \
    std::abort();                                                    \
  }
#define FORBID_ALL(prefix, suffix) \
  FORBID(prefix##s##suffix)        \
  FORBID(prefix##d##suffix) FORBID(prefix##c##suffix) FORBID(prefix##z##suffix)

FORBID_ALL(, gesv_)
FORBID_ALL(, getrf_)
FORBID_ALL(, getrs_)
FORBID_ALL(, potrf_)
FORBID_ALL(, laswp_)
FORBID_ALL(, gemm_)
FORBID_ALL(, gemv_)
FORBID_ALL(, trsm_)
FORBID_ALL(cblas_, gemm)
FORBID_ALL(cblas_, trsm)
// OpenBLAS exports its inner routines too, and calls them through the dynamic linker.
FORBID_ALL(, getrf_single)
FORBID_ALL(, getrf_parallel)
}
// NOLINTEND(readability-identifier-naming)
