#include "session.h"

#include "builds.h"
#include "cpu/buffer.h"
#include "cpu/fork_safe.h"
#include "cpu/team.h"

namespace normopt::runtime {
namespace {

constexpr std::size_t kKeptBindings = 64;

Index dense_bytes(const Tensor& x) { return x.elements() * bytes_of(x.dtype); }

void describe(const Tensor& y, normopt_tensor& given) {
    given.dtype = to_c(y.dtype), given.rank = y.rank;
    std::copy_n(y.shape, y.rank, given.shape);
}

// The part of one of the caller's buffers that a run touches.
struct Span {
    Span(const normopt_tensor& given, const Tensor& x, const std::string& name)
        : begin(std::uintptr_t(given.data)), end(begin + dense_bytes(x)), name(name) {
        if (begin == end) return;
        if (!begin) throw std::invalid_argument("the data of " + name + " is null");
        if (given.bytes < end - begin) {
            throw std::invalid_argument(name + " has the shape " + listed(x.shape, x.rank) + " and needs " +
                                        std::to_string(end - begin) + " bytes, but its `bytes` is " +
                                        std::to_string(given.bytes));
        }
        if (const Index unit = std::min<Index>(8, bytes_of(x.dtype)) >> (x.dtype == Scalar::complex64); begin % unit) {
            throw std::invalid_argument("the data of " + name + " is not aligned to " + std::to_string(unit) +
                                        " bytes");
        }
    }

    bool overlaps(const Span& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }

    std::uintptr_t begin, end;
    const std::string& name;
};

// A program leaves an output in the layout that suits it, such as channels-last.
void copy_densely(const Kernels& kernels, const Tensor& y, std::uintptr_t from, void* to, int threads) {
    const bool is_complex = y.dtype == Scalar::complex64 || y.dtype == Scalar::complex128;
    const Index parts = 1 + is_complex;
    std::vector<Index> sizes{1, 1}, strides{0, 0};  // the kernels take at least two axes
    const auto add_axis = [&](Index size, Index stride) {
        if (size == 1) return;
        if (strides.back() != size * stride) sizes.push_back(1), strides.emplace_back();
        sizes.back() *= size, strides.back() = stride;
    };
    for (int axis = 0; axis < y.rank; ++axis) add_axis(y.shape[axis], y.strides[axis] * parts);
    add_axis(parts, 1);
    std::vector<Index> dense(sizes.size(), 1);
    for (std::size_t axis = sizes.size() - 1; axis > 0; --axis) dense[axis - 1] = dense[axis] * sizes[axis];

    if (y.dtype != Scalar::float32) {
        return kernels.take(sizes, reinterpret_cast<const void*>(from), strides.data(), {}, to, dense.data(),
                            bytes_of(y.dtype) / parts, false, threads);
    }
    std::vector<Index> tensors{Index(from)};
    tensors.insert(tensors.end(), strides.begin(), strides.end());
    tensors.push_back(reinterpret_cast<Index>(to));
    tensors.insert(tensors.end(), dense.begin(), dense.end());
    kernels.pointwise(sizes, tensors, {ValueType::float32, ValueType::float32}, {Index(Operation::copy), 0, 0, 0},
                      threads);
}

}  // namespace

Session::Session(const Source& source, int threads) : model(chosen_build(), source, threads) {
    for (const auto* side : {&model.inputs, &model.outputs}) {
        for (const TensorSpec& spec : *side) {
            if (spec.shape.size() <= NORMOPT_MAX_RANK) continue;
            throw BadFile(model.name + " has a tensor of more than NORMOPT_MAX_RANK axes: " + spec.name +
                          ". Reshape it in the model.");
        }
    }
}

std::shared_ptr<const Binding> Session::bind(const normopt_tensor* inputs, int input_count,
                                             const normopt_tensor* outputs, int output_count) const {
    const auto wrong = [&](const std::string& fault) { return std::invalid_argument(model.takes() + fault); };
    if (input_count != int(model.inputs.size())) throw wrong("input_count is " + std::to_string(input_count));
    if (output_count != int(model.outputs.size())) {
        throw std::invalid_argument("output_count is " + std::to_string(output_count) + ", but must be " +
                                    std::to_string(model.outputs.size()) + " for " + model.name);
    }
    if ((input_count && !inputs) || (output_count && !outputs))
        throw std::invalid_argument("inputs or outputs is null");
    std::vector<Shape> shapes;
    for (const TensorSpec& spec : model.inputs) {
        const normopt_tensor& x = inputs[shapes.size()];
        unsigned dtype;  // C may have stored any number there
        std::memcpy(&dtype, &x.dtype, sizeof dtype);
        if (dtype != unsigned(to_c(spec.dtype))) {
            throw wrong(spec.name + (dtype - 1 < std::size(kScalars) ? std::string(" is ") + kScalars[dtype - 1]
                                                                     : " has no dtype"));
        }
        if (x.rank < 0 || x.rank > NORMOPT_MAX_RANK) throw wrong(spec.name + " has the rank " + std::to_string(x.rank));
        shapes.emplace_back(x.shape, x.shape + x.rank);
    }
    {
        const std::lock_guard lock(fork_safe_mutex);
        const auto found =
            std::find_if(recent_.begin(), recent_.end(), [&](const auto& kept) { return kept.first == shapes; });
        if (found != recent_.end()) return recent_.splice(recent_.begin(), recent_, found), found->second;
    }
    // Made and destroyed outside the lock.
    decltype(recent_) fresh{{shapes, model.bind(shapes)}}, dropped;
    const std::lock_guard lock(fork_safe_mutex);
    recent_.splice(recent_.begin(), fresh);
    if (recent_.size() > kKeptBindings) dropped.splice(dropped.begin(), recent_, std::prev(recent_.end()));
    return recent_.front().second;
}

void Session::output_shapes(const normopt_tensor* inputs, int input_count, normopt_tensor* outputs,
                            int output_count) const {
    const auto binding = bind(inputs, input_count, outputs, output_count);
    for (int i = 0; i < output_count; ++i) {
        const Tensor y = binding->bound()[model.program->outputs[i]];
        describe(y, outputs[i]), outputs[i].bytes = dense_bytes(y);
    }
}

void Session::run(const normopt_tensor* inputs, int input_count, normopt_tensor* outputs, int output_count) const {
    const auto binding = bind(inputs, input_count, outputs, output_count);
    const Program& program = *model.program;
    const Bound& at = binding->bound();
    std::vector<Span> spans;
    std::vector<std::uintptr_t> externals(program.externals.size());
    const auto external_of = [&](const Tensor& x) -> std::uintptr_t& { return externals[x.address.region - 1]; };
    for (int i = 0; i < input_count; ++i) {
        externals[i] = spans.emplace_back(inputs[i], at[program.inputs[i]], model.inputs[i].name).begin;
    }
    for (int i = 0; i < output_count; ++i) {
        const Tensor y = at[program.outputs[i]];
        const Span span(outputs[i], y, model.outputs[i].name);
        for (const Span& other : spans) {
            if (span.overlaps(other))
                throw std::invalid_argument("the data of " + span.name + " overlaps that of " + other.name);
        }
        spans.push_back(span);
        if (binding->fills_its_buffer(program.outputs[i])) external_of(y) = span.begin;
    }
    std::list<Buffer> own;
    for (std::size_t i = input_count; i < externals.size(); ++i) {
        const Index floats = ceil_div(binding->bytes(program.externals[i]), sizeof(float));
        if (!externals[i] && floats) externals[i] = std::uintptr_t(own.emplace_back(floats).data());
    }

    model.run(*binding, externals, {model.threads, {}, {}});
    for (int i = 0; i < output_count; ++i) {
        const Tensor y = at[program.outputs[i]];
        describe(y, outputs[i]);
        if (y.elements() && external_of(y) != std::uintptr_t(outputs[i].data)) {
            copy_densely(program.kernels, y, external_of(y) + y.address.bytes, outputs[i].data, model.threads);
        }
    }
}

}  // namespace normopt::runtime
