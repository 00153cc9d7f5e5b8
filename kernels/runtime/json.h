// Reads JSON. It is written here so that the library builds with nothing but a compiler.
#pragma once

#include <map>

#include "value.h"

namespace normopt::runtime {

// The text of each member of the outermost map.
using JsonMembers = std::map<std::string, std::string_view>;

// Throws `Malformed`, which calls the text `what`. An integer that does not fit 64 bits becomes a float.
Value parse_json(std::string_view text, const char* what, JsonMembers* members = nullptr);

}  // namespace normopt::runtime
