// Every step here gives the same bits on any layout, and so the draw does too.

#include <limits>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/ordering.h"
#include "shardtensor/ops/ordering/lines.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;

namespace {

// Throws on all members unless the probabilities are valid, and `needed` of each line are positive.
void check_probabilities(const ShardTensor& probabilities, int64_t needed) {
  const ShardTensor are_valid = all(isfinite(probabilities) & (probabilities >= 0));
  const ShardTensor fewest = min(sum(probabilities > 0, -1));
  if (!probabilities.mesh().is_member()) return;
  if (!are_valid.item<bool>()) {
    throw_invalid_argument(
        "a probability is negative, infinite or NaN; if these are logits, pass their softmax");
  }
  const auto positive = fewest.item<int64_t>();
  if (positive == 0)
    throw_invalid_argument("all probabilities of a line are 0; one has to be more");
  if (positive < needed) {
    throw_invalid_argument(
        "a line has only %d positive probabilities for %d draws; draw fewer, or with replacement",
        positive, needed);
  }
}

// Looks each of the `fractions` up in the cumulative probabilities. Those are scaled to whole
// numbers with a total near 2^52, which float64 adds exactly in any order.
ShardTensor draw_with_replacement(const ShardTensor& probabilities, const ShardTensor& fractions) {
  const ShardTensor relative =
      probabilities / reduced_if_partial(max(probabilities, -1, {.keepdims = true}));
  const ShardTensor weights =
      round(relative * (0x1p52 / sum(relative, -1, {.keepdims = true, .reproducible = true})));
  const ShardTensor totals = reduced_if_partial(sum(weights, -1, {.keepdims = true}));
  return searchsorted(cumsum(weights, -1), fractions * totals, {.right = true});
}

// Each index gets an exponentially distributed waiting time, whose rate is its probability. The
// order of arrival is then that of draws without replacement. Logarithms keep the times in range.
ShardTensor draw_without_replacement(const ShardTensor& probabilities, const ShardTensor& fractions,
                                     int64_t count) {
  return topk(log(-log(fractions)) - log(probabilities), count, -1, {.largest = false}).indices;
}

}  // namespace

ShardTensor multinomial(const ShardTensor& probabilities, int64_t count,
                        const MultinomialOptions& options) {
  const OperatorCall call("multinomial", probabilities);
  const int last = probabilities.ndim() - 1;
  if (last < 0 || probabilities.shape()[last] == 0 || is_complex(probabilities.dtype()))
    throw_invalid_argument("the probabilities have to be real, with a last extent of 1 or more");
  if (count < 0) throw_invalid_argument("the count is %d, and has to be 0 or more", count);
  if (!options.replacement && count > probabilities.shape()[last]) {
    throw_invalid_argument("%d indices are too few for %d draws; draw fewer, or with replacement",
                           probabilities.shape()[last], count);
  }
  const ShardTensor wide = converted_to(reduced_if_partial(probabilities.detach()), kWide);
  const ShardSpec result = spec_of_chosen(wide.spec(), last, count);
  // A single draw is the same either way, and needs only one random number with replacement.
  const bool replaces = options.replacement || count <= 1;
  // This comes before the checks, so that the generators of ranks outside the mesh stay in step.
  const ShardTensor fractions =
      uniform(replaces ? result : wide.spec(),
              {.low = std::numeric_limits<double>::min(), .generator = options.generator});
  if (result.shape().numel() == 0) return empty(result, DType::kInt64);
  check_probabilities(wide, replaces ? 1 : count);
  return replaces ? reshard_if_needed(draw_with_replacement(wide, fractions), result)
                  : draw_without_replacement(wide, fractions, count);
}

}  // namespace shardtensor
