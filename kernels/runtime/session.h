// Runs a model on the dense arrays of the C interface.
#pragma once

#include <list>

#include "model.h"
#include "normopt.h"

namespace normopt::runtime {

inline normopt_dtype to_c(Scalar dtype) { return normopt_dtype(int(dtype) + 1); }

// Several threads may use one at once. A fault of the caller's throws std::invalid_argument.
class Session {
public:
    Session(const Source& source, int threads);

    void output_shapes(const normopt_tensor* inputs, int input_count, normopt_tensor* outputs, int output_count) const;
    void run(const normopt_tensor* inputs, int input_count, normopt_tensor* outputs, int output_count) const;

    const Model model;

private:
    std::shared_ptr<const Binding> bind(const normopt_tensor* inputs, int input_count, const normopt_tensor* outputs,
                                        int output_count) const;

    // The latest first, under `fork_safe_mutex`.
    mutable std::list<std::pair<std::vector<Shape>, std::shared_ptr<const Binding>>> recent_;
};

}  // namespace normopt::runtime
