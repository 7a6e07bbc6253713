#pragma once

#include <optional>
#include <string>

namespace examples {

/// Reads a text file, drops its byte-order mark, and turns each line end into "\n". If `encoding`
/// is given, the text is converted from that to UTF-8. Otherwise its bytes are kept, which suits
/// every encoding that extends ASCII. Throws if the file is not text in that encoding.
std::string read_text(const std::string& path, const std::optional<std::string>& encoding);

/// Returns a name or cell without the bytes that are not UTF-8, so that it can be shown.
std::string valid_utf8(const std::string& text);

}  // namespace examples
