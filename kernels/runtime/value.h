// What JSON can hold. Each accessor throws `Malformed` if the value is of another kind.
#pragma once

#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "cpu/kernels.h"
#include "errors.h"

namespace normopt::runtime {

class Value {
public:
    using List = std::vector<Value>;
    using Map = std::vector<std::pair<std::string, Value>>;

    Value() = default;
    template <class T>
    explicit Value(T content) : content_(std::move(content)) {}

    bool is_null() const { return std::holds_alternative<std::monostate>(content_); }
    bool is_text() const { return std::holds_alternative<std::string>(content_); }

    bool flag() const;
    Index integer() const;
    Index integer(Index least, Index most) const;
    double number() const;
    const std::string& text() const;
    const List& list() const;
    const List& list(std::size_t length) const;
    const Map& map() const;

    // A map's entry, or null. It searches, so walk a long map instead.
    const Value& operator[](std::string_view key) const;

    // Likewise, but it must be there.
    const Value& member(const char* key) const;

    // The place of this text among `names`.
    template <std::size_t count>
    int choice(const char* const (&names)[count]) const {
        return choice(names, count);
    }

private:
    int choice(const char* const* names, std::size_t count) const;
    template <class T>
    const T& as(const char* kind) const;

    std::variant<std::monostate, bool, Index, double, std::string, List, Map> content_;
};

}  // namespace normopt::runtime
