#include "processor.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace normopt {
namespace {

constexpr Features if_bit(unsigned long word, int bit, Features features) { return word >> bit & 1 ? features : 0; }

Features detect() {
    Features found = 0;
#if defined(__x86_64__)
    // These also ask whether the system saves the registers. Every processor with AVX2 and FMA also has F16C, which
    // older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    found = wide ? kAvx2 | kAvx512 : kAvx2;
#ifndef NORMOPT_OLD_ASSEMBLER
    // Not __builtin_cpu_supports, whose list depends on the compiler.
    unsigned last = 0, avx512 = 0, amx = 0, later = 0, unused;
    __get_cpuid_count(7, 0, &last, &unused, &avx512, &amx);
    if (last >= 1) __get_cpuid_count(7, 1, &later, &unused, &unused, &unused);
    found |= if_bit(later, 4, kAvxVnni);
    if (wide) found |= if_bit(avx512, 11, kAvx512Vnni) | if_bit(later, 5, kAvx512Bf16);
    if (wide) found |= if_bit(amx, 24, if_bit(amx, 25, kAmxInt8) | if_bit(amx, 22, kAmxBf16));
#endif
#elif defined(__aarch64__)
    found = kNeon;
#if defined(__linux__)
    // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older C libraries do not name.
    const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
    found |= if_bit(first, 20, kArmDotProd) | if_bit(second, 13, kArmI8mm) | if_bit(second, 14, kArmBf16);
#endif
#endif
    return found;
}

// Linux lets a process use AMX once it has asked. That enlarges every signal's frame, so it is asked only on need.
bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return granted;
#else
    return false;
#endif
}

bool contains(const std::vector<std::string>& names, std::string_view name) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

void require_known(const std::string& name) {
    std::vector<std::string> known;
    for (const Microkernel& kernel : kMicrokernels) {
        if (kernel.name == name) return;
        if (!contains(known, kernel.name)) known.emplace_back(kernel.name);
    }
    std::string message = "NORMOPT_WITHOUT: '" + name + "' is none of";
    for (const std::string& other : known) message += (other == known[0] ? " " : ", ") + other;
    throw std::invalid_argument(message);
}

std::vector<std::string> barred_names() {
    const char* const setting = std::getenv("NORMOPT_WITHOUT");
    std::vector<std::string> names;
    std::string name;
    for (const unsigned char letter : std::string(setting ? setting : "") + ",") {
        if (letter != ',' && !std::isspace(letter)) {
            name += letter == '-' ? '_' : std::tolower(letter);
        } else if (!name.empty()) {
            require_known(name);
            names.push_back(std::exchange(name, ""));
        }
    }
    return names;
}

}  // namespace

bool processor_has(Features features) {
    static const Features found = detect();
    return (found & features) == features && (!(features & (kAmxInt8 | kAmxBf16)) || may_use_amx());
}

const Microkernel& choose_microkernel(std::string_view instruction_set, Element element) {
    const std::vector<std::string> barred = barred_names();
    for (const Microkernel& kernel : kMicrokernels) {
        const bool fits = kernel.build == instruction_set && kernel.element == element;
        if (fits && !contains(barred, kernel.name) && processor_has(kernel.needs)) return kernel;
    }
    return kMicrokernels[row_of(instruction_set, "floats")];
}

}  // namespace normopt
