#include "shardtensor/nn/value_tree.h"

#include <cstring>

namespace shardtensor::internal {
namespace {

using nn::Value;
using ValueKind = Value::Kind;

void append_count(std::string& bytes, size_t count) {
  bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
}

void append_text(std::string& bytes, std::string_view text) {
  append_count(bytes, text.size());
  bytes += text;
}

class Decoder {
 public:
  Decoder(std::string_view bytes, absl::FunctionRef<Value()> next_tensor)
      : rest_(bytes), next_tensor_(next_tensor) {}

  Value value() {
    const auto kind = static_cast<ValueKind>(count());
    if (kind == ValueKind::kNone) return {};
    if (kind == ValueKind::kText) return text();
    if (kind == ValueKind::kNumber) {
      const auto dtype = static_cast<DType>(count());
      return Scalar(dtype, text().data());
    }
    if (kind == ValueKind::kList) {
      nn::List list(count());
      for (Value& entry : list) entry = value();
      return list;
    }
    if (kind != ValueKind::kMap) return next_tensor_();
    nn::Map map;
    for (size_t left = count(); left > 0; --left) {
      Value& entry = map[text()];
      entry = value();
    }
    return map;
  }

 private:
  size_t count() {
    size_t number = 0;
    std::memcpy(&number, rest_.data(), sizeof number);
    rest_.remove_prefix(sizeof number);
    return number;
  }

  std::string text() {
    const size_t length = count();
    std::string taken(rest_.substr(0, length));
    rest_.remove_prefix(length);
    return taken;
  }

  std::string_view rest_;
  absl::FunctionRef<Value()> next_tensor_;
};

}  // namespace

Value map_tensors(const Value& value, TensorMapper fn) {
  const auto mapped = [&](const Value& entry) {
    return map_tensors(value.is_unsplit() ? entry.unsplit() : entry, fn);
  };
  if (value.kind() == ValueKind::kList) {
    nn::List list = value.list();
    for (Value& entry : list) entry = mapped(entry);
    return list;
  }
  if (value.kind() == ValueKind::kMap) {
    nn::Map map = value.map();
    for (auto& [key, entry] : map) entry = mapped(entry);
    return map;
  }
  return value.kind() == ValueKind::kPlain || value.kind() == ValueKind::kTensor ? fn(value)
                                                                                 : value;
}

nn::Arguments map_tensors(const nn::Arguments& arguments, TensorMapper fn) {
  return {map_tensors(Value(arguments.positional), fn).list(),
          map_tensors(Value(arguments.named), fn).map()};
}

std::vector<Tensor> plain_tensors_in(const Value& value) {
  std::vector<Tensor> tensors;
  map_tensors(value, [&](const Value& tensor) {
    if (tensor.kind() == ValueKind::kPlain) tensors.push_back(tensor.plain());
    return tensor;
  });
  return tensors;
}

std::string encode(const Value& value) {
  std::string bytes;
  append_count(bytes, static_cast<size_t>(value.kind()));
  if (value.kind() == ValueKind::kText) {
    append_text(bytes, value.text());
  } else if (value.kind() == ValueKind::kNumber) {
    const Scalar& number = value.scalar();
    append_count(bytes, static_cast<size_t>(number.dtype()));
    append_text(bytes, std::string_view(reinterpret_cast<const char*>(number.data()),
                                        item_size(number.dtype())));
  } else if (value.kind() == ValueKind::kList) {
    append_count(bytes, value.list().size());
    for (const Value& entry : value.list()) bytes += encode(entry);
  } else if (value.kind() == ValueKind::kMap) {
    append_count(bytes, value.map().size());
    for (const auto& [key, entry] : value.map()) {
      append_text(bytes, key);
      bytes += encode(entry);
    }
  }
  return bytes;
}

Value decode(std::string_view bytes, absl::FunctionRef<Value()> next_tensor) {
  return Decoder(bytes, next_tensor).value();
}

}  // namespace shardtensor::internal
