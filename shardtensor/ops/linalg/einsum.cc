#include <algorithm>
#include <cctype>
#include <map>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/local_primitive.h"
#include "shardtensor/kernels/algebra.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/linalg/half_linear.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// The dimensions of "..." get letters that no subscript can have.
constexpr char kFirstDotLetter = 1;

bool has(std::string_view letters, char letter) {
  return letters.find(letter) != std::string_view::npos;
}

template <typename Predicate>
std::string those_of(std::string letters, Predicate is_kept) {
  std::erase_if(letters, std::not_fn(is_kept));
  return letters;
}

std::vector<int> places_in(std::string_view letters, std::string_view wanted) {
  std::vector<int> places;
  for (const char letter : wanted) places.push_back(static_cast<int>(letters.find(letter)));
  return places;
}

// A term is a tensor with a letter for each dimension.
struct Term {
  ShardTensor tensor;
  std::string letters;
};

// Reshapes a local tensor to [batch, rows, columns], each of which merges one group of letters.
Tensor as_matrices(const Tensor& part, const std::string& letters,
                   const std::array<std::string, 3>& groups) {
  Shape shape = {1, 1, 1};
  for (int group = 0; group < 3; ++group) {
    for (const int dim : places_in(letters, groups[group])) shape[group] *= part.shape()[dim];
  }
  return reshaped(part.permute(places_in(letters, groups[0] + groups[1] + groups[2])), shape);
}

ShardTensor contract(const Term& a, const Term& b, const std::string& out, bool is_rounded = false);

// This primitive multiplies two tensors, and sums over the letters that the result lacks. Each
// letter is in two of the three, or in all, and once in each. Halves give float32, so that
// the terms of a product that is split across ranks are not rounded.
class Contraction final : public LocalPrimitive {
 public:
  // `is_rounded` says that the result is only used rounded to the operands' dtype, so that its
  // gradient loses nothing in that dtype.
  Contraction(std::string a, std::string b, std::string out, bool is_rounded)
      : letters_{std::move(a), std::move(b)}, out_(std::move(out)), is_rounded_(is_rounded) {}

  uint64_t hash() const override { return hash_of("Contraction", letters_, out_); }
  uint64_t choice_key(Inputs /*inputs*/) const override { return hash(); }

  // No operand stays a pending sum: a term of 0 would turn an infinity into NaN.
  ShardingRule sharding_rule(Inputs /*inputs*/) const override {
    ShardingRule rule({letters_[0], letters_[1]}, out_);
    for (const char letter : inner()) rule.reduces(letter);
    return rule;
  }

  DType result_dtype(Inputs inputs) const override { return at_least_single(inputs[0].dtype()); }

  Tensor run_local(Parts parts, const LocalResult& result) const override {
    const std::string& a = letters_[0];
    const std::string& b = letters_[1];
    const std::string batch =
        those_of(out_, [&](char letter) { return has(a, letter) && has(b, letter); });
    const std::string rows = those_of(out_, [&](char letter) { return !has(b, letter); });
    const std::string columns = those_of(out_, [&](char letter) { return !has(a, letter); });
    const Tensor product = matrix_product(as_matrices(parts[0], a, {batch, rows, inner()}),
                                          as_matrices(parts[1], b, {batch, inner(), columns}));
    const std::string order = batch + rows + columns;
    Shape shape;
    for (const int dim : places_in(out_, order)) shape.push_back(result.shape[dim]);
    return as_dtype(contiguous(reshaped(product, shape).permute(places_in(order, out_))),
                    result.dtype);
  }

  bool saves_input(int input, WantedInputs wanted) const override { return wanted[1 - input]; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& factor = context.inputs[context.wants(0) ? 1 : 0];
    const Term gradient = {
        is_rounded_ ? converted_to(context.gradient(), factor.dtype()) : context.gradient(), out_};
    return context.for_each_wanted([&](int input) {
      const Term other = {conjugated(context.inputs[1 - input]), letters_[1 - input]};
      return input == 0 ? contract(gradient, other, letters_[0])
                        : contract(other, gradient, letters_[1]);
    });
  }

  Tensors jvp(const ForwardContext& context) const override { return multilinear_jvp(context); }

 private:
  std::string inner() const {
    return those_of(letters_[0], [&](char letter) { return !has(out_, letter); });
  }

  std::array<std::string, 2> letters_;
  std::string out_;
  bool is_rounded_;
};

ShardTensor with_halves_widened(const ShardTensor& x) {
  return converted_to(x, at_least_single(x.dtype()));
}

// The terms have one dtype, or else one is a half and the other float32.
ShardTensor contract(const Term& a, const Term& b, const std::string& out, bool is_rounded) {
  std::array factors = {a.tensor, b.tensor};
  if (a.tensor.dtype() != b.tensor.dtype())
    factors = {with_halves_widened(a.tensor), with_halves_widened(b.tensor)};
  return replicated_if_single(dispatch(
      Contraction(a.letters, b.letters, out, is_rounded && is_half(factors[0].dtype())), factors));
}

class Einsum {
 public:
  Einsum(std::string_view subscripts, std::span<const ShardTensor> operands)
      : subscripts_(subscripts) {
    const std::string text = those_of(subscripts_, [](char letter) { return letter != ' '; });
    const size_t arrow = text.find("->");
    const std::string inputs = text.substr(0, arrow) + ",";
    if (std::ranges::count(inputs, ',') != std::ssize(operands))
      fail_subscripts("they are for another number of operands");
    size_t start = 0;
    for (const ShardTensor& operand : operands) {
      const size_t comma = inputs.find(',', start);
      terms_.push_back({operand, letters_of(inputs.substr(start, comma - start), operand.ndim())});
      start = comma + 1;
    }
    take_extents();
    out_ = arrow != std::string::npos ? letters_of(text.substr(arrow + 2), std::nullopt)
                                      : implicit_output(inputs);
    for (const char letter : out_) {
      if (!extents_.contains(letter) || std::ranges::count(out_, letter) > 1)
        fail_subscripts("each letter of the output has to be in an input, and stand once");
    }
    if (dots_ > 0 && !has(out_, kFirstDotLetter)) fail_subscripts("the output needs \"...\" too");
  }

  bool only_rearranges() const { return terms_.size() == 1 && extents_.size() == out_.size(); }

  ShardTensor run() && {
    DType dtype = DType::kBool;
    for (const Term& term : terms_) dtype = promote_types(dtype, term.tensor.dtype());
    // Halves go into a product as they are. Any other step widens them first, since it would round
    // its result or its gradient.
    for (Term& term : terms_) {
      term.tensor = converted_to(term.tensor, terms_.size() > 1 ? dtype : at_least_single(dtype));
      drop_repeats(term);
    }
    for (Term& term : terms_) sum_lone_letters(term);
    if (terms_.size() == 1)
      return astype(permute(terms_[0].tensor, places_in(terms_[0].letters, out_)), dtype);
    while (terms_.size() > 1) contract_cheapest_pair();
    return converted_to(terms_[0].tensor, dtype);
  }

 private:
  [[noreturn]] void fail_subscripts(const char* problem) const {
    throw_invalid_argument("the subscripts \"%s\" do not fit: %s", subscripts_, problem);
  }

  // With no `ndim`, the dots stand for all that they do in any input.
  std::string letters_of(std::string text, std::optional<int> ndim) {
    const size_t dots = text.find("...");
    if (dots != std::string::npos) text.erase(dots, 3);
    if (!std::ranges::all_of(
            text, [](unsigned char letter) { return letter < 128 && std::isalpha(letter) != 0; })) {
      fail_subscripts("they are letters, with \"...\" at most once for each operand");
    }
    const int spread = ndim ? *ndim - static_cast<int>(text.size()) : dots_;
    if (ndim && (spread < 0 || (spread > 0 && dots == std::string::npos)))
      fail_subscripts("an operand has another number of dimensions");
    if (dots == std::string::npos) return text;
    dots_ = std::max(dots_, spread);
    for (int dim = 0; dim < spread; ++dim)
      text.insert(dots, 1, static_cast<char>(kFirstDotLetter + dim));
    return text;
  }

  std::string implicit_output(const std::string& inputs) {
    std::string once = those_of(inputs, [&](char letter) {
      return letter != ',' && std::ranges::count(inputs, letter) == 1;
    });
    std::ranges::sort(once);
    return letters_of("..." + once, std::nullopt);
  }

  void take_extents() {
    for (const Term& term : terms_) {
      for (int dim = 0; dim < term.tensor.ndim(); ++dim) {
        const int64_t own = term.tensor.shape()[dim];
        const int64_t first =
            term.tensor.shape()[static_cast<int>(term.letters.find(term.letters[dim]))];
        int64_t& extent = extents_.try_emplace(term.letters[dim], own).first->second;
        if (extent == 1) extent = own;
        if (own != first || (own != extent && own != 1))
          throw_invalid_argument("the extents %d and %d do not match",
                                 own != first ? first : extent, own);
      }
    }
  }

  // Takes diagonals, and drops dimensions that broadcast.
  void drop_repeats(Term& term) const {
    for (int dim = 0; dim < term.tensor.ndim();) {
      const char letter = term.letters[dim];
      if (const size_t twin = term.letters.find(letter, dim + 1); twin != std::string::npos) {
        term.tensor = diagonal(with_halves_widened(term.tensor), 0, dim, static_cast<int>(twin));
        term.letters.erase(twin, 1).erase(dim, 1) += letter;
      } else if (term.tensor.shape()[dim] != extents_.at(letter)) {
        term.tensor = squeeze(with_halves_widened(term.tensor), dim);
        term.letters.erase(dim, 1);
      } else {
        ++dim;
      }
    }
  }

  bool is_needed_beyond(char letter, const Term* a, const Term* b = nullptr) const {
    return has(out_, letter) || std::ranges::any_of(terms_, [&](const Term& other) {
             return &other != a && &other != b && has(other.letters, letter);
           });
  }

  void sum_lone_letters(Term& term) const {
    const std::string lone =
        those_of(term.letters, [&](char letter) { return !is_needed_beyond(letter, &term); });
    if (lone.empty()) return;
    term.tensor = with_halves_widened(term.tensor);
    term.tensor =
        converted_to(sum(term.tensor, places_in(term.letters, lone)), term.tensor.dtype());
    term.letters = those_of(term.letters, [&](char letter) { return !has(lone, letter); });
  }

  void contract_cheapest_pair() {
    std::tuple<double, size_t, size_t, std::string> best = {std::numeric_limits<double>::infinity(),
                                                            0, 1, out_};
    for (size_t second = 1; terms_.size() > 2 && second < terms_.size(); ++second) {
      for (size_t first = 0; first < second; ++first) {
        const Term& a = terms_[first];
        const Term& b = terms_[second];
        const std::string kept = those_of(
            a.letters + those_of(b.letters, [&](char letter) { return !has(a.letters, letter); }),
            [&](char letter) { return is_needed_beyond(letter, &a, &b); });
        double size = 1;
        for (const char letter : kept) size *= static_cast<double>(extents_.at(letter));
        best = std::min(best, {size, first, second, kept});
      }
    }
    const auto& [size, first, second, kept] = best;
    terms_[first] = {
        contract(terms_[first], terms_[second], kept, /*is_rounded=*/terms_.size() == 2), kept};
    terms_.erase(terms_.begin() + static_cast<int64_t>(second));
  }

  std::string subscripts_;
  std::vector<Term> terms_;
  std::string out_;
  std::map<char, int64_t> extents_;
  int dots_ = 0;
};

}  // namespace

ShardTensor internal::unrounded_linear(const ShardTensor& x, const ShardTensor& weight,
                                       bool is_rounded) {
  std::string rows;
  for (int dim = 1; dim < x.ndim(); ++dim) rows += static_cast<char>('A' + dim);
  return contract({x, rows + 'k'}, {weight, "nk"}, rows + 'n', is_rounded);
}

ShardTensor einsum(std::string_view subscripts, const Operands& operands) {
  const std::vector<ShardTensor> tensors = on_one_mesh("einsum", operands);
  const OperatorCall call("einsum", tensors);
  Einsum sum(subscripts, tensors);
  if (sum.only_rearranges()) return call.in_place_of_view(std::move(sum).run());
  return std::move(sum).run();
}

ShardTensor matmul(const Operand& a, const Operand& b) {
  const std::vector<ShardTensor> pair = on_one_mesh("matmul", Operands{a, b});
  const OperatorCall call("matmul", pair);
  const Shape& left = pair[0].shape();
  const Shape& right = pair[1].shape();
  if (left.empty() || right.empty())
    throw_invalid_argument("an operand has no dimensions, so use multiply");
  const int64_t columns = left[left.size() - 1];
  const int64_t rows = right[std::max(right.size() - 2, 0)];
  if (columns != rows)
    throw_invalid_argument("the first operand has %d columns, and the second %d rows", columns,
                           rows);
  const std::string m = left.size() > 1 ? "m" : "";
  const std::string n = right.size() > 1 ? "n" : "";
  return Einsum("..." + m + "k,...k" + n + "->..." + m + n, pair).run();
}

}  // namespace shardtensor
