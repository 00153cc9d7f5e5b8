// The adapter for a detector's boxes. As those of adapters.cpp, it checks all that its kernel assumes.
#include "step.h"

namespace normopt::runtime {

Binder adapt_roi_align(Fields& f) {
    const Operand input = f.input("x", 4), regions = f.input("boxes", 2), output = f.output("y", 4);
    const float scale = f.number("scale");
    const Index samples = within("samples", [&] { return f["samples"].integer(0, 1 << 20); });
    const bool aligned = f.flag("aligned");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], boxes = at[regions], y = at[output];
        const Index height = x.shape[1], width = x.shape[2], channels = x.shape[3], pitch = x.pitch();
        boxes.require_dense({y.shape[0], 5}), y.require_dense({y.shape[0], channels, y.shape[2], y.shape[3]});
        const std::vector<Index> shape{x.shape[0], channels, height, width};
        const std::vector<Index> strides{height * width * pitch, 1, width * pitch, pitch};
        return [=](const Frame& run) {
            run.kernels.roi_align(run.at(x), shape, strides, run.at(boxes), y.shape[0], run.at(y), y.shape[2],
                                  y.shape[3], scale, samples, aligned, run.threads);
        };
    };
}

}  // namespace normopt::runtime
