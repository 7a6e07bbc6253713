#include "shardtensor/collectives/backend.h"

#include <ostream>

#include "shardtensor/base/util/fail.h"

namespace shardtensor {

std::string to_string(Backend backend) {
  switch (backend) {
    case Backend::kGloo:
      return "gloo";
    case Backend::kMpi:
      return "mpi";
    case Backend::kNccl:
      break;
  }
  return "nccl";
}

std::ostream& operator<<(std::ostream& out, Backend backend) { return out << to_string(backend); }

Backend parse_backend(std::string_view name) {
  for (const Backend backend : {Backend::kGloo, Backend::kMpi, Backend::kNccl}) {
    if (name == to_string(backend)) return backend;
  }
  internal::fail_argument("parse_backend: unknown backend \"%s\"; use gloo, mpi or nccl",
                          std::string(name));
}

}  // namespace shardtensor
