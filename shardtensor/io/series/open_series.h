#pragma once

#include <unistd.h>

#include <exception>
#include <future>
#include <thread>

#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/series/series_store.h"

namespace shardtensor::internal {

/// The state behind a `SeriesWriter`, with the rules that all formats share. A step that is still
/// being written when the program calls `exit` is committed then.
class OpenSeries {
 public:
  OpenSeries(const DeviceMesh& mesh, std::string path, const SeriesOptions& options);
  OpenSeries(const OpenSeries&) = delete;
  OpenSeries& operator=(const OpenSeries&) = delete;
  /// Abandons the step in the background, if there is one, without communicating.
  ~OpenSeries();

  void append(double time, const std::vector<NamedArray>& fields);
  void wait();
  const std::vector<double>& times() const { return times_; }

  /// Returns whether an exception that was thrown after the series was opened is unwinding the
  /// stack.
  bool is_unwinding() const { return std::uncaught_exceptions() > exceptions_before_; }
  /// Returns whether this object is a copy in a forked child, which must leave the files alone.
  bool is_inherited() const { return getpid() != process_; }

 private:
  struct Step {
    double time;
    std::string description;
    CollectiveIo ranks;
    // This member comes last, so that the thread ends before the other members are destroyed.
    std::future<void> writing = {};
  };

  static void wait_at_exit();
  void choose_format();
  void keep_steps(SeriesStore::Contents contents);
  std::string describe_step(const std::vector<NamedArray>& fields) const;
  void check_step(const Step& step) const;
  void commit(Step& step);

  int exceptions_before_ = std::uncaught_exceptions();
  pid_t process_ = getpid();
  std::thread::id thread_ = std::this_thread::get_id();
  std::string given_path_;
  SeriesTarget target_;
  bool is_vtk_ = false;
  std::unique_ptr<SeriesStore> store_;
  std::vector<double> times_;
  std::string step_description_;
  // The files may have more than the steps of `times_` until a step has been committed, and again
  // after one has failed.
  bool needs_truncation_ = true;
  bool has_appended_ = false;
  std::unique_ptr<Step> in_background_;
};

}  // namespace shardtensor::internal
