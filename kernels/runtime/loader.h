// Makes a program from a table whose constants lie in a file.
#pragma once

#include "container.h"
#include "program.h"

namespace normopt::runtime {

// Copies what the program uses, so the file may change afterwards. Throws `Malformed`.
std::shared_ptr<Program> load(const Kernels& kernels, const Value& table, const StoredTensors& tensors,
                              const Source& source, int threads);

}  // namespace normopt::runtime
