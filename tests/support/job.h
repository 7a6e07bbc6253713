#pragma once

// This is all that main.cc needs. That file is slow to compile, so it includes little of the
// library.

#include <string>

#include "shardtensor/collectives/world.h"

namespace shardtensor::test {

/// Returns this process's job: that of mpirun, or one rank.
World& job();

/// Marks the current case as skipped.
void skip(const std::string& reason);
/// Returns whether the current case is marked as skipped, and clears that mark.
bool take_skip();

}  // namespace shardtensor::test
