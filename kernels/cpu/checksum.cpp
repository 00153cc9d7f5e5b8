#include <cstring>

#include "kernels.h"

namespace normopt {

std::uint64_t checksum(const void* data, Index bytes, Index offset) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a file's numbers are little-endian");
    constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15;
    std::uint64_t sum = 0, key = offset / 8 * kStep;
    const auto add = [&](Index at, Index count) {
        std::uint64_t z = 0;
        std::memcpy(&z, static_cast<const char*>(data) + at, count);
        z += key += kStep;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        z = (z ^ z >> 27) * 0x94d049bb133111eb;
        sum += z ^ z >> 31;
    };
    for (Index word = 0; word < bytes / 8; ++word) add(8 * word, 8);
    if (bytes % 8) add(bytes - bytes % 8, bytes % 8);
    return sum + bytes;
}

}  // namespace normopt
