// The adapters of the kernels that have an epilogue: the convolutions, and the norms that follow them.
#include <algorithm>
#include <cmath>
#include <optional>

#include "cpu/meter.h"
#include "step.h"

namespace normopt::runtime {
namespace {

template <std::size_t count>
int choice(Fields& f, const char* name, const char* const (&names)[count]) {
    return f[name].is_null() ? 0 : within(name, [&] { return f[name].choice(names); });
}

// The fields of an `Epilogue`.
struct Ending {
    Ending(Fields& f, int rank, Fields::Dtypes results, bool has_slope)
        : other(f.optional("other", rank, results)),
          bias(f.optional("bias", 1)),
          slope(has_slope ? f.optional("slope", 1) : Operand{}),
          y(f.output("y", rank, results)),
          act(f.activation("act")),
          join(Join(choice(f, "join", {"add_before", "add_after", "mul_after"}))) {
        if (slope && act != Activation::none) throw Malformed("there is both a slope and an activation");
    }

    // Returns the function from a run to the epilogue.
    auto bound(const Bound& at, Index channels, bool other_may_repeat = false) const {
        at[other].require_shape_of(at[y]), at[bias].require_dense({channels}), at[slope].require_dense({channels});
        return [bias = at[bias], other = at[other], slope = at[slope], y = at[y], act = act, join = join,
                other_pitch = at[other].pitch(other_may_repeat), pitch = at[y].pitch()](const Frame& run) {
            return Epilogue{run.at(bias), run.at(other), run.at(y), other_pitch, pitch, act, join, run.at(slope)};
        };
    }

    Operand other, bias, slope, y;
    Activation act;
    Join join;
};

// One of a filter's packs at the sizes of a call. Its results start at the pixel `origin`.
struct Part {
    ConvShape shape;
    Index origin;
    const Filter::Pack* pack;
};

// What both convolutions have.
struct Layer {
    Layer(Fields& f, Fields::Dtypes input, Fields::Dtypes results)
        : filter(f.filter("filter")),
          x(f.input("x", filter.axes + 2, input)),
          ending(f, x.rank, results, !results.size()),
          planar(f.flag("planar")) {
        within("padding", [&] {
            for (const Value& size : f["padding"].list(filter.axes)) padding.push_back(f.size(size));
        });
        // The step repeats it, so that a runtime which knows nothing of it refuses the file.
        if ((!f["transposed"].is_null() && f.flag("transposed")) != filter.transposed) {
            throw Malformed("the step and its filter differ in being transposed");
        }
    }

    // A planar x gets the pitch 0.
    std::vector<Part> parts(const Bound& at, Border border, bool other_may_repeat) const {
        const Tensor in = at[x], out = at[ending.y];
        const int rows = filter.axes - 1;
        ConvShape s = filter.shape;
        s.batch = in.shape[0], s.height = in.shape[rows], s.width = in.shape[rows + 1];
        s.out_height = out.shape[rows], s.out_width = out.shape[rows + 1];
        s.pad_top = at[padding[rows - 1]], s.pad_left = at[padding[rows]], s.join = Index(ending.join),
        s.border = border;
        if (filter.axes == 3) s.frames = in.shape[1], s.out_frames = out.shape[1], s.pad_front = at[padding[0]];
        require(in.shape[rows + 2] == s.channels, "x does not have the filter's channels");
        require(out.shape[0] == s.batch && out.shape[rows + 2] == s.out_channels,
                "y does not have x's batch and the filter's outputs");
        const Index image = s.height * s.width, plane = s.frames * image;
        if (planar && filter.axes == 2) in.require_strides({s.channels * plane, s.width, 1, plane});
        if (planar && filter.axes == 3) in.require_strides({s.channels * plane, image, s.width, 1, plane});
        s.x_pitch = planar ? 0 : in.pitch(), s.other_pitch = at[ending.other].pitch(other_may_repeat),
        s.y_pitch = out.pitch();
        for (const Index pad : {s.pad_front, s.pad_top, s.pad_left}) {
            require(0 <= pad && pad <= kLongestReach, "the padding is out of range");
        }
        // The kernels estimate their work in integers.
        times(s.out_pixels() + 64, filter.weight_bytes(), Index(1) << 56);

        std::vector<Part> found;
        for (const Filter::Pack& pack : filter.packs) {
            Part part{s, 0, &pack};
            if (filter.transposed) part.shape = Phase(s, &pack - filter.packs.data()).bound(s, part.origin);
            const ConvShape& p = part.shape;
            require_end(p.pad_front, p.frames, p.out_frames, p.stride_frames,
                        (p.kernel_frames - 1) * p.dilation_frames);
            require_end(p.pad_top, p.height, p.out_height, p.stride_height, (p.kernel_height - 1) * p.dilation_height);
            require_end(p.pad_left, p.width, p.out_width, p.stride_width, (p.kernel_width - 1) * p.dilation_width);
            if (p.out_pixels()) found.push_back(part);
        }
        return found;
    }

    static void require_end(Index before, Index inputs, Index outputs, Index stride, Index reach) {
        require((outputs - 1) * stride + reach + 1 - before - inputs <= kLongestReach, "y is too large for x");
    }

    const Filter& filter;
    Operand x;
    Ending ending;
    std::vector<Size> padding;
    bool planar;
};

// Without its address and pitch.
Pixels on_grid(Fields& f, const char* name, Element element) {
    return within(name, [&] {
        Pixels pixels{nullptr, 0, element, 0, 0};
        if (!f[name].is_null()) {
            const double scale = f[name].list(2)[0].number();
            if (scale && !(1e-37 < scale && scale < 1e37)) throw Malformed("the scale is out of range");
            pixels.scale = scale, pixels.zero_point = f[name].list(2)[1].integer(0, scale ? 255 : 0);
        }
        if (element == Element::uint8 && !pixels.scale) throw Malformed("uint8 needs a grid");
        return pixels;
    });
}

Index pixels_for_each_row(const Tensor& scale, const ConvShape& s) {
    scale.require_dense({scale.shape[0], s.channels});
    require(s.in_pixels() % scale.shape[0] == 0, "the scale's rows do not divide the pixels");
    return s.in_pixels() / scale.shape[0];
}

}  // namespace

Binder adapt_conv(Fields& f) {
    const Layer layer(f, {}, {});
    const bool winograd = f.flag("winograd");
    const Border border = Border(choice(f, "border", {"zeros", "reflect", "replicate"}));
    const Operand measured = f["moments"].is_null() ? Operand{} : f.output("moments", 3, {Scalar::float64});
    const Operand scales = f.optional("scale", 2), shifts = f.optional("shift", 1);
    const Activation input_act = f.activation("input_act");
    if (layer.filter.dtype != Scalar::float32) throw Malformed("the filter is not float32");
    if (!scales && (shifts || input_act != Activation::none)) throw Malformed("shift and input_act need a scale");
    if (scales && (layer.planar || layer.filter.transposed || layer.filter.shape.groups > 1)) {
        throw Malformed("a planar, transposed or grouped convolution has no scale");
    }
    if (border != Border::zeros && (layer.filter.shape.is_depthwise() || layer.filter.transposed)) {
        throw Malformed("a depthwise or transposed convolution is padded with zeros alone");
    }
    return [=](const Bound& at) -> Call {
        const Tensor x = at[layer.x], y = at[layer.ending.y], moments = at[measured];
        const Index batch = x.shape[0], channels = layer.filter.shape.out_channels;
        Index pixels = 1;
        for (int axis = 1; axis < y.rank - 1; ++axis) pixels *= y.shape[axis];
        moments.require_dense({batch, 2, channels});
        const std::vector<Part> parts = layer.parts(at, border, false);
        const Tensor scale = at[scales], shift = at[shifts];
        Index alike = 0;  // the pixels that share a row of the scale
        if (scale) {
            const ConvShape& s = parts[0].shape;
            require(s.is_pointwise(), "only a pointwise convolution has a scale");
            shift.require_dense({s.channels});
            alike = pixels_for_each_row(scale, s);
        }
        return [=, epilogue = layer.ending.bound(at, channels), measures = moments && Meter::pays(pixels, channels),
                planar = layer.planar](const Frame& run) {
            for (Index sample = 0; sample < (measures ? batch : 1); ++sample) {
                std::optional<Meter> meter;
                if (measures) meter.emplace(pixels, channels);
                for (const Part& part : parts) {
                    Conv conv = part.pack->convolution(run.threads);
                    conv.shape = part.shape, conv.x = run.at(x) + sample * x.strides[0], conv.planar = planar;
                    conv.out = epilogue(run).at(sample * pixels + part.origin, 0);
                    conv.in = {run.at(scale), run.at(shift), alike, sample * pixels, input_act};
                    if (measures) conv.shape.batch = 1, conv.meter = &*meter;
                    run.kernels.convolve(conv, winograd);
                }
                if (measures) meter->read(run.at<double>(moments) + 2 * sample * channels);
            }
            if (moments && !measures) std::fill_n(run.at<double>(moments), 2 * batch * channels, NAN);
        };
    };
}

Binder adapt_narrow_conv(Fields& f) {
    const Layer layer(f, {Scalar::float32, Scalar::uint8, Scalar::bfloat16, Scalar::float16},
                      {Scalar::float32, Scalar::uint8, Scalar::bfloat16});
    const Ending& ending = layer.ending;
    const Operand weight_scale = f.optional("weight_scale", 1);
    const Operand scales = f.optional("scale", 2);
    const Operand other_gains = f.optional("other_gain", 1), y_gains = f.optional("output_gain", 1);
    const Pixels rounded = on_grid(f, "input_grid", layer.filter.element());
    const Pixels other_grid = on_grid(f, "other_grid", element_of(ending.other.dtype));
    const Pixels y_grid = on_grid(f, "output_grid", element_of(ending.y.dtype));
    const Element stored = element_of(layer.x.dtype);
    const bool int8 = layer.filter.dtype == Scalar::int8;
    if (rounded.element == Element::float32) throw Malformed("the filter is float32");
    if (stored != Element::float32 && stored != rounded.element) throw Malformed("x and the filter differ in dtype");
    if (bool(weight_scale) != int8 || (rounded.zero_point && !int8)) {
        throw Malformed("an int8 filter, and no other, has a weight_scale and a zero point");
    }
    if (layer.planar && (stored != Element::float32 || layer.filter.shape.channels >= 16)) {
        throw Malformed("a planar x must be float32, with fewer than 16 channels");
    }
    if (scales && (layer.planar || stored != Element::float32)) {
        throw Malformed("only a float32 x that is not planar has a scale");
    }
    return [=](const Bound& at) -> Call {
        const Ending& ending = layer.ending;
        const Index channels = layer.filter.shape.out_channels;
        const Tensor x = at[layer.x], scale = at[scales], other_gain = at[other_gains], y_gain = at[y_gains];
        for (const Tensor& vector : {at[weight_scale], other_gain, y_gain}) vector.require_dense({channels});
        ending.bound(at, channels, true);
        const std::vector<Part> parts = layer.parts(at, Border::zeros, true);
        const Index alike = scale && !parts.empty() ? pixels_for_each_row(scale, parts[0].shape) : 0;
        return [=, factors = at[weight_scale], bias = at[ending.bias], other = at[ending.other], y = at[ending.y],
                act = ending.act](const Frame& run) {
            for (const auto& [s, origin, pack] : parts) {
                const auto placed = [&, origin = origin](Pixels pixels, const Tensor& tensor, Index pitch,
                                                         const Tensor& gain) {
                    if (tensor) pixels.data = run.at<char>(tensor) + origin * pitch * bytes_of(tensor.dtype);
                    pixels.pitch = pitch, pixels.gains = run.at(gain);
                    return pixels;
                };
                run.kernels.narrow_conv2d(s, static_cast<const NarrowPack*>(pack->weights.get()),
                                          {run.at<void>(x), s.x_pitch, stored, 0, 0, run.at(scale), alike}, rounded,
                                          run.at(factors), run.at(bias),
                                          placed(other_grid, other, s.other_pitch, other_gain),
                                          placed(y_grid, y, s.y_pitch, y_gain), act, run.threads);
            }
        };
    };
}

Binder adapt_group_norm(Fields& f) {
    const Operand input = f.input("x", 3), gain = f.optional("weight", 1),
                  measured = f.optional("moments", 3, {Scalar::float64});
    const Ending ending(f, 3, {}, true);
    const bool channels_last = f.flag("channels_last");
    const Index groups = within("groups", [&] { return f["groups"].integer(1, kLargest); });
    const double eps = f.number("eps");
    if (!channels_last && (ending.other || ending.slope || measured)) {
        throw Malformed("other, slope and moments need channels_last");
    }
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[ending.y], weight = at[gain], bias = at[ending.bias], moments = at[measured];
        const Index batch = x.shape[0], channels = x.shape[channels_last ? 2 : 1],
                    pixels = x.shape[channels_last ? 1 : 2];
        y.require_shape_of(x), x.require_dense(), weight.require_dense({channels});
        moments.require_dense({batch, 2, channels});
        require(channels % groups == 0, "the groups do not divide the channels");
        if (channels_last) {
            return [=, epilogue = ending.bound(at, channels)](const Frame& run) {
                run.kernels.pixel_norm(run.at(x), epilogue(run), batch, pixels, channels, groups, run.at(weight), eps,
                                       run.at<double>(moments), run.threads);
            };
        }
        y.require_dense(), bias.require_dense({channels});
        return [=, act = ending.act](const Frame& run) {
            run.kernels.group_norm(DType::float32, run.at(x), run.at(y), batch, channels, pixels, false, groups,
                                   DType::float32, run.at(weight), run.at(bias), eps, act, nullptr, run.threads);
        };
    };
}

}  // namespace normopt::runtime
