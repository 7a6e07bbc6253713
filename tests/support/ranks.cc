#include "tests/support/ranks.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

#include "shardtensor/base/memory/shared_heap.h"
#include "tests/support/gpus.h"

namespace shardtensor::test {
namespace {

constexpr size_t kMostFailuresShown = 10;

std::mutex mutex;
std::vector<std::string> failures;
int64_t expectations = 0;
bool is_skipped = false;
const std::thread::id main_thread = std::this_thread::get_id();
thread_local bool is_in_rank = false;
thread_local std::string context;

const char* backend_name() { return std::getenv("SHARDTENSOR_TEST_BACKEND"); }

void run_and_report(int count, const std::function<void(World&)>& fn) {
  const auto rank_body = [&](World& world) {
    is_in_rank = true;
    context.clear();
    try {
      fn(world);
    } catch (const std::exception& error) {
      record(false, "rank", world.rank(), error.what());
    }
    is_in_rank = false;
  };
  expectations = 0;
  if (are_ranks_processes()) {
    rank_body(job());
    job().agree([] {});
  } else {
    internal::share_pool();  // So that threads take every way that processes do.
    run_ranks(count, rank_body);
  }
  CAPTURE(count, job().rank());
  for (const std::string& failure : std::exchange(failures, {})) FAIL_CHECK(failure);
  if (job().rank() == 0) CHECK(expectations > 0);
}

}  // namespace

World& job() {
  static World world = World::init();
  return world;
}

bool are_ranks_processes() {
  return std::getenv("OMPI_COMM_WORLD_RANK") != nullptr || std::getenv("PMI_RANK") != nullptr ||
         std::getenv("SHARDTENSOR_RENDEZVOUS") != nullptr;
}

Backend backend() {
  if (backend_name() != nullptr) return parse_backend(backend_name());
  return has_backend(Backend::kGloo) ? Backend::kGloo : Backend::kMpi;
}

void on_ranks(std::initializer_list<int> counts, const std::function<void(World&)>& fn) {
  if (backend() == Backend::kNccl && !has_gpu()) return;
  // Threads need a GPU each.
  const int most = backend() == Backend::kNccl ? gpu_count() : INT_MAX;
  for (const int count : counts) {
    if (are_ranks_processes() ? count == job().size() : count <= most) run_and_report(count, fn);
  }
}

void on_any_ranks(const std::function<void(World&)>& fn) { on_ranks({1, 2, 3, 4, 6, 8}, fn); }

void skip(const std::string& reason) {
  std::cout << "skipped: " << reason << '\n';
  is_skipped = true;
}

bool take_skip() { return std::exchange(is_skipped, false); }

void set_context(std::string text) { context = std::move(text); }

void record(bool holds, const char* file, int line, const std::string& what) {
  const auto message = [&] {
    return std::string(file) + ":" + std::to_string(line) + ": " + what + "\n" + context;
  };
  if (!is_in_rank) {
    // Catch is not thread-safe, so going on would corrupt its state in some runs only.
    if (std::this_thread::get_id() != main_thread) {
      std::cerr << file << ':' << line << ": start the threads that check results with on_ranks\n";
      std::abort();
    }
    INFO((holds ? "" : message()));
    CHECK(holds);
    return;
  }
  const std::lock_guard lock(mutex);
  ++expectations;
  if (!holds && failures.size() < kMostFailuresShown) failures.push_back(message());
}

std::optional<Error> error_of(const std::function<void()>& fn) {
  try {
    fn();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

void record_error(const std::function<void()>& fn, std::initializer_list<std::string> words,
                  const char* file, int line) {
  const std::optional<Error> error = error_of(fn);
  const std::string message = error ? error->what() : "nothing";
  const auto is_said = [&](const std::string& word) {
    return message.find(word) != std::string::npos;
  };
  record(error && std::ranges::all_of(words, is_said), file, line, "threw: " + message);
}

}  // namespace shardtensor::test
