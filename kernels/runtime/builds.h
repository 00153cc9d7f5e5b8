// The choice among the builds of the kernels.
#pragma once

#include <vector>

#include "cpu/table.h"

namespace normopt::runtime {

// Those that this library has and this processor can run, fastest first.
std::vector<const Kernels*> runnable_builds();

// The one that NORMOPT_INSTRUCTION_SET names, or else the fastest. Throws std::invalid_argument.
const Kernels& chosen_build();

}  // namespace normopt::runtime
