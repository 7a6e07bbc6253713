#pragma once

#include <list>
#include <utility>

namespace shardtensor::internal {

/// Returns a number that is higher in the child of a `fork` than in its parent. An object that
/// stores it when it is made can tell later, without a system call, that it is a child's copy.
int fork_depth();

/// Keeps `object` from ever being destroyed. A forked child does this with connections and threads,
/// whose destructors would act on its parent's.
template <typename T>
void keep_forever(T object) {
  static auto& kept = *new std::list<T>;
  kept.push_back(std::move(object));
}

}  // namespace shardtensor::internal
