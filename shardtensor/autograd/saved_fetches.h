#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "shardtensor/core/graph.h"

namespace shardtensor::internal {

/// Times the fetching of saved tensors that have a `SavedSource`, during one backward pass. Each
/// source sets out while the one before it is in use, and is released after its own use.
class SavedFetches {
 public:
  /// The keys of `nodes` are the nodes of the pass. They are read later, and outlive this.
  explicit SavedFetches(const std::unordered_map<const Node*, int>& nodes) : nodes_(nodes) {}
  SavedFetches(const SavedFetches&) = delete;
  SavedFetches& operator=(const SavedFetches&) = delete;
  ~SavedFetches() { hold_only({}); }

  /// Records that the pass has got the saved tensors of `node`. Collective.
  void note_read(const Node& node);

 private:
  using Sources = std::vector<std::shared_ptr<SavedSource>>;
  /// A stretch is a run of nodes that have the same sources, leaving aside nodes that have none.
  struct Stretch {
    uint64_t first_serial;
    uint64_t last_serial;
    Sources sources;
  };

  static Sources sources_of(const Node& node);
  void list_stretches(uint64_t last_serial);
  void hold_only(Sources wanted);

  const std::unordered_map<const Node*, int>& nodes_;
  /// These are the stretches that are still to come, with the next one last.
  std::vector<Stretch> stretches_;
  Sources held_;
};

}  // namespace shardtensor::internal
