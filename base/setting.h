#pragma once

#include <utility>

namespace shardtensor::internal {

/// Gives a variable another value while it lives.
template <typename T>
class Setting {
 public:
  Setting(T& variable, T value) : variable_(variable), before_(variable) {
    variable = std::move(value);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

}  // namespace shardtensor::internal
