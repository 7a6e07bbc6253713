#pragma once

#include <absl/functional/function_ref.h>

#include <span>

#include "shardtensor/stencil/rows.h"

namespace shardtensor::internal {

/// Runs `visit` on dense rows through a small buffer, so that the output is never fetched. The
/// first of the `parameters` is the output, and the others are inputs. All have one dtype.
void stream_rows_of(const Rows& rows, std::span<const Parameter> parameters,
                    absl::FunctionRef<void(const Rows&)> visit);

}  // namespace shardtensor::internal
