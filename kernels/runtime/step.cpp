#include "step.h"

#include <algorithm>

#include "program.h"

namespace normopt::runtime {

const Value& Fields::operator[](const char* name) {
    read_.push_back(name);
    return entry_[name];
}

Operand Fields::operand(const Value& value, const char* name, Use use, Ranks ranks, Dtypes dtypes) {
    return within(name, [&] {
        const Operand x = program_.add_view(value, name, use);
        program_.views[x.view].may_be_empty = may_be_empty;
        if (x.rank < ranks.least || x.rank > ranks.most) throw Malformed("cannot have rank " + std::to_string(x.rank));
        const bool taken =
            dtypes.size() ? std::count(dtypes.begin(), dtypes.end(), x.dtype) : x.dtype == Scalar::float32;
        if (!taken && use != Use::any) throw Malformed(std::string("cannot be ") + kScalars[int(x.dtype)]);
        return x;
    });
}

Operand Fields::input(const char* name, Ranks ranks, Dtypes dtypes) {
    return operand((*this)[name], name, Use::read, ranks, dtypes);
}

Operand Fields::optional(const char* name, Ranks ranks, Dtypes dtypes) {
    return (*this)[name].is_null() ? Operand{} : input(name, ranks, dtypes);
}

Operand Fields::output(const char* name, Ranks ranks, Dtypes dtypes) {
    return operand((*this)[name], name, Use::write, ranks, dtypes);
}

std::vector<Operand> Fields::inputs(const char* name, Ranks ranks, Dtypes dtypes) {
    std::vector<Operand> operands;
    for (const Value& view : (*this)[name].list()) operands.push_back(operand(view, name, Use::read, ranks, dtypes));
    return operands;
}

std::vector<Operand> Fields::host_views(const char* name) {
    program_.steps.back().on_host = true;
    std::vector<Operand> operands;
    for (const Value& view : (*this)[name].list())
        operands.push_back(operand(view, name, Use::any, {0, kMostAxes}, {}));
    return operands;
}

Size Fields::size(const Value& value) { return program_.sizes.parse(value); }

std::array<Size, 2> Fields::pair(const char* name) {
    return within(name, [&] {
        const auto& both = (*this)[name].list(2);
        return std::array{size(both[0]), size(both[1])};
    });
}

bool Fields::flag(const char* name) {
    return within(name, [&] { return (*this)[name].flag(); });
}

double Fields::number(const char* name) {
    return within(name, [&] { return (*this)[name].number(); });
}

Activation Fields::activation(const char* name) {
    const Value& value = (*this)[name];
    return value.is_null() ? Activation::none : Activation(within(name, [&] { return value.choice(kActivations); }));
}

const Filter& Fields::filter(const char* name) {
    const std::string key = within(name, [&] { return (*this)[name].text(); });
    const auto found = program_.filters.find(key);
    if (found == program_.filters.end()) throw Malformed("no filter is named " + in_quotes(key));
    return *found->second;
}

const Kernels& Fields::kernels() const { return program_.kernels; }

void Fields::require_all_read() const {
    for (const auto& [name, value] : entry_.map()) {
        if (!value.is_null() && !std::count(read_.begin(), read_.end(), name)) {
            throw Malformed("this runtime knows no field " + in_quotes(name));
        }
    }
}

}  // namespace normopt::runtime
