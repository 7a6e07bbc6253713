#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "shardtensor/base/export.h"

namespace shardtensor {

namespace internal {
/// Calls `run(body)` while operators are deferred, and then runs them. `earlier_calls` is the
/// number of times that the same compiled function has been called.
SHARDTENSOR_EXPORT void run_compiled(uint64_t earlier_calls, void (*run)(void*), void* body);
}  // namespace internal

namespace internal {

template <typename Fn>
class CompiledCall {
 public:
  explicit CompiledCall(Fn fn) : fn_(std::move(fn)) {}

  template <typename... Args>
  std::invoke_result_t<Fn&, Args...> operator()(Args&&... args) const {
    using Result = std::invoke_result_t<Fn&, Args...>;
    const auto call = [&]() -> Result { return std::invoke(fn_, std::forward<Args>(args)...); };
    if constexpr (std::is_void_v<Result>) {
      run(call);
    } else if constexpr (std::is_reference_v<Result>) {
      std::remove_reference_t<Result>* result = nullptr;
      run([&] {
        Result returned = call();
        result = std::addressof(returned);
      });
      return static_cast<Result>(*result);
    } else {
      std::optional<Result> result;
      run([&] { result.emplace(call()); });
      return std::move(*result);
    }
  }

 private:
  template <typename Body>
  void run(Body body) const {
    internal::run_compiled(
        calls_->fetch_add(1, std::memory_order_relaxed),
        [](void* erased) { (*static_cast<Body*>(erased))(); }, &body);
  }

  mutable Fn fn_;
  std::shared_ptr<std::atomic<uint64_t>> calls_ = std::make_shared<std::atomic<uint64_t>>(0);
};

// This is the `std::function` that suits a function, or void if that has no single signature.
template <typename Fn>
auto deduce_signature(int) -> decltype(std::function(std::declval<Fn>()));
template <typename Fn>
void deduce_signature(...);

}  // namespace internal

/// This is what `compile` returns. It is called as the function is, and holds a copy of it.
template <typename Fn, typename Signature = decltype(internal::deduce_signature<Fn>(0))>
class Compiled : public internal::CompiledCall<Fn> {
 public:
  using internal::CompiledCall<Fn>::CompiledCall;
};

/// If the function's parameters are known, its arguments may be braced lists.
template <typename Fn, typename Result, typename... Parameters>
class Compiled<Fn, std::function<Result(Parameters...)>> : public internal::CompiledCall<Fn> {
 public:
  using internal::CompiledCall<Fn>::CompiledCall;
  using internal::CompiledCall<Fn>::operator();

  Result operator()(Parameters... arguments) const {
    return internal::CompiledCall<Fn>::operator()(std::forward<Parameters>(arguments)...);
  }
};

/// Returns a function that does what `fn` does, in fewer passes over memory and fewer messages.
///
/// `fn` runs at every call, so what it captures is always current. Its elementwise operators,
/// shifts and reductions are deferred, and run together when it returns or needs a value. Their
/// gradients are fused too. Other operators run as they always do.
///
/// Inside `fn`, write to a tensor only through a pointer that was taken there too.
template <typename Fn>
Compiled<Fn> compile(Fn fn) {
  return Compiled<Fn>(std::move(fn));
}

}  // namespace shardtensor
