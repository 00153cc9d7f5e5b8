// The products of pairing.h.
#include <utility>

#include "pairing.h"

namespace normopt {
namespace {

constexpr int kHalfTile = kPairedRows / 2;
static_assert(kHalfTile <= kTileRows && kPairedBlock % kLanes == 0);

// A tile times two vectors of a panel, or its last one.
struct Operands {
    const float *x, *weights;  // at the first block
    Index depth, width, column;  // the width is the panel's, and the column counts within it
    const float *start, *column_offsets, *column_scales;  // the last is null until the depth's last slice
    const PairedRows::Terms& terms;
    float* to;  // rows of kPanelColumns, as `start` has
    Prefetcher& ahead;
};

// It is a function of its own so that the sums have all the registers.
template <int rows, int vectors>
void multiply_pairs(const Operands& o) {
    Floats sums[rows][vectors];
    const auto each = [&](auto body) NORMOPT_INLINE_LAMBDA {
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) body(sums[r][v], r, v * kLanes);
        }
    };
    if (o.start) {
        each([&](Floats& sum, int r, int c) NORMOPT_INLINE_LAMBDA { sum = load(o.start + r * kPanelColumns + c); });
    } else {
        each([&](Floats& sum, int r, int c) NORMOPT_INLINE_LAMBDA { sum = load(o.column_offsets + c) + o.terms.offsets[r]; });
    }
    for (Index done = 0; done < o.depth; done += kPairedBlock) {
        const Index depth = std::min(kPairedBlock, o.depth - done);
        o.ahead.fetch(depth / 3);  // the loop below has no slot to spare for that
        const float *x = o.x + done * kPairedRows, *weights = o.weights + done * o.width + o.column * depth;
        const float *const end = x + depth, *const paired_end = o.terms.paired ? x + depth / 3 * 3 : x;
        const auto load_row = [&](Floats(&w)[vectors]) NORMOPT_INLINE_LAMBDA {
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v, weights += kLanes) w[v] = settled(load(weights));
        };
        const auto add_plainly = [&](int r, int k, const Floats(&w)[vectors]) NORMOPT_INLINE_LAMBDA {
            const Floats value = settled(broadcast(x[r * kPairedBlock + k]));
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add<true>(sums[r][v], value, w[v]);
        };
        Floats first[vectors], second[vectors], third[vectors];
        _Pragma("GCC unroll 1") for (; x != paired_end; x += 3) {
            load_row(first), load_row(second), load_row(third);
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                const Floats a = settled(broadcast(x[r * kPairedBlock])), b = settled(broadcast(x[r * kPairedBlock + 1]));
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
                    const Floats left = added(a, second[v]);
                    sums[r][v] = multiply_add<true>(sums[r][v], left, added(b, first[v]));
                }
                add_plainly((r + rows / 2) % rows, 2, third);
            }
        }
        _Pragma("GCC unroll 1") for (; x != end; ++x) {
            load_row(first);
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) add_plainly(r, 0, first);
        }
    }
    if (o.column_scales) {
        each([&](Floats& sum, int r, int c) NORMOPT_INLINE_LAMBDA { sum = settled(sum * load(o.column_scales + c)) * o.terms.scales[r]; });
    }
    each([to = o.to](Floats& sum, int r, int c) NORMOPT_INLINE_LAMBDA { store(to + r * kPanelColumns + c, sum); });
}

template <int... i>
auto multiplier(Index rows, Index vectors, std::integer_sequence<int, i...>) {
    static constexpr void (*kAll[])(const Operands&) = {multiply_pairs<i / 2 + 1, i % 2 + 1>...};
    return kAll[(rows - 1) * 2 + vectors - 1];
}

// The power of two that is nearest to the root of a positive, normal number.
float root_power(float x) {
    std::uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    bits = ((bits >> 24) + 64) << 23;
    return std::memcpy(&x, &bits, sizeof bits), x;
}

}  // namespace

// A scaled row ends in a vector of zeros or more, and an odd number of vectors spreads the rows over the cache.
PairedRows::PairedRows(const Conv& conv, Index slots)
    : pairing_(*conv.pairing),
      depth_(Panel::depth(conv.shape)),
      pitch_(((ceil_div(depth_, kLanes) + 1) | 1) * kLanes),
      values_(slots * kPairedRows * round_up(depth_, kPairedBlock)),
      scaled_(kHalfTile * pitch_),
      slots_(slots) {
    for (Index r = 1; r <= kHalfTile; ++r) std::fill(scaled_.data() + (r - 1) * pitch_ + depth_, scaled_.data() + r * pitch_, 0.0f);
}

const float* PairedRows::aim(Product& product, Windows& windows, Index first, Index count, Index number) {
    Slot& slot = slots_[number];
    const float* input = nullptr;
    if (std::exchange(slot.first, first) != first) {
        slot.rows = count, slot.values = values_.data() + number * kPairedRows * round_up(depth_, kPairedBlock);
        slot.terms.paired = true;
        for (Index row = 0; row < count; row += kHalfTile) {
            windows.aim(product, first + row, std::min<Index>(kHalfTile, count - row), 1);
            if (!row) input = product.rows[(product.taps - 1) * kTileRows];
            slot.terms.paired &= count - row == 1 ? copy<1>(product, row, slot) : copy<kHalfTile>(product, row, slot);
        }
        if (!slot.terms.paired) std::fill_n(slot.terms.offsets, kPairedRows, 0.0f);
    }
    current_ = &slot, product.taps = 1, product.depth = depth_;
    return input;
}

// The rows go in step, so that no sum waits for itself; missing ones repeat the first. Returns whether they can pair.
template <int rows>
bool PairedRows::copy(const Product& from, Index first_row, Slot& slot) const {
    const auto each_row = [](auto body) NORMOPT_INLINE_LAMBDA { NORMOPT_UNROLL for (int r = 0; r < rows; ++r) body(r); };
    const Index pitch = pitch_, run = from.depth, depth = depth_;
    float* const scaled = scaled_.data();
    Floats sums[rows] = {};
    for (Index tap = 0; tap < from.taps; ++tap) {
        const float *const *const table = from.rows + tap * kTileRows, *const scales = pairing_.input_scales.data() + tap * run;
        float* const start = scaled + tap * run;
        if (!table[0]) {
            each_row([&](int r) { std::fill_n(start + r * pitch, run, 0.0f); });
            continue;
        }
        const float* x[rows];
        each_row([&](int r) NORMOPT_INLINE_LAMBDA { x[r] = table[first_row + r < slot.rows ? r : 0]; });
        for_vectors(run, [&](Index k, auto lanes) NORMOPT_INLINE_LAMBDA {
            const Floats scale = load(scales + k, lanes);
            each_row([&](int r) NORMOPT_INLINE_LAMBDA {
                const Floats value = load(x[r] + k, lanes) * scale;
                sums[r] += value * value;
                store(start + r * pitch + k, value, lanes);
            });
        });
    }

    // A row of zeros, or one that is tiny, huge or not finite, has no size to match.
    Floats factors[rows];
    bool paired = true;
    each_row([&](int r) NORMOPT_INLINE_LAMBDA {
        const float squares = total(std::exchange(sums[r], Floats{}));
        const bool ordinary = squares > 1e-25f && squares < 1e30f;
        const float scale = ordinary ? root_power(squares * (1.0f / depth)) : squares < 1 ? 1 : 0x1p32f;
        slot.terms.scales[first_row + r] = scale, factors[r] = broadcast(1 / scale);
        paired &= ordinary;
    });

    const Ints lanes = lane_numbers();
    Ints thirds = lanes % 3;
    float* to = slot.values + first_row * kPairedBlock;
    for (Index k = 0, within = 0, end = depth / 3 * 3; k < depth; k += kLanes) {
        const Ints begins_pair = (thirds == 0) & (lanes < int(std::min<Index>(end - k, kLanes)));
        each_row([&](int r) NORMOPT_INLINE_LAMBDA {
            const Floats value = load(scaled + r * pitch + k) * factors[r];
            sums[r] += Floats(Ints(value) & begins_pair) * load(scaled + r * pitch + k + 1);
            store(to + r * kPairedBlock + within, value);
        });
        thirds += kLanes % 3;
        thirds = thirds >= 3 ? thirds - 3 : thirds;
        if ((within += kLanes) == kPairedBlock) within = 0, to += kPairedRows * kPairedBlock;
    }
    each_row([&](int r) NORMOPT_INLINE_LAMBDA { slot.terms.offsets[first_row + r] = -total(sums[r]) * factors[r][0]; });
    return paired;
}

void PairedRows::multiply(Product& p, Index first_column) const {
    constexpr std::make_integer_sequence<int, 2 * kPairedRows> kAll;
    static constexpr float kZeros[2 * kLanes] = {};
    const Slot& slot = *current_;
    const bool is_last = p.offset + p.depth == depth_;
    alignas(64) float sums[kPairedRows * kPanelColumns];
    for (Index panel = 0; panel < p.columns; panel += kPanelColumns) {
        const Index columns = std::min<Index>(kPanelColumns, p.columns - panel), width = round_up(columns, kLanes);
        const Epilogue out = p.out.at(0, panel);
        for (Index c = 0; c < width; c += 2 * kLanes) {
            const Index column = first_column + panel + c, vectors = std::min<Index>(2, (width - c) / kLanes);
            for (Index r = 0; is_last && r < slot.rows; ++r) {
                NORMOPT_UNROLL for (int line = 0; line < 2 * kLanes; line += 16) {
                    prefetch(out.y, r * out.stride + c + line);
                    if (out.residual && out.residual != out.y) prefetch(out.residual, r * out.residual_stride + c + line);
                }
            }
            multiplier(slot.rows, vectors, kAll)({slot.values + p.offset * kPairedRows, p.weights + panel * p.depth, p.depth, width, c,
                 p.start ? p.start + c : nullptr, slot.terms.paired ? pairing_.column_offsets.data() + column : kZeros,
                 is_last ? pairing_.column_scales.data() + column : nullptr, slot.terms, (is_last ? sums : out.y) + c, p.ahead});
        }
        if (is_last) finish(out, sums, kPanelColumns, slot.rows, columns);
    }
}

}  // namespace normopt
