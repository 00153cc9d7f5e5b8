// Reads the safetensors container of a `.normopt` file, up to its weights. docs/native-file.md gives the layout.
#pragma once

#include <unordered_map>

#include "cpu/table.h"
#include "source.h"
#include "value.h"

namespace normopt::runtime {

struct Stored {
    Index offset, bytes;
    std::uint64_t checksum;
};
using StoredTensors = std::unordered_map<std::string, Stored>;

struct Container {
    // Throws `BadFile` for a file of another kind or version, and `Malformed` for a damaged one.
    Container(const Kernels& kernels, const Source& source);

    Value program;  // which has a "table" and an "interface"
    std::string interface_json;
    StoredTensors constants;
};

}  // namespace normopt::runtime
