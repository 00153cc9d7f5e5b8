#include "json.h"

#include <charconv>
#include <locale>
#include <sstream>

namespace normopt::runtime {
namespace {

constexpr int kDeepest = 256;

struct Parser {
    [[noreturn]] void fail() const { throw Malformed(std::string(what) + " is not JSON, or is nested too deeply"); }

    char peek() const { return at < text.size() ? text[at] : 0; }
    char next() { return at < text.size() ? text[at++] : (fail(), 0); }
    bool take(char letter) { return peek() == letter && ++at; }
    bool take(std::string_view word) { return text.substr(at, word.size()) == word && (at += word.size()); }

    bool mark(char letter) {
        skip_space();
        return take(letter);
    }

    void skip_space() {
        while (take(' ') || take('\n') || take('\r') || take('\t')) continue;
    }

    // Calls `item` for each, up to the closing bracket.
    template <class Item>
    void items(char closing, Item item) {
        if (mark(closing)) return;
        do item();
        while (mark(','));
        if (!take(closing)) fail();
    }

    Value value(int depth) {
        if (depth > kDeepest) fail();
        if (mark('[')) {
            Value::List list;
            items(']', [&] { list.push_back(value(depth + 1)); });
            return Value(std::move(list));
        }
        if (take('{')) {
            Value::Map map;
            items('}', [&] {
                std::string key = string();
                if (!mark(':')) fail();
                const std::size_t start = at;
                map.emplace_back(std::move(key), value(depth + 1));
                if (members && !depth) members->emplace(map.back().first, text.substr(start, at - start));
            });
            return Value(std::move(map));
        }
        if (peek() == '"') return Value(string());
        if (peek() == '-' || is_digit()) return number();
        if (take("true")) return Value(true);
        if (take("false")) return Value(false);
        if (take("null")) return {};
        fail();
    }

    bool is_digit() const { return '0' <= peek() && peek() <= '9'; }

    void digits() {
        if (!is_digit()) fail();
        while (is_digit()) ++at;
    }

    Value number() {
        const char* const first = text.data() + at;
        take('-');
        if (!take('0')) digits();
        if (take('.')) digits();
        if (take('e') || take('E')) {
            if (!take('+')) take('-');
            digits();
        }
        const char* const end = text.data() + at;
        Index integer;
        if (const auto read = std::from_chars(first, end, integer); read.ptr == end && read.ec == std::errc()) {
            return Value(integer);
        }
        std::istringstream stream(std::string(first, end));
        stream.imbue(std::locale::classic());  // the program's own may have a decimal comma
        stream.exceptions(std::ios::badbit);   // or it would swallow std::bad_alloc
        double real;
        if (!(stream >> real)) fail();
        return Value(real);
    }

    std::string string() {
        if (!mark('"')) fail();
        std::string result;
        for (unsigned char letter; (letter = next()) != '"';) {
            if (letter < ' ') fail();
            if (letter != '\\') {
                result += letter;
            } else if (take('u')) {
                append_utf8(result, code_point());
            } else {
                const std::size_t found = std::string_view("\"\\/bfnrt").find(next());
                found == std::string_view::npos ? fail() : void(result += "\"\\/\b\f\n\r\t"[found]);
            }
        }
        return result;
    }

    unsigned code_unit() {
        unsigned unit = 0;
        const std::string_view hex = text.substr(at, 4);
        if (std::from_chars(hex.data(), hex.data() + hex.size(), unit, 16).ptr - hex.data() != 4) fail();
        at += 4;
        return unit;
    }

    // Python writes a lone surrogate for a byte of a file's name that is not UTF-8.
    unsigned code_point() {
        const unsigned high = code_unit();
        if (high >> 11 != 0xd800 >> 11) return high;
        const std::size_t before = at;
        if (high < 0xdc00 && take("\\u")) {
            if (const unsigned low = code_unit() - 0xdc00; low < 0x400) return 0x10000 + ((high - 0xd800) << 10) + low;
        }
        at = before;
        return 0xfffd;
    }

    static void append_utf8(std::string& to, unsigned point) {
        int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        to += char((more ? 0xff80 >> more : 0) | point >> 6 * more);
        while (more--) to += char(0x80 | (point >> 6 * more & 0x3f));
    }

    const std::string_view text;
    const char* const what;
    JsonMembers* const members;
    std::size_t at = 0;
};

}  // namespace

Value parse_json(std::string_view text, const char* what, JsonMembers* members) {
    Parser parser{text, what, members};
    Value value = parser.value(0);
    parser.skip_space();
    if (parser.at != text.size()) parser.fail();
    return value;
}

}  // namespace normopt::runtime
