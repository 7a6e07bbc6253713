#pragma once

#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {

class Storage;

/// A producer knows how to compute the elements of storages that do not have them yet.
class Producer {
 public:
  /// Gives `storage` its elements, and unlinks it from this producer.
  virtual void produce(const Storage& storage) = 0;

 protected:
  ~Producer() = default;
};

/// This interface tells the operators that `compile` has put off of the events that they have to
/// come before.
class DeferredWork {
 public:
  virtual void before_write(const Storage& storage) = 0;
  /// The program is about to get a pointer to `storage`.
  virtual void before_exposure(const Storage& storage) = 0;
  virtual void before_communication() = 0;

 protected:
  ~DeferredWork() = default;
};

/// Runs any deferred operators of this thread that need messages. Other ranks may have run theirs
/// already, and be waiting for this one.
inline void run_deferred_exchanges() {
  if (DeferredWork* work = thread_context.deferred_work) work->before_communication();
}

}  // namespace shardtensor::internal
