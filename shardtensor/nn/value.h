#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {
namespace internal {
struct ValueState;
}  // namespace internal

namespace nn {

class Value;
using List = std::vector<Value>;
using Map = std::map<std::string, Value>;

/// A `Value` is what a module takes or returns: nothing, a tensor, a number, a text, or a list or
/// map of such. It is immutable, and copies are cheap.
class Value {
 public:
  enum class Kind : uint8_t { kNone, kTensor, kPlain, kNumber, kText, kList, kMap };

  Value() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  /// An undefined `ShardTensor` counts as nothing.
  Value(ShardTensor tensor);
  Value(Tensor tensor);
  Value(Scalar number);
  template <std::convertible_to<Scalar> T>
  Value(T number) : Value(Scalar(number)) {}
  Value(std::string text);
  Value(const char* text) : Value(std::string(text)) {}
  Value(List list);
  Value(Map map);
  // NOLINTEND(google-explicit-constructor)

  Kind kind() const;

  // Each accessor throws for a value of another kind.
  const ShardTensor& tensor() const;
  const Tensor& plain() const;
  template <typename T = double>
  T number() const {
    return scalar().to<T>("Value::number");
  }
  const Scalar& scalar() const;
  const std::string& text() const;
  const List& list() const;
  const Map& map() const;
  const Value& operator[](int64_t index) const;
  const Value& operator[](const std::string& key) const;

  /// Returns the same value, marked so that `DataParallel` gives its tensors whole to every
  /// replica.
  Value unsplit() const;
  bool is_unsplit() const { return is_unsplit_; }

 private:
  std::shared_ptr<const internal::ValueState> state_;
  bool is_unsplit_ = false;
};

/// Holds the inputs of one call of a module.
struct Arguments {
  List positional = {};
  Map named = {};

  /// These throw if there is no such argument.
  const Value& operator[](int64_t index) const;
  const Value& operator[](const std::string& name) const;
};

}  // namespace nn
}  // namespace shardtensor
