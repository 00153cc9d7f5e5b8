#include "internals.h"

#include "builds.h"
#include "cpu/buffer.h"
#include "cpu/team.h"
#include "normopt.h"

namespace normopt::runtime {
namespace {

constexpr Internals kInternals{
    runnable_builds,
    [](const Kernels& kernels, const Value& dtype) -> const Microkernel& {
        return choose_microkernel(kernels, Scalar(dtype.choice(kScalars)));
    },
    usable_cores,
    borrow_threads,
    [](Index floats) {
        const auto buffer = std::make_shared<Buffer>(floats);
        return std::shared_ptr<float>(buffer, buffer->data());
    },
    release_memory,
    [](const Kernels& kernels, const Value& description, const Constant& weight, int threads) {
        const auto filter = std::make_shared<Filter>(kernels, description);
        filter->pack(weight.data.get(), weight.bytes, threads);
        return filter;
    },
    [](const Kernels& kernels, const Value& table, const Constants& constants, Filters filters) {
        return std::make_shared<Program>(kernels, table, constants, std::move(filters));
    },
    [](const Program& program) { program.arenas.release(); },
    [](std::shared_ptr<const Program> program, const std::vector<Index>& axes, bool separate) {
        return std::make_shared<Binding>(std::move(program), axes, separate);
    },
    [](const Binding& binding, const std::vector<std::uintptr_t>& externals, const RunOptions& options) {
        binding.run(externals, options);
    },
    [](const Kernels& kernels, const std::string& path, int threads) {
        return std::make_shared<Model>(kernels, Source(path), threads);
    },
    &Model::bind,
    &Model::run,
};

}  // namespace
}  // namespace normopt::runtime

const void* normopt_internals(const char* stamp) {
    return stamp && !std::strcmp(stamp, NORMOPT_STAMP) ? &normopt::runtime::kInternals : nullptr;
}
