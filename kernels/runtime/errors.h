// Why the runtime stops, besides std::bad_alloc and a kernel's `Declined`.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace normopt::runtime {

// The program is wrong, whatever the shape.
struct Malformed : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// The program does not hold for this shape.
struct Refused : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// What a model's user sees in place of `Malformed` and `Declined`. These messages name the file and the way out.
struct BadFile : std::runtime_error {
    using std::runtime_error::runtime_error;
};
struct BadValues : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Calls `body`, and puts `place` in front of the message of either error.
template <class Body>
auto within(std::string_view place, const Body& body) {
    try {
        return body();
    } catch (const Malformed& error) {
        throw Malformed(std::string(place) + ": " + error.what());
    } catch (const Refused& error) {
        throw Refused(std::string(place) + ": " + error.what());
    }
}

// A name from a file may be of any length.
inline std::string in_quotes(const std::string& name) { return "'" + name.substr(0, 80) + "'"; }

}  // namespace normopt::runtime
