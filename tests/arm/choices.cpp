// Prints the fastest build that runs here, and its microkernels for int8 and bfloat16.
#include <iostream>

#include "processor.h"

int main() {
    using namespace normopt;
    for (const Microkernel& kernel : kMicrokernels) {
        if (kernel.element != Element::float32 || !processor_has(kernel.needs)) continue;
        std::cout << kernel.build << ' ' << choose_microkernel(kernel.build, Element::uint8).name << ' '
                  << choose_microkernel(kernel.build, Element::bfloat16).name << '\n';
        return 0;
    }
}
