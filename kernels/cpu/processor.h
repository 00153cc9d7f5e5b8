// What this processor can run. It is compiled with no instruction-set flags, so any processor may ask.
#pragma once

#include "microkernels.h"

namespace normopt {

bool processor_has(Features features);

// The build's fastest microkernel for this element that can run here, and that NORMOPT_WITHOUT does not list; or else
// its float32 one. Throws std::invalid_argument if that variable has a name which the table lacks.
const Microkernel& choose_microkernel(std::string_view instruction_set, Element element);

}  // namespace normopt
