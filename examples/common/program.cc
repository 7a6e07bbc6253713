#include "examples/common/program.h"

#include <absl/flags/commandlineflag.h>
#include <absl/flags/reflection.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "examples/common/errors.h"
#include "shardtensor/collectives/backend.h"

namespace examples {

namespace st = shardtensor;

namespace {

using Flags = std::map<std::string, absl::CommandLineFlag*>;

// Returns the flags that `files` define. Abseil's own parser is not used, because it would accept
// the flags of every subcommand, and would print and exit on every rank.
Flags flags_of(const std::vector<const char*>& files) {
  Flags flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    std::string spelling = "--" + std::string(name);
    std::ranges::replace(spelling, '_', '-');
    for (const std::string_view file : files) {
      if (file.ends_with(flag->Filename())) flags[spelling] = flag;
    }
  }
  return flags;
}

// In a build without Gloo, a --backend that defaults to it leaves the choice to the mesh.
void replace_missing_backend(const Flags& flags) {
  const auto found = flags.find("--backend");
  if (found == flags.end() || st::has_backend(st::Backend::kGloo)) return;
  if (std::string reason; found->second->CurrentValue() == "gloo")
    found->second->ParseFrom(to_string(st::kAutoBackend), &reason);
}

// No flag has been read yet, so the current values are the defaults.
void print_help(const char* usage, const Flags& flags) {
  absl::PrintF("%s\n\n", usage);
  int width = 0;
  for (const auto& [name, flag] : flags) width = std::max(width, static_cast<int>(name.size()));
  for (const auto& [name, flag] : flags) {
    const bool has_default = !flag->IsOfType<bool>() && !flag->CurrentValue().empty();
    absl::PrintF("  %-*s  %s%s\n", width, name, flag->Help(),
                 has_default ? " (default " + flag->CurrentValue() + ")" : "");
  }
}

void set_flags(const std::vector<std::string>& words, const Flags& flags,
               std::vector<std::string>* operands) {
  for (size_t next = 0; next < words.size();) {
    const std::string& word = words[next++];
    if (operands != nullptr && !word.starts_with('-')) {
      operands->push_back(word);
      continue;
    }
    const size_t equals = word.find('=');
    const auto found = flags.find(word.substr(0, equals));
    if (found == flags.end()) fail_argument("unknown option \"%s\"; see --help", word);
    const auto& [name, flag] = *found;
    std::string value = "true";
    if (equals != std::string::npos) {
      value = word.substr(equals + 1);
    } else if (!flag->IsOfType<bool>()) {
      if (next == words.size()) fail_argument("%s needs a value: %s", name, flag->Help());
      value = words[next++];
    }
    if (std::string reason; !flag->ParseFrom(value, &reason)) {
      fail_argument("%s cannot be \"%s\"; it is %s", name, value, flag->Help());
    }
  }
}

// Returns whether `World::init` has joined the ranks through MPI, and not through a folder.
bool is_joined_by_mpi() {
  const auto is_set = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0';
  };
  return !is_set("SHARDTENSOR_RENDEZVOUS") || (is_set("OMPI_COMM_WORLD_RANK") && !is_set("RANK"));
}

}  // namespace

int run_program(WorldKind kind, int argc, char** argv, const char* usage,
                const std::function<void(st::World&)>& body,
                const std::vector<const char*>& flag_files, std::vector<std::string>* operands) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const Flags flags = flags_of(flag_files);
  replace_missing_backend(flags);
  // Under mpirun all ranks print to one terminal, so only rank 0 reports an error that all share.
  bool repeats_rank_0 = false;
  try {
    st::World world = kind == WorldKind::kAlone ? st::World::alone() : st::World::init(argc, argv);
    repeats_rank_0 = world.rank() != 0 && is_joined_by_mpi();
    if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") != 0) {
      if (world.rank() == 0) print_help(usage, flags);
      return 0;
    }
    set_flags(words, flags, operands);
    body(world);
    return 0;
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const st::Error*>(&error);
    const bool is_on_all_ranks =
        ours != nullptr &&
        (ours->code() == st::ErrorCode::kInvalidArgument || ours->code() == st::ErrorCode::kIo ||
         ours->code() == st::ErrorCode::kUnavailable);
    if (!repeats_rank_0 || !is_on_all_ranks) absl::FPrintF(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace examples
