#include "shardtensor/collectives/fault/timeout.h"

#include <absl/strings/numbers.h>

#include <cstdlib>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

Seconds effective_timeout(Seconds timeout) {
  const char* text = std::getenv("SHARDTENSOR_TIMEOUT");
  if (text == nullptr || *text == '\0') return timeout;
  double seconds = 0;
  if (!absl::SimpleAtod(text, &seconds) || !(seconds > 0)) {
    fail_argument("World: SHARDTENSOR_TIMEOUT is \"%s\"; set it to a positive number of seconds",
                  text);
  }
  return Seconds(seconds);
}

}  // namespace shardtensor::internal
