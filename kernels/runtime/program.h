// A table of kernel calls, parsed and checked as far as it can be without a shape. docs/native-file.md describes it.
#pragma once

#include "arenas.h"
#include "step.h"

namespace normopt::runtime {

struct Constant {
    std::shared_ptr<const void> data;
    Index bytes;
};

using Constants = std::unordered_map<std::string, Constant>;
using Filters = std::unordered_map<std::string, std::shared_ptr<const Filter>>;

// A buffer or a constant.
struct Memory {
    enum Kind { arena, input, output, constant };

    Kind kind;
    Size bytes;
    std::shared_ptr<const void> data = nullptr;  // of a constant
    int external = -1;                           // its place among the caller's buffers
    int reuses = -1;
    int first = -1, last = -1;  // of the steps that name it
    bool varies = false;        // whether calls at one shape can leave different values in it
};

struct Step {
    std::string label;
    std::size_t first_view, end_view;
    bool on_host;
    Binder bind;
};

class Program {
public:
    // Throws `Malformed`.
    Program(const Kernels& kernels, const Value& table, const Constants& constants, Filters filters);

    Operand add_view(const Value& view, const char* role, Use use);
    int find_memory(const std::string& name) const;

    const Kernels& kernels;
    const Filters filters;
    Sizes sizes;
    std::vector<Memory> memories;
    std::vector<View> views;
    std::vector<Size> dimensions;
    std::vector<Operand> inputs, outputs;
    std::vector<int> externals;  // memories
    std::vector<Step> steps;
    mutable Arenas arenas;

private:
    void add_memory(const std::string& name, Memory memory);
    Operand add_external(const Value& view, const char* role, Memory::Kind kind);
    void add_step(const Value& entry);
    void find_what_varies();

    std::unordered_map<std::string, int> named_;
};

}  // namespace normopt::runtime
