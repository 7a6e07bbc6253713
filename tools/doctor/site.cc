#include "tools/doctor/site.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>

#include "shardtensor/base/error.h"
#include "shardtensor/base/gpu/driver.h"
#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/affinity.h"
#include "shardtensor/base/version.h"
#include "shardtensor/build_options.h"
#include "shardtensor/collectives/bootstrap/host.h"
#include "shardtensor/collectives/bootstrap/interfaces.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/transports/mpi/runtime.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/kernels/cpu/line_fft.h"
#include "shardtensor/kernels/cpu/openblas.h"

#if SHARDTENSOR_WITH_GLOO
#include <gloo/config.h>
#endif
#if SHARDTENSOR_WITH_NETCDF
#include "shardtensor/io/formats/netcdf_library.h"
#endif

namespace shardtensor::tools {
namespace {

// Formats ranks as ranges, as in "0-3, 8".
std::string runs_text(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(absl::StrCat(ranks[first], first == last ? "" : absl::StrCat("-", ranks[last])));
  }
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(runs, ", "));
}

// Groups the ranks that gave the same text. The groups are in the order of their first ranks.
std::vector<std::vector<int>> group_alike(const std::vector<std::string>& texts) {
  std::map<std::string, size_t> places;
  std::vector<std::vector<int>> groups;
  for (int rank = 0; rank < std::ssize(texts); ++rank) {
    const auto [place, is_new] = places.emplace(texts[rank], groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(rank);
  }
  return groups;
}

std::string versions() {
  std::string text = absl::StrFormat("shardtensor %s", version());
#if SHARDTENSOR_WITH_GLOO
  absl::StrAppendFormat(&text, ", Gloo %d.%d.%d", GLOO_VERSION_MAJOR, GLOO_VERSION_MINOR,
                        GLOO_VERSION_PATCH);
#endif
  return absl::StrCat(text, ", compiler ", __VERSION__);
}

std::string parts_left_out() {
  std::vector<std::string> parts;
  for (const internal::BuildOption& option : internal::build_options()) {
    if (!option.is_on) parts.push_back(absl::StrCat(option.name, " (", option.provides, ")"));
  }
  // These libraries are loaded at their first use, so a host may turn out to lack them.
  const auto try_loading = [&](internal::OptionalPart part, const char* name, bool (*can_use)(),
                               const char* reason) {
    try {
      if (has_part(part) && !can_use())
        parts.push_back(absl::StrCat(name, ", which is built in but ", reason));
    } catch (const Error& error) {
      parts.push_back(absl::StrCat(name, ", which is built in but fails: ", error.what()));
    }
  };
  try_loading(internal::OptionalPart::kFftw, "FFTW", internal::cpu::can_use_fftw,
              "cannot be loaded with dlmopen");
  try_loading(internal::OptionalPart::kOpenblas, "OpenBLAS", internal::cpu::can_use_openblas,
              "meets a BLAS with 64-bit integers");
#if SHARDTENSOR_WITH_NETCDF
  try_loading(internal::OptionalPart::kNetcdf, "NetCDF", internal::can_use_libnetcdf,
              "cannot load libnetcdf");
#endif
  return parts.empty() ? "nothing" : absl::StrJoin(parts, "\n          ");
}

std::string settings() {
  std::vector<std::string> set;
  for (const char* name :
       {"SHARDTENSOR_TIMEOUT", "SHARDTENSOR_TRACE", "SHARDTENSOR_CHECK", "SHARDTENSOR_RENDEZVOUS",
        "SHARDTENSOR_SAME_HOST", "GLOO_SOCKET_IFNAME"}) {
    if (const char* value = std::getenv(name)) set.push_back(absl::StrCat(name, "=", value));
  }
  return set.empty() ? "the defaults" : absl::StrJoin(set, " ");
}

std::string processor() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) {
      return line.substr(line.find(": ") + 2) + ", ";
    }
  }
  return "";
}

// Returns a line that gives this rank's limits, if it has any.
std::string limits() {
  std::vector<std::string> found;
  const auto add_bytes = [&](const char* what, int64_t bytes) {
    if (bytes != internal::kNoLimit) found.push_back(absl::StrCat(bytes >> 20, " MiB of ", what));
  };
  add_bytes("addresses", internal::address_limit());
  add_bytes("memory in its control group", internal::MemoryGroups().share_of_limit());
  for (const internal::ControlGroup& group : internal::ControlGroup::of_process("cpu")) {
    if (const std::optional<double> cores = group.cpu_quota())
      found.push_back(absl::StrFormat("a CPU quota of %g cores", *cores));
  }
  return found.empty() ? "" : absl::StrCat("  limits      ", absl::StrJoin(found, ", "), "\n");
}

std::string hardware() {
  const cpu_set_t allowed = internal::cores_of_rank();
  const double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return absl::StrFormat(
      "  interfaces  %s\n%s  devices     cpu (%s%d cores, of which its first rank may use %d, %.1f "
      "GiB)\n",
      to_string(internal::interfaces()), limits(), processor(), sysconf(_SC_NPROCESSORS_ONLN),
      CPU_COUNT(&allowed), bytes / (1 << 30));
}

// Returns the number of GPUs, with a line for each, or with one line that says why there is none.
std::pair<int, std::string> gpus() try {
  internal::cuda::Driver& driver = internal::cuda::driver();
  const int count = driver.device_count();
  std::string lines;
  for (int index = 0; index < count; ++index) {
    absl::StrAppendFormat(&lines, "%14scuda:%d (%s)\n", "", index,
                          driver.describe(Device::cuda(index)));
  }
  return {count, absl::StrFormat("%s%14s%s\n", lines, "", driver.versions())};
} catch (const Error& error) {
  return {0, absl::StrFormat("%14sno GPU: %s\n", "", error.what())};
}

}  // namespace

Site describe_site(const World& world, bool looks_for_gpus) {
  const internal::Gather gather = internal::gather_on(world.state().control(), "doctor");
  Site site = {group_alike(gather(internal::host_identity())), ""};
  // Each title gets one line if the ranks are alike, as they should be.
  for (const auto& [title, own] : {std::pair("versions", versions()),
                                   {"mpi", internal::loaded_mpi()},
                                   {"left out", parts_left_out()},
                                   {"settings", settings()}}) {
    const std::vector<std::string> texts = gather(own);
    const std::vector<std::vector<int>> groups = group_alike(texts);
    for (const std::vector<int>& ranks : groups) {
      absl::StrAppendFormat(&site.description, "%s: %s%s\n", title, texts[ranks.front()],
                            groups.size() == 1 ? "" : " (" + runs_text(ranks) + " only)");
    }
  }
  absl::StrAppendFormat(&site.description, "job: %d rank%s on %d host%s\n", world.size(),
                        world.size() == 1 ? "" : "s", site.hosts.size(),
                        site.hosts.size() == 1 ? "" : "s");
  const std::vector<std::string> names = gather(internal::host_name());
  const auto [gpu_count, gpu_lines] = looks_for_gpus ? gpus() : std::pair<int, std::string>();
  const std::vector<int> gpu_counts =
      internal::gather_values(world.state().control(), "doctor", gpu_count);
  const std::vector<std::string> details = gather(hardware() + gpu_lines);
  for (const std::vector<int>& ranks : site.hosts) {
    absl::StrAppendFormat(&site.description, "\nhost %s: %s\n%s", names[ranks.front()],
                          runs_text(ranks), details[ranks.front()]);
    site.has_a_gpu_per_rank &= gpu_counts[ranks.front()] >= std::ssize(ranks);
  }
  return site;
}

}  // namespace shardtensor::tools
