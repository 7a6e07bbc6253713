#pragma once

#include "shardtensor/io/background_work.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/series/series_store.h"

namespace shardtensor::internal {

/// The state behind a `SeriesWriter`, with the rules that all formats share.
class OpenSeries final : public BackgroundWork {
 public:
  OpenSeries(const DeviceMesh& mesh, std::string path, const SeriesOptions& options);
  /// Abandons the step in the background, if there is one, without communicating.
  ~OpenSeries() override;

  void append(double time, const std::vector<NamedArray>& fields);
  void finish() override;
  const std::vector<double>& times() const { return times_; }

 private:
  struct Step {
    double time;
    std::string description;
    CollectiveIo ranks;
    // This member comes last, so that the thread ends before the other members are destroyed.
    std::future<void> writing = {};
  };

  void choose_format();
  void keep_steps(SeriesStore::Contents contents);
  std::string describe_step(const std::vector<NamedArray>& fields) const;
  void check_step(const Step& step) const;
  void commit(Step& step);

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
