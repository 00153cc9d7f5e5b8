#include "sizes.h"

#include <algorithm>
#include <limits>

namespace normopt::runtime {
namespace {

enum Operator { kAdd, kSub, kMul, kFloorDiv, kMod, kMin, kMax, kEq, kNe, kLe, kLt, kAnd, kOr };
constexpr const char* kOperators[] = {"add", "sub", "mul", "floordiv", "mod", "min", "max",
                                      "eq",  "ne",  "le",  "lt",       "and", "or"};

// The result of an overflow or a division by 0. It spreads as a NaN does, so that the conditions can speak first.
constexpr Index kUndefined = std::numeric_limits<Index>::min();

Index apply(Operator operation, Index a, Index b) {
    if (operation == kAnd && (!a || !b)) return 0;
    if (a == kUndefined || b == kUndefined) return kUndefined;
    const auto rounds_up = [=] { return a % b && (a < 0) != (b < 0); };  // where C++ and Python differ
    Index result;
    switch (operation) {
        case kAdd:
            return __builtin_add_overflow(a, b, &result) ? kUndefined : result;
        case kSub:
            return __builtin_sub_overflow(a, b, &result) ? kUndefined : result;
        case kMul:
            return __builtin_mul_overflow(a, b, &result) ? kUndefined : result;
        case kFloorDiv:
            return b ? a / b - rounds_up() : kUndefined;
        case kMod:
            return b ? a % b + (rounds_up() ? b : 0) : kUndefined;
        case kMin:
            return std::min(a, b);
        case kMax:
            return std::max(a, b);
        case kEq:
            return a == b;
        case kNe:
            return a != b;
        case kLe:
            return a <= b;
        case kLt:
            return a < b;
        case kAnd:
            return a && b;
        case kOr:
            return a || b;
    }
    return kUndefined;
}

}  // namespace

Sizes::Sizes(const Value& table) {
    within("axes", [&] {
        for (const Value& axis : table["axes"].list()) define(axes_.emplace_back(axis.text()));
    });
    within("sizes", [&] {
        for (const Value& entry : table["sizes"].list()) {
            const auto& parts = entry.list(4);
            const Size a = parse(parts[2]), b = parse(parts[3]);
            formulas_.push_back({parts[1].choice(kOperators), define(parts[0].text()), a, b});
        }
    });
    within("conditions", [&] {
        for (const Value& entry : table["conditions"].list()) {
            conditions_.push_back({parse(entry.list(2)[0]), entry.list(2)[1].text()});
        }
    });
}

Size Sizes::add(Index value) {
    initial_.push_back(value);
    return {std::uint32_t(initial_.size() - 1)};
}

Size Sizes::define(const std::string& name) {
    const Size size = add(0);
    if (!named_.emplace(name, size).second) throw Malformed(in_quotes(name) + " is defined twice");
    return size;
}

Size Sizes::parse(const Value& size) {
    if (size.is_text()) {
        const auto found = named_.find(size.text());
        if (found == named_.end()) throw Malformed("no axis or earlier size is named " + in_quotes(size.text()));
        return found->second;
    }
    const auto [found, added] = literals_.try_emplace(size.integer());
    return added ? found->second = add(size.integer()) : found->second;
}

std::vector<Index> Sizes::evaluate(const std::vector<Index>& axes) const {
    if (axes.size() != axes_.size()) {
        throw Refused("the program has " + std::to_string(axes_.size()) + " axes, not " + std::to_string(axes.size()));
    }
    std::vector<Index> values = initial_;
    for (std::size_t i = 0; i < axes.size(); ++i) {
        if ((values[i] = axes[i]) < 1) throw Refused(axes_[i] + " >= 1");
    }
    for (const Formula& f : formulas_) {
        values[f.result.slot] = apply(Operator(f.operation), values[f.a.slot], values[f.b.slot]);
    }
    for (const Condition& condition : conditions_) {
        if (!values[condition.holds.slot]) throw Refused(condition.text);
    }
    if (std::count(values.begin(), values.end(), kUndefined)) throw Refused("a size overflows, or is divided by 0");
    return values;
}

}  // namespace normopt::runtime
