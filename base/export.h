#pragma once

/// This marks the declaration of an internal function that libshardtensor.so has to export, because
/// a public template or libshardtensor_io.so calls it. It adds a tag to the function's mangled
/// name, which the library's version script matches.
///
/// Mark members one by one. The tag of a class would spread to every function that takes or returns
/// that class.
#define SHARDTENSOR_EXPORT __attribute__((abi_tag("exported")))
