// Rank 0 makes a folder with a random name and writes that name in a signpost file. The others
// follow the signpost and leave a random word each. It may be that of an earlier job, so they trust
// the folder only once rank 0 has listed their word in it, and then use it as a Gloo file store.

#include "shardtensor/collectives/transports/gloo/directory.h"

// Newer Gloo headers use these types without including them.
#include <cstdint>
//
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <gloo/rendezvous/file_store.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/transports/gloo/connect.h"
#include "shardtensor/collectives/transports/gloo/gloo_transport.h"

namespace shardtensor::internal {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr const char* kOperation = "World";
constexpr const char* kDirectoryVariable = "SHARDTENSOR_RENDEZVOUS";
constexpr size_t kWordLength = 16;
constexpr size_t kMostRanksNamed = 16;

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

std::string random_word() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

// Empty if there is no such file.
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
  explicit Rendezvous(const Invitation& invitation)
      : invitation_(invitation),
        // The steps of Slurm jobs can share a directory.
        signpost_(fs::path(invitation.directory) /
                  absl::StrCat("shardtensor.", environment_variable("SLURM_JOB_ID"), ".",
                               environment_variable("SLURM_STEP_ID"), ".job")) {
    std::error_code error;
    fs::create_directories(invitation.directory, error);
    if (error || access(invitation.directory.c_str(), W_OK) != 0) {
      fail(ErrorCode::kIo,
           "World: cannot write in \"%s\": %s; choose a directory that every rank can write",
           invitation.directory, error ? error.message() : "permission denied");
    }
    invitation.rank == 0 ? welcome() : join();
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
      store_->set(key(invitation_.rank), value);
      for (int rank = 0; reads && rank < invitation_.size; ++rank) {
        store_->wait({key(rank)}, std::chrono::ceil<std::chrono::milliseconds>(
                                      std::min<Seconds>(timeout_, std::chrono::years(1))));
        value = store_->get(key(rank));
        texts.emplace_back(value.begin(), value.end() - 1);
      }
    } catch (const std::exception& error) {
      fail(ErrorCode::kTransport,
           "World: rank %d lost rank %d while they connected through \"%s\" (%s); check that it "
           "is running and that the directory has room",
           invitation_.rank, texts.size(), invitation_.directory, error.what());
    }
    return texts;
  }

  // Rank 0 removes the files once no other rank needs them.
  void leave() {
    gather("", /*reads=*/invitation_.rank == 0);
    if (invitation_.rank != 0) return;
    std::error_code ignored;
    fs::remove(signpost_, ignored);
    fs::remove_all(folder_, ignored);
  }

 private:
  fs::path folder_named(const std::string& word) const { return signpost_.string() + "-" + word; }

  // Follows the signpost. Empty if it is missing or not one of ours.
  fs::path signposted_folder() const {
    const std::string word = read_text(signpost_);
    const bool is_word =
        word.size() == kWordLength && std::ranges::all_of(word, absl::ascii_isxdigit);
    return is_word ? folder_named(word) : fs::path();
  }

  std::string own_entry() const { return absl::StrCat(word_, " ", invitation_.size); }

  // False once the time is up.
  bool pause() const {
    const Seconds waited = Clock::now() - began_;
    std::this_thread::sleep_for(std::clamp<Seconds>(waited / 10, Seconds(0.002), Seconds(0.2)));
    return waited < timeout_;
  }

  void welcome() {
    std::error_code ignored;
    if (const fs::path stale = signposted_folder(); !stale.empty()) fs::remove_all(stale, ignored);
    folder_ = folder_named(word_);
    fs::create_directory(folder_, ignored);
    write_text(signpost_, word_);

    std::vector<int> missing(invitation_.size - 1);
    std::iota(missing.begin(), missing.end(), 1);
    std::string words;
    std::optional<Error> error;
    const auto has_come = [&](int rank) {
      const std::string entry = read_text(folder_ / absl::StrCat("rank-", rank));
      if (entry.size() <= kWordLength) return false;
      words += entry.substr(0, kWordLength);
      if (entry.substr(kWordLength) != own_entry().substr(kWordLength)) {
        error.emplace(ErrorCode::kMismatch,
                      absl::StrFormat("World: rank 0 is one of %d ranks and rank %d one of%s; give "
                                      "every rank the same WORLD_SIZE",
                                      invitation_.size, rank, entry.substr(kWordLength)));
      }
      return true;
    };
    do {
      std::erase_if(missing, has_come);
    } while (!missing.empty() && pause());
    if (!missing.empty() && !error) error = overdue(missing);
    write_text(
        folder_ / "verdict",
        absl::StrCat(words, "\n",
                     error ? absl::StrCat(static_cast<int>(error->code()), error->what()) : ""));
    if (error) throw Error(*error);
  }

  void join() {
    std::string verdict;
    do {
      if (const fs::path folder = signposted_folder(); folder != folder_ && !folder.empty()) {
        // A folder that cannot be written is an earlier job's, and is being removed.
        if (!error_from([&] {
              write_text(folder / absl::StrCat("rank-", invitation_.rank), own_entry());
            })) {
          folder_ = folder;
        }
      }
      verdict = folder_.empty() ? "" : read_text(folder_ / "verdict");
      const size_t end_of_words = verdict.find('\n');
      if (verdict.find(word_) >= end_of_words) continue;
      const std::string error = verdict.substr(end_of_words + 1);
      if (error.empty()) return;
      throw Error(static_cast<ErrorCode>(error[0] - '0'), error.substr(1));
    } while (pause());
    throw overdue(folder_.empty() || !verdict.empty() ? std::vector{0} : absent_ranks());
  }

  // As far as a rank other than 0 can tell.
  std::vector<int> absent_ranks() const {
    std::vector<int> absent;
    for (int rank = 1; rank < invitation_.size; ++rank) {
      const bool has_come = !read_text(folder_ / absl::StrCat("rank-", rank)).empty();
      if (!has_come && rank != invitation_.rank) absent.push_back(rank);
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
                            invitation_.rank, timeout_.count(), absl::StrJoin(missing, ", "),
                            count > missing.size() ? " and others" : "", invitation_.directory,
                            invitation_.size)};
  }

  Invitation invitation_;
  fs::path signpost_;
  fs::path folder_;
  std::string word_ = random_word();
  Seconds timeout_ = overridden(kDefaultTimeout);
  Clock::time_point began_ = Clock::now();
  std::optional<gloo::rendezvous::FileStore> store_;
  int round_ = 0;
};

}  // namespace

std::optional<Invitation> invitation_from_environment(const std::optional<Launch>& launch,
                                                      bool has_mpi) {
  const std::string directory = environment_variable(kDirectoryVariable);
  if (directory.empty()) return {};
  if (environment_variable("RANK").empty() && environment_variable("WORLD_SIZE").empty()) {
    const bool is_own_mpirun = launch && launch->protocol == Launch::Protocol::kOpenMpi;
    if (launch && launch->count && !is_own_mpirun)
      return Invitation{directory, launch->task, *launch->count};
    if (has_mpi) return {};
  }
  return Invitation{directory, number_in("RANK"), number_in("WORLD_SIZE")};
}

void require_no_other_ranks() {
  const std::string size = environment_variable("WORLD_SIZE");
  if (environment_variable("RANK").empty() || size.empty() || size == "1") return;
  fail_argument(
      "World: RANK and WORLD_SIZE are set, but %s is not; set it to a directory that all %s ranks "
      "share",
      kDirectoryVariable, size);
}

Bootstrap meet_in_directory(const Invitation& invitation) {
  Rendezvous rendezvous(invitation);
  const Meeting meeting = {kOperation, invitation.rank, invitation.size,
                           [&](std::string_view text) { return rendezvous.gather(text); }};
  Bootstrap bootstrap = {invitation.rank,
                         invitation.size,
                         make_gloo_transport(connect_gloo(meeting, rendezvous.timeout())),
                         {}};
  rendezvous.leave();
  return bootstrap;
}

}  // namespace shardtensor::internal
