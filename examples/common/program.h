#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardtensor/collectives/world.h"

namespace examples {

enum class WorldKind : uint8_t {
  kLaunched,  ///< The ranks that mpirun started, if it did.
  kAlone,
};

/// The frame of a command or example. Sets the Abseil flags that `flag_files` define from the
/// command line and runs `body`, or prints `usage` and the flags for --help. Returns the exit
/// status. Errors of arguments and files, which `body` has to throw on every rank, are printed
/// once under mpirun.
/// Words that are not options go to `operands`, if it takes any.
int run_program(WorldKind kind, int argc, char** argv, const char* usage,
                const std::function<void(shardtensor::World&)>& body,
                const std::vector<const char*>& flag_files = {__builtin_FILE()},
                std::vector<std::string>* operands = nullptr);

}  // namespace examples
