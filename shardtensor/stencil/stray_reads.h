#pragma once

// This file reports the errors of a kernel that reads a cell which its input does not have.

#include "shardtensor/stencil/cell_space.h"

namespace shardtensor::internal {

/// This is the remedy for an input without a halo.
inline constexpr const char* kHowToKeepGhosts =
    "the results of operators have none, so pass with_halo(value, options), or keep a field that "
    "has them and fill it with assign(field, value). A solver's vectors get the halo of its "
    "right-hand side";

/// Throws an error that says why an input of `space` has no cell at the offsets of `read`.
[[noreturn]] void throw_stray_read(const StrayRead& read, const CellSpace& space);

/// Returns the pinned word in which kernels on `gpu` report a stray read. Whatever waits for that
/// GPU next throws the report.
volatile int* stray_read_report(Device gpu);

}  // namespace shardtensor::internal
