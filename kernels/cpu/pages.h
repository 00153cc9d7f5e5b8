// Memory that comes straight from the system, and goes back to it: `free` would keep most of a dropped model.
#pragma once

#include <memory>

#include "kernels.h"

namespace normopt {

// Starts on a cache line, and is on huge pages if it is large. A page costs nothing until it is written.
class Pages {
public:
    explicit Pages(Index bytes);
    Pages(const Pages&) = delete;
    ~Pages();

    std::uint8_t* data() const { return data_; }
    Index bytes() const { return bytes_; }

private:
    Index bytes_;
    std::uint8_t* data_;
};

// Weights lie one after another on huge pages. A call reads each just once, and would wait on every small page.
std::shared_ptr<std::uint8_t> allocate_weights(Index bytes);

// Under AddressSanitizer each block is an allocation of its exact size, so that an overrun shows.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

}  // namespace normopt
