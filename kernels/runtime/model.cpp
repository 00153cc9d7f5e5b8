#include "model.h"

#include <unordered_set>

#include "cpu/team.h"
#include "loader.h"

namespace normopt::runtime {
namespace {

using Names = std::unordered_set<std::string>;

// The program has accepted these views.
std::vector<TensorSpec> specs_of(const char* side, const Value& table, const Value& interface, const Names& axes) {
    const auto &names = interface.member(side).list(), &views = table[side].list();
    if (names.size() != views.size()) throw Malformed(std::string("the ") + side + " do not have one name each");
    std::vector<TensorSpec> specs;
    for (const Value& view : views) {
        TensorSpec spec{names[specs.size()].text(), Scalar(view.list()[1].choice(kScalars)), {}, {}};
        if (spec.dtype == Scalar::bfloat16) throw Malformed(std::string("the ") + side + " cannot be bfloat16");
        for (const Value& size : view.list()[3].list()) {
            spec.shape.push_back(size.is_text() ? -1 : size.integer(0, kLargest));
            spec.axes.push_back(!size.is_text() ? "" : axes.count(size.text()) ? size.text() : "?");
        }
        specs.push_back(std::move(spec));
    }
    return specs;
}

}  // namespace

Model::Model(const Kernels& kernels, const Source& source, int given_threads)
    : name(source.name()), threads(given_threads ? given_threads : usable_cores()) {
    try {
        const Container container(kernels, source);
        const Value& table = container.program.member("table");
        program = load(kernels, table, container.constants, source, threads);
        read_interface(table, container.program.member("interface"));
        interface_json = container.interface_json;
    } catch (const Malformed& error) {
        damaged(error.what());
    }
    if (program->sizes.axes().empty()) {  // then all can be checked at once
        std::vector<Shape> shapes;
        for (const TensorSpec& input : inputs) shapes.push_back(input.shape);
        bind(shapes);
    }
}

void Model::read_interface(const Value& table, const Value& interface) {
    const Names axes(program->sizes.axes().begin(), program->sizes.axes().end());
    inputs = specs_of("inputs", table, interface, axes), outputs = specs_of("outputs", table, interface, axes);
    Names open, names, buffers;
    for (const Value& view : table["inputs"].list()) {
        buffers.insert(view.list()[0].text());
        for (const Value& size : view.list()[3].list()) {
            if (size.is_text()) open.insert(size.text());
        }
    }
    for (const TensorSpec& input : inputs) names.insert(input.name);
    if (open != axes) throw Malformed("the inputs' open sizes are not the program's axes");
    if (std::min(names.size(), buffers.size()) < inputs.size())
        throw Malformed("two inputs have the same name or buffer");

    const Value& metadata = interface["metadata"];
    if (metadata.is_null() || metadata["labels"].is_null()) return;
    within("'labels'", [&] {
        for (const Value& label : metadata["labels"].list()) labels.push_back(label.text());
    });
}

std::shared_ptr<Binding> Model::bind(const std::vector<Shape>& shapes, bool separate) const {
    const std::vector<Index> sizes = axis_sizes(shapes);
    std::shared_ptr<Binding> binding;
    try {
        binding = std::make_shared<Binding>(program, sizes, separate);
    } catch (const Refused& reason) {
        sizes.empty() ? damaged(reason.what()) : refuse(sizes.data(), reason);
    }
    for (const Operand input : program->inputs) {
        if (!binding->fills_its_buffer(input)) damaged("an input is not dense");
    }
    return binding;
}

void Model::run(const Binding& binding, const std::vector<std::uintptr_t>& externals, const RunOptions& options) const {
    try {
        binding.run(externals, options);
    } catch (const Refused& reason) {
        refuse(binding.bound().sizes.data(), reason);
    } catch (const Declined& declined) {
        throw BadValues(name + " cannot take these values: " + declined.reason + ". Check the input for NaNs.");
    }
}

// In the program's order.
std::vector<Index> Model::axis_sizes(const std::vector<Shape>& shapes) const {
    if (shapes.size() != inputs.size()) throw std::invalid_argument(takes() + "got " + std::to_string(shapes.size()));
    std::unordered_map<std::string, Index> found;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
        const TensorSpec& spec = inputs[i];
        const Shape& shape = shapes[i];
        const auto wrong = [&](const std::string& more) {
            return Refused(takes() + spec.name + " has the shape " + listed(shape.data(), shape.size()) + more);
        };
        if (shape.size() != spec.shape.size()) throw wrong("");
        for (std::size_t axis = 0; axis < shape.size(); ++axis) {
            if (spec.shape[axis] < 0) {
                const Index size = found.emplace(spec.axes[axis], shape[axis]).first->second;
                if (size != shape[axis])
                    throw wrong(", and " + spec.axes[axis] + " is " + std::to_string(size) + " elsewhere");
            } else if (spec.shape[axis] != shape[axis]) {
                throw wrong(". For another size, convert the model with that axis in --dynamic.");
            }
        }
    }
    std::vector<Index> sizes;
    for (const std::string& axis : program->sizes.axes()) sizes.push_back(found[axis]);
    return sizes;
}

std::string Model::takes() const {
    std::string text = name + " takes (";
    for (const TensorSpec& spec : inputs) {
        text += (&spec == inputs.data() ? "" : ", ") + spec.name + ": " + kScalars[int(spec.dtype)] + "[";
        for (std::size_t i = 0; i < spec.shape.size(); ++i) {
            text += (i ? ", " : "") + (spec.shape[i] < 0 ? spec.axes[i] : std::to_string(spec.shape[i]));
        }
        text += "]";
    }
    return text + "), but ";
}

void Model::refuse(const Index* sizes, const Refused& reason) const {
    std::string given;
    for (const std::string& axis : program->sizes.axes()) {
        given += (given.empty() ? "" : ", ") + axis + "=" + std::to_string(*sizes++);
    }
    throw Refused(name + " does not hold for " + (given.empty() ? "this input" : given) +
                  ". This fails: " + reason.what());
}

void Model::damaged(const std::string& reason) const {
    throw BadFile(name + " is damaged or malformed: " + reason.substr(0, 400) +
                  ". Copy it again, or convert the model again.");
}

}  // namespace normopt::runtime
