// Makes a program from a table whose constants lie in a file.
#pragma once

#include "program.h"

namespace normopt::runtime {

struct Stored {
    Index offset, bytes;
    std::uint64_t checksum;
};

// Copies what the program uses, so the file may change afterwards. Throws `Malformed`.
std::shared_ptr<Program> load(const Value& table, const std::unordered_map<std::string, Stored>& tensors,
                              int descriptor, int threads);

}  // namespace normopt::runtime
