#include "table.h"

#include "product.h"

namespace normopt {

// Constant data: no code of a build may run before the processor is known to have its instructions.
#define NORMOPT_ADDRESS(kernel) &kernel,
extern "C" constexpr Kernels NORMOPT_TABLE{kInstructionSet, kPanelColumns, NORMOPT_KERNELS(NORMOPT_ADDRESS)};

}  // namespace normopt
