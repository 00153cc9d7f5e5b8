// A `.normopt` file, loaded. The C interface and Python's `load` are both thin layers over this.
#pragma once

#include "binding.h"
#include "source.h"

namespace normopt::runtime {

using Shape = std::vector<Index>;

constexpr int kMostThreads = 4096;

// An input or an output.
struct TensorSpec {
    std::string name;
    Scalar dtype;
    Shape shape;                    // -1 for a size that is open
    std::vector<std::string> axes;  // the name of each open size, or "?" if it is computed from the others
};

// Several threads may use one at once.
class Model {
public:
    // 0 threads mean one for each usable core. It does not keep the source. Throws `BadFile`.
    Model(const Kernels& kernels, const Source& source, int threads);

    // Takes the shape of each input. Input i is then external buffer i, and dense. Throws `Refused` or `BadFile`.
    std::shared_ptr<Binding> bind(const std::vector<Shape>& shapes, bool separate = false) const;

    // Throws `Refused` or `BadValues`.
    void run(const Binding& binding, const std::vector<std::uintptr_t>& externals, const RunOptions& options) const;

    // The start of a message about a wrong call: "FILE takes (x: float32[batch, 3]), but ".
    std::string takes() const;

    const std::string name;
    const int threads;
    std::shared_ptr<const Program> program;
    std::vector<TensorSpec> inputs, outputs;
    std::vector<std::string> labels;
    std::string interface_json;

private:
    void read_interface(const Value& table, const Value& interface);
    std::vector<Index> axis_sizes(const std::vector<Shape>& shapes) const;
    [[noreturn]] void refuse(const Index* axis_sizes, const Refused& reason) const;
    [[noreturn]] void damaged(const std::string& reason) const;
};

}  // namespace normopt::runtime
