#pragma once

#include <utility>

namespace shardtensor::internal {

/// While a `ScopedValue` lives, a variable has another value.
template <typename T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), before_(variable) {
    variable = std::move(value);
  }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

}  // namespace shardtensor::internal
