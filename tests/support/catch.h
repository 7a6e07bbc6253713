#pragma once

// Catch2 2 is one header, and Catch2 3 a library.
#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_test_macros.hpp>
#else
#define CATCH_CONFIG_FAST_COMPILE
#define CATCH_CONFIG_DISABLE_MATCHERS
#include <catch2/catch.hpp>
#endif
