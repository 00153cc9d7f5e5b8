// All that the Python binding calls in the library, which exports nothing but normopt.h. The two share C++ types, so
// they must come from the same source: `normopt_internals` checks that.
#pragma once

#include "model.h"

namespace normopt::runtime {

struct Internals {
    std::vector<const Kernels*> (*runnable_builds)();
    const Microkernel& (*choose_microkernel)(const Kernels&, const Value& dtype);
    int (*usable_cores)();
    void (*borrow_threads)(void*, void*, void*, void*, void*);
    std::shared_ptr<float> (*allocate)(Index floats);
    void (*release_memory)();

    std::shared_ptr<Filter> (*pack_filter)(const Kernels&, const Value& description, const Constant& weight,
                                           int threads);
    std::shared_ptr<Program> (*parse_program)(const Kernels&, const Value& table, const Constants&, Filters);
    void (*release_arenas)(const Program&);
    std::shared_ptr<Binding> (*bind_program)(std::shared_ptr<const Program>, const std::vector<Index>& axes,
                                             bool separate);
    void (*run_binding)(const Binding&, const std::vector<std::uintptr_t>& externals, const RunOptions&);

    std::shared_ptr<Model> (*load_model)(const Kernels&, const std::string& path, int threads);
    decltype(&Model::bind) bind_model;
    decltype(&Model::run) run_model;
};

}  // namespace normopt::runtime
