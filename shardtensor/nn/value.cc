#include "shardtensor/nn/value.h"

#include <absl/strings/str_join.h>

#include <array>
#include <variant>

#include "shardtensor/base/util/fail.h"

namespace shardtensor {

struct internal::ValueState {
  /// The alternatives are in the order of `Value::Kind`.
  std::variant<std::monostate, ShardTensor, Tensor, Scalar, std::string, nn::List, nn::Map> held;
};

namespace nn {

using namespace internal;

namespace {

template <typename T>
std::shared_ptr<const ValueState> holding(T value) {
  auto state = std::make_shared<ValueState>();
  state->held.emplace<T>(std::move(value));
  return state;
}

template <Value::Kind kWanted>
const auto& held_by(const Value& value, const std::shared_ptr<const ValueState>& state) {
  constexpr std::array kNames = {"nothing", "a ShardTensor", "a Tensor", "a number",
                                 "a text",  "a list",        "a map"};
  if (value.kind() != kWanted) {
    fail_argument("Value: it is %s, and not %s", kNames[static_cast<int>(value.kind())],
                  kNames[static_cast<int>(kWanted)]);
  }
  return std::get<static_cast<int>(kWanted)>(state->held);
}

const Value& entry_of(const char* owner, const List& list, int64_t index) {
  if (index < 0 || index >= std::ssize(list))
    fail_argument("%s: there is no entry %d among %d", owner, index, list.size());
  return list[index];
}

const Value& entry_of(const char* owner, const Map& map, const std::string& key) {
  const auto found = map.find(key);
  if (found != map.end()) return found->second;
  fail_argument(
      "%s: there is no \"%s\" among the names [%s]", owner, key,
      absl::StrJoin(map, ", ", [](std::string* out, const auto& entry) { *out += entry.first; }));
}

}  // namespace

Value::Value(ShardTensor tensor)
    : state_(tensor.defined() ? holding(std::move(tensor)) : nullptr) {}
Value::Value(Tensor tensor) : state_(holding(std::move(tensor))) {}
Value::Value(Scalar number) : state_(holding(number)) {}
Value::Value(std::string text) : state_(holding(std::move(text))) {}
Value::Value(List list) : state_(holding(std::move(list))) {}
Value::Value(Map map) : state_(holding(std::move(map))) {}

Value::Kind Value::kind() const {
  return state_ != nullptr ? static_cast<Kind>(state_->held.index()) : Kind::kNone;
}

const ShardTensor& Value::tensor() const { return held_by<Kind::kTensor>(*this, state_); }
const Tensor& Value::plain() const { return held_by<Kind::kPlain>(*this, state_); }
const Scalar& Value::scalar() const { return held_by<Kind::kNumber>(*this, state_); }
const std::string& Value::text() const { return held_by<Kind::kText>(*this, state_); }
const List& Value::list() const { return held_by<Kind::kList>(*this, state_); }
const Map& Value::map() const { return held_by<Kind::kMap>(*this, state_); }

const Value& Value::operator[](int64_t index) const { return entry_of("Value", list(), index); }
const Value& Value::operator[](const std::string& key) const {
  return entry_of("Value", map(), key);
}

Value Value::unsplit() const {
  Value marked = *this;
  marked.is_unsplit_ = true;
  return marked;
}

const Value& Arguments::operator[](int64_t index) const {
  return entry_of("Arguments", positional, index);
}
const Value& Arguments::operator[](const std::string& name) const {
  return entry_of("Arguments", named, name);
}

}  // namespace nn
}  // namespace shardtensor
