#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardtensor/collectives/world.h"

namespace examples {

/// Says which ranks a program runs on.
enum class WorldKind : uint8_t {
  kLaunched,  ///< It runs on the ranks that a launcher started, or else alone.
  kAlone,     ///< It runs on one rank, even under a launcher.
};

/// Runs the `body` of an example or command, and returns the exit status for `main`.
/// It first sets the Abseil flags that `flag_files` define from the command line. For --help, it
/// prints `usage` and those flags instead. Words that are not options go to `operands`, and are an
/// error if that is null.
/// `body` has to throw errors of arguments and files on every rank. Under mpirun they are printed
/// only once.
int run_program(WorldKind kind, int argc, char** argv, const char* usage,
                const std::function<void(shardtensor::World&)>& body,
                const std::vector<const char*>& flag_files = {__builtin_FILE()},
                std::vector<std::string>* operands = nullptr);

}  // namespace examples
