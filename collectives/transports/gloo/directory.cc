// Rank 0 makes a folder with a random name, and writes that name in a pointer file. Each other rank
// reads the pointer file and leaves a random token in the folder. The folder may be that of an
// earlier job, so a rank trusts it only once rank 0 has listed its token there. The ranks then use
// the folder as a Gloo file store.

#include "shardtensor/collectives/transports/gloo/directory.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/file.h"
#include "shardtensor/build_options.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/transports/gloo/connect.h"
#include "shardtensor/collectives/transports/gloo/gloo_transport.h"

// This comes last, since newer Gloo headers use the types of <cstdint> without including it.
#if SHARDTENSOR_WITH_GLOO
#include <gloo/rendezvous/file_store.h>
#endif

namespace shardtensor::internal {
namespace {

constexpr const char* kDirectoryVariable = "SHARDTENSOR_RENDEZVOUS";

int number_in(const char* name) {
  int number = 0;
  if (!absl::SimpleAtoi(environment_variable(name), &number)) {
    fail_argument(
        "World: %s is %s; with %s set, it has to be a whole number", name,
        environment_variable(name).empty() ? "not set" : '"' + environment_variable(name) + '"',
        kDirectoryVariable);
  }
  return number;
}

}  // namespace

std::optional<RendezvousOptions> rendezvous_from_environment(const std::optional<Launch>& launch,
                                                             bool has_mpi) {
  const std::string directory = environment_variable(kDirectoryVariable);
  if (directory.empty()) return {};
  if (environment_variable("RANK").empty() && environment_variable("WORLD_SIZE").empty()) {
    const bool is_own_mpirun = launch && launch->protocol == Launch::Protocol::kOpenMpi;
    if (launch && launch->count && !is_own_mpirun)
      return RendezvousOptions{directory, launch->task, *launch->count};
    if (has_mpi) return {};
  }
  return RendezvousOptions{directory, number_in("RANK"), number_in("WORLD_SIZE")};
}

void require_no_other_ranks() {
  const std::string size = environment_variable("WORLD_SIZE");
  if (environment_variable("RANK").empty() || size.empty() || size == "1") return;
  fail_argument(
      "World: RANK and WORLD_SIZE are set, but %s is not; set it to a directory that all %s ranks "
      "share",
      kDirectoryVariable, size);
}

#if SHARDTENSOR_WITH_GLOO

namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr const char* kOperation = "World";
constexpr size_t kTokenLength = 16;
constexpr size_t kMostRanksNamed = 16;

std::string random_token() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

// Returns an empty string if there is no such file.
std::string read_text(const fs::path& path) {
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  return text;
}

void write_text(const fs::path& path, const std::string& text) {
  OutputFile file(kOperation, path);
  file.write(text.data(), std::ssize(text));
  file.commit();
}

class Rendezvous {
 public:
  explicit Rendezvous(const RendezvousOptions& options)
      : options_(options),
        // The name includes the Slurm step, so that several steps can share a directory.
        pointer_file_(fs::path(options.directory) /
                      absl::StrCat("shardtensor.", environment_variable("SLURM_JOB_ID"), ".",
                                   environment_variable("SLURM_STEP_ID"), ".job")) {
    std::error_code error;
    fs::create_directories(options.directory, error);
    if (error || access(options.directory.c_str(), W_OK) != 0) {
      fail(ErrorCode::kIo,
           "World: cannot write in \"%s\": %s; choose a directory that every rank can write",
           options.directory, error ? error.message() : "permission denied");
    }
    options.rank == 0 ? admit_ranks() : join();
  }

  Seconds timeout() const { return timeout_; }

  std::vector<std::string> gather(std::string_view text, bool reads = true) {
    ++round_;
    const auto key = [&](int rank) { return absl::StrCat(round_, "/", rank); };
    // Gloo cannot store an empty value.
    std::vector<char> value(text.begin(), text.end());
    value.push_back('\n');
    std::vector<std::string> texts;
    try {
      if (!store_) store_.emplace(folder_);
      store_->set(key(options_.rank), value);
      for (int rank = 0; reads && rank < options_.size; ++rank) {
        store_->wait({key(rank)}, std::chrono::ceil<std::chrono::milliseconds>(
                                      std::min<Seconds>(timeout_, std::chrono::years(1))));
        value = store_->get(key(rank));
        texts.emplace_back(value.begin(), value.end() - 1);
      }
    } catch (const std::exception& error) {
      fail(ErrorCode::kTransport,
           "World: rank %d lost rank %d while they connected through \"%s\" (%s); check that it "
           "is running and that the directory has room",
           options_.rank, texts.size(), options_.directory, error.what());
    }
    return texts;
  }

  // Rank 0 removes the files once no other rank needs them.
  void leave() {
    gather("", /*reads=*/options_.rank == 0);
    if (options_.rank != 0) return;
    std::error_code ignored;
    fs::remove(pointer_file_, ignored);
    fs::remove_all(folder_, ignored);
  }

 private:
  fs::path folder_for(const std::string& token) const {
    return pointer_file_.string() + "-" + token;
  }

  // Returns the folder that the pointer file names, or an empty path if that file is missing or is
  // not one of ours.
  fs::path named_folder() const {
    const std::string token = read_text(pointer_file_);
    const bool is_token =
        token.size() == kTokenLength && std::ranges::all_of(token, absl::ascii_isxdigit);
    return is_token ? folder_for(token) : fs::path();
  }

  std::string own_entry() const { return absl::StrCat(token_, " ", options_.size); }

  // Sleeps briefly. Returns false once the time is up.
  bool pause() const {
    const Seconds waited = Clock::now() - began_;
    std::this_thread::sleep_for(std::clamp<Seconds>(waited / 10, Seconds(0.002), Seconds(0.2)));
    return waited < timeout_;
  }

  void admit_ranks() {
    std::error_code ignored;
    if (const fs::path stale = named_folder(); !stale.empty()) fs::remove_all(stale, ignored);
    folder_ = folder_for(token_);
    fs::create_directory(folder_, ignored);
    write_text(pointer_file_, token_);

    std::vector<int> missing(options_.size - 1);
    std::iota(missing.begin(), missing.end(), 1);
    std::string tokens;
    std::optional<Error> error;
    const auto has_come = [&](int rank) {
      const std::string entry = read_text(folder_ / absl::StrCat("rank-", rank));
      if (entry.size() <= kTokenLength) return false;
      tokens += entry.substr(0, kTokenLength);
      if (entry.substr(kTokenLength) != own_entry().substr(kTokenLength)) {
        error.emplace(ErrorCode::kMismatch,
                      absl::StrFormat("World: rank 0 is one of %d ranks and rank %d one of%s; give "
                                      "every rank the same WORLD_SIZE",
                                      options_.size, rank, entry.substr(kTokenLength)));
      }
      return true;
    };
    do {
      std::erase_if(missing, has_come);
    } while (!missing.empty() && pause());
    if (!missing.empty() && !error) error = overdue(missing);
    write_text(
        folder_ / "verdict",
        absl::StrCat(tokens, "\n",
                     error ? absl::StrCat(static_cast<int>(error->code()), error->what()) : ""));
    if (error) throw Error(*error);
  }

  void join() {
    std::string verdict;
    do {
      if (const fs::path folder = named_folder(); folder != folder_ && !folder.empty()) {
        // A folder that cannot be written is an earlier job's, and is being removed.
        if (!error_from(
                [&] { write_text(folder / absl::StrCat("rank-", options_.rank), own_entry()); })) {
          folder_ = folder;
        }
      }
      verdict = folder_.empty() ? "" : read_text(folder_ / "verdict");
      const size_t end_of_tokens = verdict.find('\n');
      if (verdict.find(token_) >= end_of_tokens) continue;
      const std::string error = verdict.substr(end_of_tokens + 1);
      if (error.empty()) return;
      throw Error(static_cast<ErrorCode>(error[0] - '0'), error.substr(1));
    } while (pause());
    throw overdue(folder_.empty() || !verdict.empty() ? std::vector{0} : absent_ranks());
  }

  // Returns the ranks that have not arrived, as far as a rank other than 0 can tell.
  std::vector<int> absent_ranks() const {
    std::vector<int> absent;
    for (int rank = 1; rank < options_.size; ++rank) {
      const bool has_come = !read_text(folder_ / absl::StrCat("rank-", rank)).empty();
      if (!has_come && rank != options_.rank) absent.push_back(rank);
    }
    return absent.empty() ? std::vector{0} : absent;
  }

  Error overdue(std::vector<int> missing) const {
    const size_t count = missing.size();
    missing.resize(std::min(count, kMostRanksNamed));
    return {ErrorCode::kTimeout,
            absl::StrFormat("World: rank %d timed out after %g s waiting for rank %s%s in \"%s\"; "
                            "start each of the %d ranks once, with a directory that they share and "
                            "no other running job uses",
                            options_.rank, timeout_.count(), absl::StrJoin(missing, ", "),
                            count > missing.size() ? " and others" : "", options_.directory,
                            options_.size)};
  }

  RendezvousOptions options_;
  fs::path pointer_file_;
  fs::path folder_;
  std::string token_ = random_token();
  Seconds timeout_ = effective_timeout(kDefaultTimeout);
  Clock::time_point began_ = Clock::now();
  std::optional<gloo::rendezvous::FileStore> store_;
  int round_ = 0;
};

}  // namespace

Bootstrap join_directory_job(const RendezvousOptions& options) {
  Rendezvous rendezvous(options);
  const RanksToConnect ranks = {kOperation, options.rank, options.size,
                                [&](std::string_view text) { return rendezvous.gather(text); }};
  Bootstrap bootstrap = {options.rank,
                         options.size,
                         make_gloo_transport(connect_gloo(ranks, rendezvous.timeout())),
                         {},
                         {}};
  rendezvous.leave();
  return bootstrap;
}

#else

Bootstrap join_directory_job(const RendezvousOptions& /*options*/) {
  fail_missing_part("World", OptionalPart::kGloo);
}

#endif

}  // namespace shardtensor::internal
