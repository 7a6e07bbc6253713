#pragma once

// A *loan* is a list of regions that a neighbour reads where they are, in place of their elements.

#include <span>

#include "shardtensor/base/region.h"
#include "shardtensor/collectives/same_host/neighbourhood.h"

namespace shardtensor::internal {

class LoanWriter {
 public:
  LoanWriter(const Neighbourhood& host, std::span<std::byte> memory);

  /// False if the list is full, or if copying the region would be quicker than lending it.
  bool add(const Region& region);

 private:
  const Neighbourhood& host_;
  std::span<int64_t> words_;
  size_t used_;
};

/// A region of a neighbour's.
struct Lent {
  Region region;
  /// Otherwise its address is one for `read_process`.
  bool is_mapped;
};

/// Calls `fn` on a loan's regions in turn. They stay mapped until the lender's next loan is read.
void for_each_lent(Neighbour& lender, const std::byte* loan,
                   absl::FunctionRef<void(const Lent&)> fn);

/// `copy`, from the memory of another process. Sets `errno` if it fails.
bool read_process(int process, const Region& to, const Region& from);

}  // namespace shardtensor::internal
