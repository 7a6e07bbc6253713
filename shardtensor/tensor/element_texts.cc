#include "shardtensor/tensor/element_texts.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <complex>

namespace shardtensor::internal {
namespace {

// The shortest text of any double has fewer digits than this after the point.
constexpr int kMostFractionDigits = 350;

template <typename T, typename... Format>
std::string number_text(T value, Format... format) {
  std::array<char, kMostFractionDigits + 32> text;  // NOLINT(*-member-init): it is written next.
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value, format...).ptr};
}

double number_in_text(const std::string& text) {
  double value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

double rounded_to_dtype(double value, DType dtype) {
  if (dtype == DType::kFloat16) return Float16(value);
  return dtype == DType::kFloat32 ? static_cast<float>(value) : value;
}

// Returns the double with the fewest digits that rounds to the float16 `magnitude`.
double shortest_float16(double magnitude) {
  for (int digits = 0;; ++digits) {
    const std::string text = number_text(magnitude, std::chars_format::scientific, digits);
    const double nearest = number_in_text(text);
    if (rounded_to_dtype(nearest, DType::kFloat16) == magnitude) return nearest;
    // Above a power of two the values are twice as far apart as below it, so the next number up may
    // serve although the nearest does not.
    const double unit = std::pow(10.0, std::stoi(text.substr(text.find('e') + 1)) - digits);
    const double above =
        number_in_text(number_text(nearest + unit, std::chars_format::scientific, digits));
    if (rounded_to_dtype(above, DType::kFloat16) == magnitude) return above;
  }
}

// The pieces of a text such as "-12.5e+03", where `whole` has the sign.
struct DecimalParts {
  std::string whole;
  std::string fraction;
  std::string exponent;
};

DecimalParts split_decimal(const std::string& text) {
  const size_t end = std::min(text.find('e'), text.size());
  const size_t point = std::min(text.find('.'), end);
  return {text.substr(0, point), point < end ? text.substr(point + 1, end - point - 1) : "",
          end < text.size() ? text.substr(end + 1) : ""};
}

std::string right_aligned(const std::string& text, size_t width) {
  return std::string(width - std::min(width, text.size()), ' ') + text;
}

// Formats real values so that their points line up.
class FloatColumn {
 public:
  FloatColumn(std::vector<double> values, DType dtype, int precision, bool suppress_small,
              const char* plus)
      : values_(std::move(values)),
        dtype_(dtype),
        precision_(std::min(precision, kMostFractionDigits)),
        plus_(plus),
        is_scientific_(needs_exponents(suppress_small)) {
    for (const double value : values_) {
      if (!std::isfinite(value)) continue;
      const DecimalParts parts = parts_of(value, 0);
      whole_width_ = std::max(whole_width_, parts.whole.size());
      fraction_width_ = std::max(fraction_width_, parts.fraction.size());
      exponent_width_ = std::max(exponent_width_, parts.exponent.size());
    }
    const size_t from_point = 1 + fraction_width_ + (is_scientific_ ? 1 + exponent_width_ : 0);
    width_ = whole_width_ + from_point;
    for (const double value : values_) {
      if (!std::isfinite(value)) width_ = std::max(width_, name_of_nonfinite(value).size());
    }
    whole_width_ = width_ - from_point;
  }

  std::string text_at(size_t index) const {
    const double value = values_[index];
    if (!std::isfinite(value)) return right_aligned(name_of_nonfinite(value), width_);
    DecimalParts parts = parts_of(value, is_scientific_ ? fraction_width_ : 0);
    parts.fraction.resize(fraction_width_, is_scientific_ ? '0' : ' ');
    std::string text = right_aligned(parts.whole, whole_width_) + '.' + parts.fraction;
    if (!is_scientific_) return text;
    return text + 'e' + parts.exponent.insert(1, exponent_width_ - parts.exponent.size(), '0');
  }

 private:
  // NumPy makes these comparisons in the values' own dtype.
  bool needs_exponents(bool suppress_small) const {
    double least = HUGE_VAL;
    double most = 0;
    for (const double value : values_) {
      if (!std::isfinite(value) || value == 0) continue;
      least = std::min(least, std::abs(value));
      most = std::max(most, std::abs(value));
    }
    if (most >= (dtype_ == DType::kFloat16 ? 1e3 : dtype_ == DType::kFloat32 ? 1e6 : 1e8))
      return true;
    return !suppress_small && (least < rounded_to_dtype(1e-4, dtype_) ||
                               rounded_to_dtype(std::min(most / least, 1e4), dtype_) > 1e3);
  }

  std::string name_of_nonfinite(double value) const {
    return (value < 0 ? "-" : plus_) + std::string(std::isnan(value) ? "nan" : "inf");
  }

  // Gives the fewest digits that identify the value. If those are more than the precision, or fewer
  // than `min_digits`, the exact value is rounded instead.
  DecimalParts parts_of(double value, size_t min_digits) const {
    const std::chars_format notation =
        is_scientific_ ? std::chars_format::scientific : std::chars_format::fixed;
    const double magnitude = std::abs(value);
    DecimalParts parts = split_decimal(
        dtype_ == DType::kFloat32
            ? number_text(static_cast<float>(magnitude), notation)
            : number_text(dtype_ == DType::kFloat16 ? shortest_float16(magnitude) : magnitude,
                          notation));
    const size_t most = min_digits > 0 ? min_digits : precision_;
    const size_t digits = std::clamp(parts.fraction.size(), min_digits, most);
    if (digits != parts.fraction.size())
      parts = split_decimal(number_text(magnitude, notation, static_cast<int>(digits)));
    parts.fraction.erase(parts.fraction.find_last_not_of('0') + 1);
    parts.whole.insert(0, std::signbit(value) ? "-" : plus_);
    return parts;
  }

  std::vector<double> values_;
  DType dtype_;
  int precision_;
  // This goes in front of a value that is not negative.
  const char* plus_;
  bool is_scientific_;
  size_t whole_width_ = 0;
  size_t fraction_width_ = 0;
  size_t exponent_width_ = 0;
  size_t width_ = 0;
};

std::vector<std::string> inexact_texts(const Tensor& values, int precision, bool suppress_small) {
  const DType dtype =
      values.dtype() == DType::kBFloat16 ? DType::kFloat32 : real_dtype(values.dtype());
  std::vector<double> reals;
  std::vector<double> imaginaries;
  for (const std::complex<double> value :
       values.astype(DType::kComplex128).to_vector<std::complex<double>>()) {
    reals.push_back(value.real());
    if (is_complex(values.dtype())) imaginaries.push_back(value.imag());
  }
  const FloatColumn real(std::move(reals), dtype, precision, suppress_small, "");
  const FloatColumn imaginary(std::move(imaginaries), dtype, precision, suppress_small, "+");
  std::vector<std::string> texts(values.numel());
  for (size_t index = 0; index < texts.size(); ++index) {
    texts[index] = real.text_at(index);
    if (!is_complex(values.dtype())) continue;
    texts[index] += imaginary.text_at(index);
    texts[index].insert(texts[index].find_last_not_of(' ') + 1, "j");
  }
  return texts;
}

template <typename T>
std::vector<std::string> integer_texts(const Tensor& values) {
  std::vector<std::string> texts;
  size_t width = 0;
  for (const T value : values.astype(dtype_of<T>()).template to_vector<T>())
    width = std::max(width, texts.emplace_back(std::to_string(value)).size());
  for (std::string& text : texts) text = right_aligned(text, width);
  return texts;
}

}  // namespace

std::vector<std::string> element_texts(const Tensor& values, int precision, bool suppress_small) {
  if (is_inexact(values.dtype())) return inexact_texts(values, precision, suppress_small);
  if (values.dtype() == DType::kUInt64) return integer_texts<uint64_t>(values);
  if (values.dtype() != DType::kBool) return integer_texts<int64_t>(values);
  std::vector<std::string> texts;
  for (const bool value : values.to_vector<bool>())
    texts.emplace_back(!value ? "False" : values.ndim() == 0 ? "True" : " True");
  return texts;
}

}  // namespace shardtensor::internal
