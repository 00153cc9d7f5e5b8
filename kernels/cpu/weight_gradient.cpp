// The gradient of a convolution's weights: a sum, over the pixels, of outer products of grad_y and windows of x.
//
// Its rows are a group's output channels. The pixels are cut into *parts* by the shape alone, each with a result of its
// own, so that the threads decide no sum's order. An item of work is one part's share of a block of rows and columns.
#include <cmath>

#include "balance.h"
#include "buffer.h"
#include "caches.h"
#include "conv.h"
#include "conv_training.h"
#include "doubles.h"
#include "outer_products.h"
#include "winograd.h"

namespace normopt {
namespace {

using namespace winograd;

// Some of a group's rows or columns.
struct Span {
    Index group, first, count;
};

struct Factors {
    ConvShape s;
    const float *grad_y, *x;

    Index rows() const { return s.out_channels / s.groups; }
    Index inputs() const { return s.channels / s.groups; }

    // About the memory that these pixels of grad_y will need; but not of x, if the windows skip most of that.
    void expect(Index begin, Index end, Span some_rows, Span columns, Lookahead& ahead) const {
        ahead.add(grad_y, s.out_channels, begin, end, some_rows.group * rows() + some_rows.first, some_rows.count);
        if (s.taps() < s.stride_height * s.stride_width) return;
        const double ratio = double(s.in_pixels()) / s.out_pixels();
        const Index first = columns.count < inputs() ? columns.first % inputs() : 0;
        ahead.add(x, s.channels, Index(begin * ratio), Index(end * ratio), columns.group * inputs() + first,
                  std::min(columns.count, inputs()));
    }
};

// Each of the two ways stages the terms of a chunk: grad_y as [strips, planes, terms, kStrip], and a panel of x as
// [planes, terms, kPanelColumns]. It adds their products to [kTaps, kStrip, kPanelColumns] totals.

// A term is a pixel, and the columns are those of the weight.
struct Direct : Factors {
    static constexpr Index kChunk = 128, kPlanes = 1, kTaps = 1, kPixels = 1;
    static constexpr Index kStripPlane = kChunk * kStrip + kSkew, kPanelPlane = kChunk * kPanelColumns;

    Index terms() const { return s.out_pixels(); }
    Index columns() const { return s.taps() * inputs(); }
    Index first_pixel(Index term) const { return term; }

    void stage_gradient(Index first, Index terms, Span rows, float* to) {
        const float* from = grad_y + first * s.out_channels + rows.group * this->rows() + rows.first;
        for (Index k = 0; k < terms; ++k, from += s.out_channels, to += kStrip) {
            for_vectors(rows.count, [=](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                store(to + std::size_t(c) / kStrip * kStripPlane + std::size_t(c) % kStrip, load(from + c, lanes));
            });
        }
    }

    // A run of a window lies in one piece in a line of x, as far as it is inside: a row of the kernel, or else a tap.
    void stage_input(Index first, Index terms, Span columns, float* panel) {
        const Index across = s.groups == 1 && s.dilation_width == 1 ? s.kernel_width : 1, run = across * inputs();
        const Index line = s.width * s.channels, step = s.stride_width * s.channels;
        for (Index done = 0, count; done < columns.count; done += count) {
            const Index column = columns.first + done, tap = column / run * across;
            const Index down = tap / s.kernel_width * s.dilation_height - s.pad_top;
            const Index start = (tap % s.kernel_width * s.dilation_width - s.pad_left) * s.channels +
                                columns.group * inputs() + column % run;
            count = std::min(columns.count - done, run - column % run);
            float* to = panel + done;
            for (Index pixel = first, length; pixel < first + terms; pixel += length) {
                const Index out_line = pixel / s.out_width, left = pixel % s.out_width;
                const Index row = s.source(out_line % s.out_height * s.stride_height + down, s.height);
                const float* const from = x + (out_line / s.out_height * s.height + std::max<Index>(row, 0)) * line;
                length = std::min(s.out_width - left, first + terms - pixel);
                for (Index n = 0, at = start + left * step; n < length; ++n, at += step, to += kPanelColumns) {
                    const Index begin = std::max<Index>(at, 0), end = row < 0 ? 0 : std::min(at + count, line);
                    if (end - begin < count) {
                        for_vectors(count, [=](Index c, auto lanes) { store(to + c, Floats{}, lanes); });
                    }
                    if (begin < end) convert(from + begin, to + begin - at, end - begin);
                }
            }
        }
    }

    void multiply(const float* strip, const float* panel, Index terms, Index rows, Index columns, float* totals,
                  bool adds, float*, Lookahead& ahead) {
        multiply_strip(strip, panel, terms, rows, columns, totals, adds, ahead);
    }

    Floats gradient_squares{}, input_squares{};  // not needed
};

// A term is a patch of 4x4 pixels, and the columns are the input's channels.
struct ByWinograd : Factors {
    static constexpr Index kChunk = 48, kPlanes = kPoints * kPoints, kTaps = 9, kPixels = kPatch * kPatch;
    static constexpr Index kStripPlane = kChunk * kStrip + kSkew, kPanelPlane = kChunk * kPanelColumns + kSkew;

    Index terms() const { return Patch::count(s); }
    Index columns() const { return inputs(); }
    Index first_pixel(Index term) const {
        const Patch patch(s, term);
        return (patch.image * s.out_height + patch.row) * s.out_width + patch.column * kPatch;
    }

    // Transforms a square of pixels whose corner may lie outside its image, and returns the sum of their squares.
    template <int side, void transform(Floats (&)[kPoints]), class Place>
    NORMOPT_INLINE Floats spread(const float* image, Index height, Index width, Index pitch, Index top, Index left,
                                 Index count, Index plane, Place place) const {
        const float* pixels[side][side];
        for (Index i = 0; i < side; ++i) {
            for (Index j = 0; j < side; ++j) {
                const bool there = (s.source(top + i, height) | s.source(left + j, width)) >= 0;
                pixels[i][j] = there ? image + ((top + i) * width + left + j) * pitch : zeros;
            }
        }
        Floats squares[side] = {};
        for_vectors(count, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            float* const to = place(std::size_t(c));
            in_both_directions<side, kPoints, transform>(
                [&](int i, int j) NORMOPT_INLINE_LAMBDA {
                    const Floats value = load(pixels[i][j] + c, lanes);
                    squares[i] += value * value;
                    return value;
                },
                [&](int i, int j, Floats value)
                    NORMOPT_INLINE_LAMBDA { store(to + (i * kPoints + j) * plane, value); });
        });
        NORMOPT_UNROLL for (int i = 1; i < side; ++i) squares[0] += squares[i];
        return squares[0];
    }

    void stage_gradient(Index first, Index terms, Span rows, float* to) {
        const float* const from = grad_y + rows.group * this->rows() + rows.first;
        for (Index k = 0; k < terms; ++k, to += kStrip) {
            const Patch patch(s, first + k);
            gradient_squares += spread<kPatch, transform_output_transposed>(
                from + patch.image * s.out_height * s.out_width * s.out_channels, s.out_height, s.out_width,
                s.out_channels, patch.row, patch.column, rows.count, kStripPlane,
                [=](std::size_t c) { return to + c / kStrip * kPlanes * kStripPlane + c % kStrip; });
        }
    }

    void stage_input(Index first, Index terms, Span columns, float* to) {
        const float* const from = x + columns.group * inputs() + columns.first;
        for (Index k = 0; k < terms; ++k, to += kPanelColumns) {
            const Patch patch(s, first + k);
            input_squares +=
                spread<kPoints, transform_input>(from + patch.image * s.height * s.width * s.channels, s.height,
                                                 s.width, s.channels, patch.row - s.pad_top, patch.column - s.pad_left,
                                                 columns.count, kPanelPlane, [=](std::size_t c) { return to + c; });
        }
    }

    void multiply(const float* strip, const float* panel, Index terms, Index rows, Index columns, float* totals,
                  bool adds, float* sums, Lookahead& ahead) {
        constexpr Index kTile = kStrip * kPanelColumns, kPlane = kTile + kSkew;
        for (Index point = 0; point < kPlanes; ++point) {
            multiply_strip(strip + point * kStripPlane, panel + point * kPanelPlane, terms, rows, columns,
                           sums + point * kPlane, false, ahead);
        }
        for (Index row = 0; row < rows * kPanelColumns; row += kPanelColumns) {
            for (Index at = row; at < row + columns; at += kLanes) {
                in_both_directions<kPoints, 3, transform_weight_transposed>(
                    [=](int i, int j) NORMOPT_INLINE_LAMBDA { return load(sums + (i * kPoints + j) * kPlane + at); },
                    [=](int i, int j, Floats value) NORMOPT_INLINE_LAMBDA {
                        float* const to = totals + (i * 3 + j) * kTile + at;
                        store(to, adds ? value + load(to) : value);
                    });
            }
        }
    }

    const float* zeros;
    Floats gradient_squares{}, input_squares{};
};

// Calls body(results) on room for each part's result, and adds those up.
template <class Body>
void sum_parts(Index parts, Index size, float* total, int threads, Body body) {
    if (parts == 1) return body(total);
    const Buffer results(parts * size);
    body(results.data());
    reduce(results.data(), total, 1, parts, size, false, threads);
}

Index count_parts(Index pixels, Index size, Index least_pixels) {
    constexpr Index kMostParts = 32, kMostFloats = 2 << 20;
    const Index parts = std::min({pixels / least_pixels, kMostParts, kMostFloats / size});
    return parts > 1 ? parts & ~Index(1) : 1;
}

struct Squares {
    double gradient = 0, input = 0;
};

template <class Way>
Squares sum_products(const Way& way, float* grad_weight, int threads) {
    const ConvShape& s = way.s;
    const Index size = s.out_channels * Panel::depth(s), strips = ceil_div(way.rows(), kStrip);
    const Index panels = ceil_div(way.columns(), kPanelColumns);
    const Index parts = count_parts(way.terms() * Way::kPixels, size, 1536);
    // Large blocks stage their operands least often. The threads need enough of them, though.
    const Index side = std::min<Index>(384, cache_floats() / 1024);
    Index down = ceil_div(strips * kStrip, side), across = ceil_div(panels * kPanelColumns, side);
    const auto count = [&] { return parts * s.groups * down * across; };
    while (count() % threads && count() < 6 * threads && (down < strips || across < panels)) {
        across == panels || (down < strips && way.rows() * across > way.columns() * down) ? ++down : ++across;
    }
    std::vector<Squares> squares(count());
    const Index most_strips = ceil_div(strips, down), tile = Way::kTaps * kStrip * kPanelColumns;
    const Index strip_floats = Way::kPlanes * Way::kStripPlane;

    const auto work_on = [&](Index item, float* results) {
        const Index i = item / across % down, j = item % across, group = item / across / down % s.groups;
        const Index part = item / across / down / s.groups;
        const Index first_row = strips * i / down * kStrip, first_column = panels * j / across * kPanelColumns;
        const Index rows = std::min(way.rows(), strips * (i + 1) / down * kStrip) - first_row;
        const Index columns = std::min(way.columns(), panels * (j + 1) / across * kPanelColumns) - first_column;
        const Buffer gradient(most_strips * strip_floats), input(Way::kPlanes * Way::kPanelPlane);
        const Buffer sums(Way::kPlanes * (kStrip * kPanelColumns + kSkew));
        const Buffer totals(most_strips * ceil_div(panels, across) * tile);
        const auto totals_at = [&](Index row, Index column) {
            return totals.data() + (column / kPanelColumns * most_strips + row / kStrip) * tile;
        };
        // The lanes past the last column are multiplied too, and could be slow if they held subnormal numbers.
        if (columns % kLanes) std::fill_n(input.data(), Way::kPlanes * Way::kPanelPlane, 0.0f);

        Way own = way;
        Lookahead ahead;
        const Index begin = way.terms() * part / parts;
        const Tiling chunks(way.terms() * (part + 1) / parts - begin, Way::kChunk);
        for (Index chunk = 0; chunk < chunks.count; ++chunk) {
            const Index first = begin + chunks.first(chunk), terms = chunks.first(chunk + 1) - chunks.first(chunk);
            own.stage_gradient(first, terms, {group, first_row, rows}, gradient.data());
            ahead.start(ceil_div(columns, kPanelColumns) * ceil_div(rows, kTileRows) * Way::kPlanes, terms);
            if (chunk + 1 < chunks.count) {
                way.expect(way.first_pixel(first + terms), way.first_pixel(first + 2 * terms), {group, first_row, rows},
                           {group, first_column, columns}, ahead);
            }
            for (Index column = 0; column < columns; column += kPanelColumns) {
                const Index width = std::min<Index>(kPanelColumns, columns - column);
                own.stage_input(first, terms, {group, first_column + column, width}, input.data());
                for (Index row = 0; row < rows; row += kStrip) {
                    own.multiply(gradient.data() + row / kStrip * strip_floats, input.data(), terms,
                                 std::min(kStrip, rows - row), width, totals_at(row, column), chunk > 0, sums.data(),
                                 ahead);
                }
            }
        }
        squares[item] = {j ? 0 : total(own.gradient_squares), i ? 0 : total(own.input_squares)};

        float* to = results + part * size + (group * way.rows() + first_row) * Panel::depth(s) + first_column;
        for (Index row = 0; row < rows; ++row) {
            for (Index tap = 0; tap < Way::kTaps; ++tap, to += way.columns()) {
                for (Index column = 0; column < columns; column += kPanelColumns) {
                    convert(totals_at(row, column) + (tap * kStrip + row % kStrip) * kPanelColumns, to + column,
                            std::min<Index>(kPanelColumns, columns - column));
                }
            }
        }
    };
    sum_parts(parts, size, grad_weight, threads, [&](float* results) {
        balanced_for(count(), s.out_pixels() * size / kLanes, threads, [&] {
            return [&](Index item, Index end) {
                for (; item < end; ++item) work_on(item, results);
            };
        });
    });
    Squares all;
    for (const Squares& some : squares) all.gradient += some.gradient, all.input += some.input;
    return all;
}

// In multiply-adds for each row and column: the products, and the transforms of the operands and of the result.
bool winograd_pays(const Factors& o) {
    if (!fits_winograd(o.s)) return false;
    const double patches = Patch::count(o.s), rows = o.rows(), inputs = o.inputs(),
                 lanes = round_up(o.inputs(), kLanes);
    const double transforms = (250.0 * round_up(o.rows(), kLanes) + 350 * lanes) / (rows * inputs);
    return patches * (36 * lanes / inputs + transforms) + 150.0 * ceil_div(patches, ByWinograd::kChunk) <
           0.8 * 9 * o.s.out_pixels();
}

// The transforms multiply values that a direct sum keeps apart, such as a huge mark for missing data and the gradient
// of a pixel beyond its reach. They leave an error of about 1e-7 of the size that a sum of unrelated terms would have.
bool is_sound(const ConvShape& s, Squares squares, const float* grad_weight) {
    constexpr double kMostCancellation = 100;
    Doubles sum{};
    for_vectors(s.out_channels * Panel::depth(s), [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
        const Doubles value = load_wide(grad_weight + i, lanes);
        sum += value * value;
    });
    const double unrelated = 4 * squares.gradient * squares.input / s.out_pixels() / s.groups;
    return std::isfinite(total(sum)) && unrelated <= kMostCancellation * kMostCancellation * total(sum);
}

// Each part's sums are [taps, channels]. It takes a line of grad_y past every tap while that is in the cache.
void sum_depthwise(const Factors& o, float* grad_weight, int threads) {
    const ConvShape& s = o.s;
    const Index size = s.taps() * s.channels, lines = s.batch * s.out_height;
    const Index parts = count_parts(lines, size, ceil_div(96, s.out_width)), step = s.stride_width * s.channels;
    const auto add_line = [&](Index line, float* sums) {
        for (Index tap = 0; tap < s.taps(); ++tap, sums += s.channels) {
            const Index down = tap / s.kernel_width * s.dilation_height - s.pad_top;
            const Index row = s.source(line % s.out_height * s.stride_height + down, s.height);
            const Index shift = tap % s.kernel_width * s.dilation_width - s.pad_left;
            const auto before = [&](Index edge) { return ceil_div(std::max<Index>(0, edge - shift), s.stride_width); };
            const Index first = before(0), count = std::min(s.out_width, before(s.width)) - first;
            if (row < 0 || count < 1) continue;
            const float* const grad_y = o.grad_y + (line * s.out_width + first) * s.channels;
            const float* const x =
                o.x + ((line / s.out_height * s.height + row) * s.width + shift) * s.channels + first * step;
            const auto add = [&, pitch = s.channels](Index c, auto width, auto lanes) NORMOPT_INLINE_LAMBDA {
                constexpr int vectors = width;
                Floats own[vectors] = {};
                const float *a = grad_y + c, *b = x + c;
                for (Index n = 0; n < count; ++n, a += pitch, b += step) {
                    NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
                        own[v] += load(a + v * kLanes, lanes) * load(b + v * kLanes, lanes);
                    }
                }
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
                    store(sums + c + v * kLanes, own[v] + load(sums + c + v * kLanes, lanes), lanes);
                }
            };
            const Index whole = s.channels / (4 * kLanes) * (4 * kLanes);
            for (Index c = 0; c < whole; c += 4 * kLanes) add(c, std::integral_constant<int, 4>{}, Full{});
            for_vectors(s.channels - whole, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                add(whole + c, std::integral_constant<int, 1>{}, lanes);
            });
        }
    };
    const Buffer total(size);
    sum_parts(parts, size, total.data(), threads, [&](float* results) {
        parallel_for(parts, s.out_pixels() * size, threads, [&](Index part, Index end) {
            for (; part < end; ++part) {
                float* const sums = results + part * size;
                std::fill_n(sums, size, 0.0f);
                for (Index line = lines * part / parts; line < lines * (part + 1) / parts; ++line) add_line(line, sums);
            }
        });
    });
    for (Index c = 0; c < s.channels; ++c) {
        for (Index tap = 0; tap < s.taps(); ++tap) *grad_weight++ = total.data()[tap * s.channels + c];
    }
}

}  // namespace

void conv2d_weight_gradient(ConvShape s, const float* grad_y, const float* x, float* grad_weight, int threads) {
    run_with_team(threads, [&] {
        threads = useful_threads(threads);
        if (s.is_depthwise()) return sum_depthwise({s, grad_y, x}, grad_weight, threads);
        if (s.is_pointwise()) s.width = s.out_width = s.out_pixels(), s.batch = s.height = s.out_height = 1;
        const Factors factors{s, grad_y, x};
        if (winograd_pays(factors)) {
            const std::vector<float> zeros(std::max(factors.rows(), factors.inputs()));
            const Squares squares = sum_products(ByWinograd{factors, zeros.data()}, grad_weight, threads);
            if (is_sound(s, squares, grad_weight)) return;
        }
        sum_products(Direct{factors}, grad_weight, threads);
    });
}

}  // namespace normopt
