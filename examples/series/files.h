#pragma once

// These functions throw an `Error` with the code `kIo`, whose message starts with `flag`, the
// option that named the file.

#include <string>

namespace examples {

/// Returns all the bytes of a file or pipe.
std::string read_file(const char* flag, const std::string& path);

/// Creates or overwrites a file.
void write_file(const char* flag, const std::string& path, const std::string& bytes);

/// Throws if a file could not be created or replaced at `path`. It changes nothing.
void check_writable(const char* flag, const std::string& path);

}  // namespace examples
