#pragma once

// These functions exchange a module's state with PyTorch, as safetensors files. They are
// collective: every rank of the world calls them, and a failure on any rank throws on every rank.

#include <string>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor {

struct SafetensorsOptions {
  /// This says whether a name that only one side has is an error.
  bool strict = true;
  /// This lets a stored tensor be converted to its target's dtype. Floating-point values round. A
  /// conversion that would drop fractions or imaginary parts, or wrap integers, is still an error.
  bool convert_dtypes = false;
};

/// Lists the names that a load which is not strict has left out, as the file would spell them.
struct UnmatchedNames {
  /// The file lacks these tensors, which keep their values.
  std::vector<std::string> missing;
  /// Only the file has these tensors, which are not read.
  std::vector<std::string> unexpected;
};

/// Copies the tensors of a safetensors file, or of an index of such files, into a module. Its
/// tensors keep their layouts, and each rank reads only its own shards. If this throws, the module
/// is unchanged. Of tied tensors, the file needs only one.
///
/// A `nn::MultiheadAttention` or a `nn::FusedLinear` may be stored under its own names, or as
/// PyTorch stores it.
UnmatchedNames load_safetensors(const std::string& path, const nn::Module& module,
                                const SafetensorsOptions& options = {});
/// Copies into the tensors of `state`, under its names. A state shares storage with its
/// module, so renaming its entries loads a file that has other names. The parts of a
/// `nn::FusedLinear`, such as "a.0.weight" and "a.1.weight", may be stored as one "a.weight".
UnmatchedNames load_safetensors(const std::string& path, const nn::StateDict& state,
                                const SafetensorsOptions& options = {});

/// Writes a module's state as one safetensors file, under the names that PyTorch's modules have.
/// The ranks share the writing. The file appears whole or not at all, and it replaces nothing but
/// another safetensors file.
void save_safetensors(const std::string& path, const nn::Module& module);
/// Writes the tensors of `state`, under exactly its names.
void save_safetensors(const std::string& path, const nn::StateDict& state);

}  // namespace shardtensor
