// The C interface: C's types on one side, and on the other no exception.
#include "normopt.h"

#include <pthread.h>

#include <cfenv>
#include <cstdio>
#include <system_error>

#include "cpu/buffer.h"
#include "session.h"

using namespace normopt::runtime;

struct normopt_model {
    normopt_model(const Source& source, int threads) : session(source, threads) {
        const Model& model = session.model;
        for (const auto* side : {&model.inputs, &model.outputs}) {
            for (const TensorSpec& own : *side) {
                normopt_spec spec{own.name.c_str(), to_c(own.dtype), int(own.shape.size()), {}, {}};
                for (int i = 0; i < spec.rank; ++i) spec.shape[i] = own.shape[i], spec.axes[i] = own.axes[i].c_str();
                specs.push_back(spec);
            }
        }
        for (const std::string& label : model.labels) labels.push_back(label.c_str());
        info.input_count = model.inputs.size(), info.inputs = specs.data();
        info.output_count = model.outputs.size(), info.outputs = specs.data() + info.input_count;
        info.label_count = labels.size(), info.labels = labels.data();
        info.interface_json = model.interface_json.c_str();
        info.instruction_set = model.program->kernels.name, info.threads = model.threads;
    }

    const Session session;
    std::vector<normopt_spec> specs;
    std::vector<const char*> labels;
    normopt_info info;
};

namespace {

thread_local char last_error[2048];  // so that reporting a lack of memory takes none

normopt_status fail(normopt_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

// The caller may round another way, flush denormals or trap on an overflow. The kernels' threads inherit this too.
class DefaultArithmetic {
public:
    DefaultArithmetic() { std::fegetenv(&callers_), std::fesetenv(FE_DFL_ENV); }
    ~DefaultArithmetic() { std::fesetenv(&callers_); }

private:
    std::fenv_t callers_;
};

// A thread that is cancelled unwinds its stack, which no function here could survive or report.
class Uncancelled {
public:
    Uncancelled() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
    ~Uncancelled() { pthread_setcancelstate(before_, &before_); }

private:
    int before_;
};

template <class Body>
normopt_status guarded(Body body) noexcept {
    const Uncancelled uncancelled;
    const DefaultArithmetic arithmetic;
    try {
        body();
        return NORMOPT_OK;
    } catch (const std::invalid_argument& error) {
        return fail(NORMOPT_BAD_ARGUMENT, error.what());
    } catch (const std::system_error& error) {
        return fail(NORMOPT_CANNOT_OPEN, error.what());
    } catch (const Refused& error) {
        return fail(NORMOPT_REFUSED, error.what());
    } catch (const BadValues& error) {
        return fail(NORMOPT_DECLINED, error.what());
    } catch (const std::runtime_error& error) {
        return fail(NORMOPT_BAD_FILE, error.what());
    } catch (...) {  // allocation is the only other thing that throws
        return fail(NORMOPT_OUT_OF_MEMORY, "there is not enough memory; use a smaller input or model, or allow more");
    }
}

template <class T>
T* present(T* pointer, const char* name) {
    if (!pointer) throw std::invalid_argument(name + std::string(" is null"));
    return pointer;
}

template <class Open>
normopt_status load(int threads, normopt_model** model, Open open) {
    return guarded([&] {
        *present(model, "model") = nullptr;
        if (threads < 0 || threads > kMostThreads) {
            throw std::invalid_argument("threads must be from 0 to " + std::to_string(kMostThreads));
        }
        *model = new normopt_model(open(), threads);
    });
}

}  // namespace

normopt_status normopt_load(const char* path, int threads, normopt_model** model) {
    return load(threads, model, [&] { return Source(present(path, "path")); });
}

normopt_status normopt_load_memory(const void* data, size_t bytes, int threads, normopt_model** model) {
    return load(threads, model, [&] {
        if (bytes > PTRDIFF_MAX) throw std::invalid_argument("bytes is more than any memory holds");
        return Source(bytes ? present(data, "data") : data, bytes);
    });
}

const normopt_info* normopt_describe(const normopt_model* model) { return model ? &model->info : nullptr; }

normopt_status normopt_output_shapes(const normopt_model* model, const normopt_tensor* inputs, int input_count,
                                     normopt_tensor* outputs, int output_count) {
    return guarded([&] { present(model, "model")->session.output_shapes(inputs, input_count, outputs, output_count); });
}

normopt_status normopt_run(const normopt_model* model, const normopt_tensor* inputs, int input_count,
                           normopt_tensor* outputs, int output_count) {
    return guarded([&] { present(model, "model")->session.run(inputs, input_count, outputs, output_count); });
}

void normopt_free(normopt_model* model) {
    if (model) guarded([&] { delete model, normopt::release_memory(); });
}

const char* normopt_last_error() { return last_error; }
