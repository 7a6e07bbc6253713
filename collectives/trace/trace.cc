#include "shardtensor/collectives/trace/trace.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <tuple>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_JSON
#include <nlohmann/json.hpp>
#endif

namespace shardtensor::internal {
namespace {

constexpr std::string_view kOpening = "{\"traceEvents\": [\n";
constexpr std::string_view kClosing = "\n]}\n";

struct TraceEvent {
  const char* phase;
  const char* category;
  const char* name;
  Trace::Clock::time_point began;
  Trace::Clock::time_point ended;
  int rank;
};

#if SHARDTENSOR_WITH_JSON
double in_microseconds(Trace::Clock::duration time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

std::string json_of(const TraceEvent& event, const Trace::Arguments& arguments) {
  nlohmann::json object = {
      {"ph", event.phase},  {"cat", event.category},
      {"name", event.name}, {"ts", in_microseconds(event.began.time_since_epoch())},
      {"pid", event.rank},  {"tid", syscall(SYS_gettid)}};
  if (*event.phase == 'X') object["dur"] = in_microseconds(event.ended - event.began);
  for (const auto& argument : arguments) {
    std::visit([&](const auto& value) { object["args"][argument.first] = value; }, argument.second);
  }
  return object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}
#else
std::string json_of(const TraceEvent&, const Trace::Arguments&) {
  fail_missing_part("Trace", OptionalPart::kJson);
}
#endif

}  // namespace

std::unique_ptr<Trace> Trace::from_environment(int rank) {
  const char* folder = std::getenv("SHARDTENSOR_TRACE");
  return folder == nullptr || *folder == '\0' ? nullptr : std::make_unique<Trace>(folder, rank);
}

Trace::Trace(const std::string& folder, int rank) : rank_(rank) {
  require_part("World: SHARDTENSOR_TRACE is set", OptionalPart::kJson);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  // Earlier runs, and other worlds of this job, keep their files.
  for (int copy = 1; descriptor_ < 0 && (!error || error == std::errc::file_exists); ++copy) {
    const std::string path = absl::StrFormat("%s/rank-%d%s.json", folder, rank,
                                             copy == 1 ? "" : "." + std::to_string(copy));
    descriptor_ = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    error.assign(errno, std::generic_category());
  }
  if (descriptor_ < 0) {
    fail(ErrorCode::kIo,
         "World: cannot write a trace in \"%s\": %s; set SHARDTENSOR_TRACE to a writable folder",
         folder, error.message());
  }
  write("M", "metadata", "process_name", Clock::now(), {{"name", "rank " + std::to_string(rank)}});
}

Trace::~Trace() { close(descriptor_); }

void Trace::span(const char* category, const char* name, Clock::time_point began,
                 const Arguments& arguments) {
  write("X", category, name, began, arguments);
}

void Trace::mark(const char* category, const char* name, const Arguments& arguments) {
  write("i", category, name, Clock::now(), arguments);
}

void Trace::count(const Traffic& total) {
  write("C", "traffic", "bytes", Clock::now(),
        {{"sent", total.bytes_sent}, {"received", total.bytes_received}});
}

void Trace::write(const char* phase, const char* category, const char* name,
                  Clock::time_point began, const Arguments& arguments) {
  // A forked child would write over its parent's events.
  if (getpid() != process_) return;
  std::string text = json_of({phase, category, name, began, Clock::now(), rank_}, arguments);

  const std::lock_guard lock(mutex_);
  text.insert(0, end_of_events_ == 0 ? kOpening : ",\n").append(kClosing);
  if (pwrite(descriptor_, text.data(), text.size(), end_of_events_) == std::ssize(text)) {
    end_of_events_ += std::ssize(text) - std::ssize(kClosing);
  } else if (end_of_events_ > 0) {
    std::ignore = pwrite(descriptor_, kClosing.data(), kClosing.size(), end_of_events_);
    std::ignore = ftruncate(descriptor_, end_of_events_ + std::ssize(kClosing));
  }
}

}  // namespace shardtensor::internal
