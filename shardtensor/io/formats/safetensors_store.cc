#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_JSON

#include "shardtensor/io/errors.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

std::unique_ptr<StoreNode> open_safetensors(std::unique_ptr<ByteSource>) {
  fail_io("is not read yet");
}
std::unique_ptr<StoreNode> open_safetensors_index(const std::string&) {
  fail_io("is not read yet");
}

}  // namespace shardtensor::internal

#endif
