#pragma once

// Runs test code on several ranks. Catch's macros are not thread-safe, so that code uses EXPECT*,
// which also work on the main thread.

#include <shardtensor/shardtensor.h>

#include <functional>
#include <initializer_list>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "tests/support/catch.h"
#include "tests/support/job.h"

namespace shardtensor::test {

/// The backend under test.
Backend backend();
inline MeshOptions on_backend() { return {.backend = backend()}; }

/// Whether ranks are processes, so that process-wide counters belong to one rank.
bool are_ranks_processes();

/// Runs `fn` on each number of ranks: as threads or, under mpirun, if the job has that many. On
/// the NCCL backend with no GPU, it marks the case as skipped.
void on_ranks(std::initializer_list<int> counts, const std::function<void(World&)>& fn);
void on_any_ranks(const std::function<void(World&)>& fn);

/// Describes, in failures on this thread, what is being tried.
void set_context(std::string text);

void record(bool holds, const char* file, int line, const std::string& what);

/// `fn` has to throw an `Error` whose message has all the `words`.
void record_error(const std::function<void()>& fn, std::initializer_list<std::string> words,
                  const char* file, int line);

/// What `fn` throws, if it does.
std::optional<Error> error_of(const std::function<void()>& fn);

template <typename T>
void show(std::ostream& out, const T& value) {
  out << value;
}

template <typename T>
void show(std::ostream& out, const std::vector<T>& values) {
  for (size_t i = 0; i < values.size() && i < 40; ++i) out << values[i] << ' ';
}

template <typename T>
void record_equal(const T& got, const std::type_identity_t<T>& expected, const char* text,
                  const char* file, int line) {
  if (got == expected) {
    record(true, file, line, "");
    return;
  }
  std::ostringstream out;
  out << text << " is ";
  show(out, got);
  out << ", not ";
  show(out, expected);
  record(false, file, line, out.str());
}

}  // namespace shardtensor::test

#define EXPECT(...) ::shardtensor::test::record((__VA_ARGS__), __FILE__, __LINE__, #__VA_ARGS__)
#define EXPECT_EQ(got, ...) \
  ::shardtensor::test::record_equal(got, __VA_ARGS__, #got, __FILE__, __LINE__)
#define EXPECT_ERROR(call, ...) \
  ::shardtensor::test::record_error([&] { (void)(call); }, {__VA_ARGS__}, __FILE__, __LINE__)
