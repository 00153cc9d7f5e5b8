#include "program.h"

#include <algorithm>

namespace normopt::runtime {

Program::Program(const Kernels& kernels, const Value& table, const Constants& constants, Filters given_filters)
    : kernels(kernels), filters(std::move(given_filters)), sizes(table) {
    for (const auto& [name, filter] : filters) {
        if (&filter->kernels != &kernels) throw Malformed(std::string("expected: ") + kernels.name + " filter");
    }
    within("buffers", [&] {
        const auto& buffers = table["buffers"].map();
        for (const auto& [name, buffer] : buffers) add_memory(name, {Memory::arena, sizes.parse(buffer["bytes"])});
        for (std::size_t i = 0; i < buffers.size(); ++i) {
            if (const Value& name = buffers[i].second["reuses"]; !name.is_null())
                memories[i].reuses = find_memory(name.text());
        }
    });
    for (const auto& [name, constant] : constants) {
        add_memory(name, {Memory::constant, sizes.parse(Value(constant.bytes)), constant.data});
    }
    within("inputs", [&] {
        for (const Value& view : table["inputs"].list())
            inputs.push_back(add_external(view, "an input", Memory::input));
    });
    within("outputs", [&] {
        for (const Value& view : table["outputs"].list()) {
            outputs.push_back(add_external(view, "an output", Memory::output));
        }
    });
    for (const Value& entry : *within("steps", [&] { return &table["steps"].list(); })) add_step(entry);
    find_what_varies();
}

// A buffer that does not vary is complete before any other step reads it, and its steps write nothing else.
void Program::find_what_varies() {
    std::vector<bool> is_read(memories.size());
    for (Memory& memory : memories) memory.varies = memory.kind == Memory::input || memory.kind == Memory::output;
    for (const Step& step : steps) {
        const View *first = views.data() + step.first_view, *end = views.data() + step.end_view;
        const bool writes_more = std::count_if(first, end, [](const View& x) { return x.use == Use::write; }) > 1;
        for (const View* x = first; x != end; ++x) {
            Memory& memory = memories[x->memory];
            if (x->use == Use::any) memory.varies |= memory.kind != Memory::constant;
            if (x->use == Use::write) memory.varies |= writes_more || is_read[x->memory];
        }
        for (const View* x = first; x != end; ++x) is_read[x->memory] = is_read[x->memory] || x->use == Use::read;
    }
    for (const Step& step : steps) {
        const View *first = views.data() + step.first_view, *end = views.data() + step.end_view;
        const bool varies = std::any_of(first, end, [&](const View& x) { return memories[x.memory].varies; });
        for (const View* x = first; x != end; ++x) memories[x->memory].varies |= varies && x->use == Use::write;
    }
}

void Program::add_memory(const std::string& name, Memory memory) {
    if (!named_.emplace(name, memories.size()).second) throw Malformed(in_quotes(name) + " is defined twice");
    memories.push_back(memory);
}

int Program::find_memory(const std::string& name) const {
    const auto found = named_.find(name);
    if (found == named_.end()) throw Malformed("no buffer or constant is named " + in_quotes(name));
    return found->second;
}

Operand Program::add_view(const Value& view, const char* role, Use use) {
    const auto &parts = view.list(5), &shape = parts[3].list(), &strides = parts[4].list(shape.size());
    if (shape.size() > kMostAxes) throw Malformed("a view has too many axes");
    const int index = find_memory(parts[0].text()), rank = shape.size();
    const Scalar dtype = Scalar(parts[1].choice(kScalars));
    Memory& memory = memories[index];
    if (use == Use::write && (memory.kind == Memory::input || memory.kind == Memory::constant)) {
        throw Malformed(in_quotes(parts[0].text()) + " is an input or a constant, and cannot be written");
    }
    if (use != Use::any && std::uintptr_t(memory.data.get()) % bytes_of(dtype)) {
        throw Malformed(in_quotes(parts[0].text()) + " is not aligned to its dtype");
    }
    if (!steps.empty()) {
        memory.last = steps.size() - 1;
        if (memory.first < 0) memory.first = memory.last;
    }
    views.push_back({role, use, index, rank, dtype, sizes.parse(parts[2]), dimensions.size()});
    for (const Value& size : shape) dimensions.push_back(sizes.parse(size));
    for (const Value& stride : strides) dimensions.push_back(sizes.parse(stride));
    return {int(views.size() - 1), rank, dtype};
}

Operand Program::add_external(const Value& view, const char* role, Memory::Kind kind) {
    const Operand operand = add_view(view, role, Use::any);
    Memory& memory = memories[views.back().memory];
    if (memory.kind == Memory::arena) {
        memory.kind = kind, memory.external = externals.size();
        externals.push_back(views.back().memory);
    }
    if (memory.kind != kind)
        throw Malformed(in_quotes(view.list()[0].text()) + " is a constant, or an input's already");
    return operand;
}

void Program::add_step(const Value& entry) {
    std::string label = "step " + std::to_string(steps.size());
    label += within(label, [&] { return " (" + entry["kernel"].text() + ")"; });
    Step& step = steps.emplace_back(Step{label, views.size(), 0, false, {}});
    within(label, [&] {
        Fields fields(*this, entry);
        step.bind = adapt(fields);
        fields.require_all_read();
    });
    step.end_view = views.size();
}

}  // namespace normopt::runtime
