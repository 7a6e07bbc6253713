#include "shardtensor/core/autocast.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <string_view>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/saved.h"
#include "shardtensor/core/solved_layouts.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor {
namespace internal {
namespace {

struct AutocastOperator {
  std::string_view name;
  // Only so many leading operands are converted, which leaves a mask as it is.
  size_t operands = SIZE_MAX;
};

constexpr std::array<AutocastOperator, 7> kAutocastOperators = {
    {{"matmul"},
     {"linear"},
     {"einsum"},
     {"conv"},
     {"conv_transpose"},
     {"scaled_dot_product_attention", 3},
     {"neighborhood_attention"}}};

ShardTensor autocast_copy(const ShardTensor& x, DType dtype) {
  return as_conversion_of(x, copy_as(x, resolved_spec(x), dtype));
}

}  // namespace

// This class keeps the 16-bit copies of the tensors in one storage, until that is written to.
class CopiesOfStorage final : public DeferredReader {
 public:
  explicit CopiesOfStorage(std::shared_ptr<const Storage> storage) : source_(std::move(storage)) {
    watch(source_.get(), 1);
  }
  ~CopiesOfStorage() override { watch(nullptr, 0); }

  void on_exposure() override { is_stale_ = true; }
  void on_write() override { is_stale_ = true; }

  bool is_of(const Storage& storage) const { return source_.get() == &storage; }
  bool is_useless() const { return is_stale_ || source_.use_count() == 1; }

  ShardTensor get(const ShardTensor& x, DType dtype) {
    const Tensor& part = x.shared_state()->local;
    const Key key = {x.spec(),      part.storage_offset(),     part.strides(), part.dtype(), dtype,
                     lineage_of(x), current_stream(x.device())};
    return copies_.get(key, [&] { return autocast_copy(detached(x), dtype); });
  }

 private:
  struct Key {
    friend bool operator==(const Key&, const Key&) = default;

    ShardSpec spec;
    int64_t offset;
    Shape strides;
    DType from;
    DType to;
    uint64_t lineage;
    Stream stream;
  };

  // A weight may be used in a few slices or transposed, whereas the slices of a data set are many.
  static constexpr size_t kMostViews = 4;

  std::shared_ptr<const Storage> source_;
  LruCache<Key, ShardTensor> copies_{kMostViews};
  // Ranks that are threads may share a plain tensor.
  std::atomic<bool> is_stale_ = false;
};

// This class converts operands, and remembers the results. One rank may find a copy that another
// has to make again, so making one must neither communicate nor change a compiled function's graph.
class AutocastCopies {
 public:
  // Returns a constant with the values of `x`.
  ShardTensor get(const ShardTensor& x, DType dtype) {
    const TensorState& state = *x.shared_state();
    if (state.is_deferred || has_partial(state.spec)) return autocast_copy(detached(x), dtype);
    const ScopedValue<LazyEvaluator*> runs_at_once(thread_context.evaluator, nullptr);
    sources_.remove_if([](const CopiesOfStorage& copies) { return copies.is_useless(); });
    const Storage& storage = state.storage();
    // A write through a pointer would go unnoticed.
    if (storage.is_exposed()) return autocast_copy(detached(x), dtype);
    const auto found = std::ranges::find_if(
        sources_, [&](const CopiesOfStorage& copies) { return copies.is_of(storage); });
    if (found != sources_.end()) {
      sources_.splice(sources_.begin(), sources_, found);
    } else {
      if (sources_.size() == kMostSources) sources_.pop_back();
      sources_.emplace_front(state.shared_storage());
    }
    return sources_.front().get(x, dtype);
  }

 private:
  // This is more than the weights of a model, and fewer than the batches of a large data set.
  static constexpr size_t kMostSources = 2048;

  // The storage that was used last comes first.
  std::list<CopiesOfStorage> sources_;
};

void autocast_operands(const char* name, std::span<ShardTensor> operands) {
  if (!is_autocasting()) return;
  const auto listed =
      std::ranges::find(kAutocastOperators, std::string_view(name), &AutocastOperator::name);
  // An einsum of one operand is no product.
  if (listed == kAutocastOperators.end() || operands.size() < 2) return;
  const std::vector<ShardTensor> given(operands.begin(), operands.end());
  const OperatorCall call(name, given);
  const std::span<ShardTensor> factors = operands.first(std::min(listed->operands, given.size()));
  if (!std::ranges::all_of(factors, [](const ShardTensor& x) {
        return x.dtype() == DType::kFloat32 || is_half(x.dtype());
      }))
    return;
  const AutocastState& state = *thread_context.autocast;
  for (ShardTensor& x : factors) {
    if (x.dtype() == state.dtype) continue;
    if (has_tangent(x)) {
      x = autocast_copy(x, state.dtype);
      continue;
    }
    // A node for the conversion would round the gradient, and sum it over the ranks by itself
    // instead of in a bucket. So the copy takes the original's place in the graph.
    const GradEdge edge = needs_gradient(x) ? grad_edge_of(x) : GradEdge();
    x = attached(state.copies->get(x, state.dtype), edge);
  }
}

ShardTensor autocast_to_single(const char* name, const ShardTensor& x) {
  if (!is_autocasting() || !x.defined() || !is_half(x.dtype())) return x;
  const OperatorCall call(name, x);
  return autocast_copy(x, DType::kFloat32);
}

}  // namespace internal

autocast::autocast(DType dtype) : outer_(internal::thread_context.autocast) {
  using namespace internal;
  if (is_half(dtype)) {
    state_ = std::make_unique<const AutocastState>(AutocastState{
        dtype, outer_ != nullptr ? outer_->copies : std::make_shared<AutocastCopies>()});
  } else if (dtype != DType::kFloat32) {
    fail_argument("autocast: got %s; pass bfloat16 or float16, or float32 to turn it off",
                  to_string(dtype));
  }
  thread_context.autocast = state_.get();
}

autocast::~autocast() { internal::thread_context.autocast = outer_; }

}  // namespace shardtensor
