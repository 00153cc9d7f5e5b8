#include "value.h"

namespace normopt::runtime {

template <class T>
const T& Value::as(const char* kind) const {
    constexpr const char* kKinds[] = {"nothing", "a bool", "an integer", "a float", "a string", "a list", "a map"};
    if (const T* content = std::get_if<T>(&content_)) return *content;
    throw Malformed(std::string("expected ") + kind + ", found " + kKinds[content_.index()]);
}

bool Value::flag() const { return as<bool>("a bool"); }
Index Value::integer() const { return as<Index>("an integer"); }
double Value::number() const { return std::holds_alternative<Index>(content_) ? integer() : as<double>("a number"); }
const std::string& Value::text() const { return as<std::string>("a string"); }
const Value::List& Value::list() const { return as<List>("a list"); }
const Value::Map& Value::map() const { return as<Map>("a map"); }

Index Value::integer(Index least, Index most) const {
    if (least <= integer() && integer() <= most) return integer();
    throw Malformed(std::to_string(integer()) + " is not from " + std::to_string(least) + " to " +
                    std::to_string(most));
}

const Value::List& Value::list(std::size_t length) const {
    if (list().size() == length) return list();
    throw Malformed("expected a list of " + std::to_string(length) + ", found one of " + std::to_string(list().size()));
}

const Value& Value::operator[](std::string_view key) const {
    static const Value null;
    for (const auto& [name, value] : map()) {
        if (name == key) return value;
    }
    return null;
}

const Value& Value::member(const char* key) const {
    if (const Value& value = (*this)[key]; !value.is_null()) return value;
    throw Malformed(in_quotes(key) + " is missing");
}

int Value::choice(const char* const* names, std::size_t count) const {
    for (std::size_t i = 0; i < count; ++i) {
        if (text() == names[i]) return i;
    }
    std::string message = in_quotes(text()) + " is none of";
    for (std::size_t i = 0; i < count; ++i) message += (i ? ", " : " ") + std::string(names[i]);
    throw Malformed(message);
}

}  // namespace normopt::runtime
