#include "shardtensor/core/lineage.h"

#include <memory>

namespace shardtensor::internal {

Lineage::Lineage(const Lineage& other)
    : shared_(other.share()), view_(other.view_), is_partial_view_(other.is_partial_view_) {}

Lineage& Lineage::operator=(const Lineage& other) {
  if (this == &other) return *this;
  Shared* shared = other.share();
  release();
  shared_ = shared;
  view_ = other.view_;
  is_partial_view_ = other.is_partial_view_;
  return *this;
}

// Several threads may take views of one tensor at once.
Lineage::Shared* Lineage::share() const {
  Shared* shared = shared_.load(std::memory_order_acquire);
  if (shared == nullptr) {
    auto made = std::make_unique<Shared>(1, own_);
    if (shared_.compare_exchange_strong(shared, made.get())) shared = made.release();
  }
  ++shared->users;
  return shared;
}

}  // namespace shardtensor::internal
