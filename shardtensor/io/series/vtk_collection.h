#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// The text of a .pvd file, which lists the time and the summary file of each step.
///
/// It consists of *slots*, which are lines of one length: two for the start, one for each step,
/// spare blank ones, and one for the end. A step is added by filling a spare slot. The length is a
/// power of two, so that this write lies within one page, which a kill cannot tear. It needs no new
/// space either.
class VtkCollection {
 public:
  static constexpr int64_t kMaxSteps = 1 << 20;

  /// The summary of step N is `folder`/N/`summary_name`, relative to the collection.
  VtkCollection(const std::string& folder, std::string summary_name);

  /// Returns the name of a step's own folder.
  static std::string step_name(int64_t step);

  /// Returns a whole file, with spare slots for as many steps again.
  std::string format(std::span<const double> times) const;
  /// Returns the times in a file, or nothing unless `format` and `slot` have made it.
  std::optional<std::vector<double>> parse(const ByteSource& file) const;

  std::string slot(int64_t step, double time) const;
  int64_t offset_of(int64_t step) const;
  /// Returns whether a file of so many bytes has a slot for `step`.
  bool has_slot(int64_t file_bytes, int64_t step) const { return offset_of(step + 1) < file_bytes; }

 private:
  std::string padded(std::string line) const;

  std::string escaped_folder_;
  std::string summary_name_;
  int64_t slot_bytes_;
};

}  // namespace shardtensor::internal
