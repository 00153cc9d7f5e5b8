#include "builds.h"

#include <cstdlib>
#include <functional>

#include "cpu/processor.h"
#include "errors.h"

namespace normopt::runtime {

extern "C" const Kernels NORMOPT_TABLES;

std::vector<const Kernels*> runnable_builds() {
    const std::reference_wrapper<const Kernels> built[] = {NORMOPT_TABLES};
    std::vector<const Kernels*> runnable;
    for (const Microkernel& row : kMicrokernels) {
        for (const Kernels& kernels : built) {
            if (row.element == Element::float32 && row.build == kernels.name && processor_has(row.needs))
                runnable.push_back(&kernels);
        }
    }
    return runnable;
}

const Kernels& chosen_build() {
    const char* const setting = std::getenv("NORMOPT_INSTRUCTION_SET");
    const std::string asked = setting ? setting : "";
    std::string names;
    for (const Kernels* kernels : runnable_builds()) {
        if (asked.empty() || asked == kernels->name) return *kernels;
        names += (names.empty() ? "" : ", ") + std::string(kernels->name);
    }
    throw std::invalid_argument("NORMOPT_INSTRUCTION_SET: no " + in_quotes(asked) +
                                " kernels can run here; choose from " + names);
}

}  // namespace normopt::runtime
