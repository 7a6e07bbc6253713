#include "shardtensor/io/series/vtk_collection.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardtensor/io/series/vtk_xml.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kPvdDeclaration = R"(<?xml version="1.0"?>)";
constexpr const char* kPvdStart = R"(<VTKFile type="Collection" version="0.1"><Collection>)";
constexpr const char* kPvdEnd = "</Collection></VTKFile>";
constexpr int64_t kPvdStartSlots = 2;
constexpr int64_t kLeastSpareSlots = 32;
// A step's line has at most this many bytes besides the name of the folder.
constexpr size_t kMostPvdLineBytes = 80;

}  // namespace

VtkCollection::VtkCollection(const std::string& folder, std::string summary_name)
    : escaped_folder_(xml_escaped(folder)),
      summary_name_(std::move(summary_name)),
      slot_bytes_(static_cast<int64_t>(std::bit_ceil(escaped_folder_.size() + kMostPvdLineBytes))) {
}

std::string VtkCollection::step_name(int64_t step) { return absl::StrFormat("%06d", step); }

std::string VtkCollection::padded(std::string line) const {
  line.resize(slot_bytes_ - 1, ' ');
  return line + '\n';
}

std::string VtkCollection::slot(int64_t step, double time) const {
  return padded(absl::StrFormat(R"(<DataSet timestep="%.17g" file="%s/%s/%s"/>)", time,
                                escaped_folder_, step_name(step), summary_name_));
}

int64_t VtkCollection::offset_of(int64_t step) const {
  return (kPvdStartSlots + step) * slot_bytes_;
}

std::string VtkCollection::format(std::span<const double> times) const {
  const int64_t steps = std::ssize(times);
  std::string text = padded(kPvdDeclaration) + padded(kPvdStart);
  for (int64_t step = 0; step < steps; ++step) text += slot(step, times[step]);
  const std::string blank = padded("");
  for (int64_t spare = std::max(steps, kLeastSpareSlots); spare > 0; --spare) text += blank;
  return text + padded(kPvdEnd);
}

std::optional<std::vector<double>> VtkCollection::parse(const ByteSource& file) const {
  constexpr int64_t kSlotsPerRead = 512;
  const int64_t slots = file.size() / slot_bytes_;
  if (file.size() % slot_bytes_ != 0 || slots <= kPvdStartSlots ||
      slots > 2 * kMaxSteps + kPvdStartSlots + 1)
    return std::nullopt;
  std::vector<double> times;
  std::string block;
  for (int64_t index = 0; index < slots; ++index) {
    if (index % kSlotsPerRead == 0) {
      block.resize(std::min(kSlotsPerRead, slots - index) * slot_bytes_);
      file.read(index * slot_bytes_, std::as_writable_bytes(std::span(block)));
    }
    const std::string line = block.substr(index % kSlotsPerRead * slot_bytes_, slot_bytes_);
    std::string expected = padded(index == 0           ? kPvdDeclaration
                                  : index == 1         ? kPvdStart
                                  : index == slots - 1 ? kPvdEnd
                                                       : "");
    if (line != expected && index == kPvdStartSlots + std::ssize(times) && index < slots - 1) {
      const size_t start = line.find('"') + 1;
      double time = 0;
      if (!absl::SimpleAtod(line.substr(start, line.find('"', start) - start), &time) ||
          !std::isfinite(time) || (!times.empty() && time <= times.back()))
        return std::nullopt;
      expected = slot(std::ssize(times), time);
      times.push_back(time);
    }
    if (line != expected) return std::nullopt;
  }
  return times;
}

}  // namespace shardtensor::internal
