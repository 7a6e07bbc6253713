// Runs the cases, and ends with the tally that tools/test adds up.

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
using Listener = Catch::EventListenerBase;
#else
#define CATCH_CONFIG_RUNNER
#include "tests/support/catch.h"
using Listener = Catch::TestEventListenerBase;
#endif

#include <iostream>

#include "tests/support/job.h"

namespace {

int passed = 0;
int failed = 0;
int skipped = 0;

// A case with no assertions was for other rank counts.
class Tally final : public Listener {
 public:
  using Listener::Listener;

  void testCaseEnded(const Catch::TestCaseStats& stats) override {
    if (stats.totals.assertions.failed > 0) {
      ++failed;
    } else if (shardtensor::test::take_skip()) {
      ++skipped;
    } else if (stats.totals.assertions.passed > 0) {
      ++passed;
    }
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(Tally)

int main(int argc, char** argv) try {
  const bool is_root = shardtensor::test::job().rank() == 0;
  const int status = Catch::Session().run(argc, argv);
  if (is_root) {
    std::cout << "cases: " << passed << " passed, " << failed << " failed, " << skipped
              << " skipped\n";
  }
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
