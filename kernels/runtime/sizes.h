// A program's integers: its open axes, the formulas in them, and the conditions under which it holds.
#pragma once

#include <unordered_map>

#include "value.h"

namespace normopt::runtime {

// No buffer has more bytes, and no view more elements or a longer stride. That leaves the kernels, which do not check
// their arithmetic, room to multiply by a window's reach or a number of threads.
constexpr Index kLargest = Index(1) << 40;

// Of two numbers that are not negative. Throws `Refused` beyond `most`.
inline Index times(Index a, Index b, Index most = kLargest) {
    Index product;
    if (__builtin_mul_overflow(a, b, &product) || product > most) throw Refused("a size is too large");
    return product;
}

// A place in the result of `Sizes::evaluate`.
struct Size {
    std::uint32_t slot;
};

class Sizes {
public:
    explicit Sizes(const Value& table);

    // An integer, or the name of an axis or a formula.
    Size parse(const Value& size);

    // Throws `Refused`, with the text of the first condition that fails if one does.
    std::vector<Index> evaluate(const std::vector<Index>& axes) const;

    const std::vector<std::string>& axes() const { return axes_; }

private:
    struct Formula {
        int operation;
        Size result, a, b;
    };
    struct Condition {
        Size holds;
        std::string text;
    };

    Size add(Index value);
    Size define(const std::string& name);

    std::vector<std::string> axes_;  // which have the first slots
    std::vector<Index> initial_;
    std::vector<Formula> formulas_;
    std::vector<Condition> conditions_;
    std::unordered_map<std::string, Size> named_;
    std::unordered_map<Index, Size> literals_;
};

}  // namespace normopt::runtime
