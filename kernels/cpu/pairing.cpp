#include "pairing.h"

#include <cmath>
#include <cstdlib>
#include <utility>

namespace normopt {
namespace {

// Scaling a row and correcting its sums must cost less than pairing saves.
constexpr Index kLeastDepth = 48, kLeastColumns = 64, kLeastWeights = 8192;
// A weight this small, where 1 is usual, all but shields an output from an input. Pairing would undo that.
constexpr float kNearlyZero = 0x1p-10f, kMostNearlyZero = 0.25f;
constexpr float kLeastInputScale = 0x1p-60f;

bool has_spare_adders() {
    if (const char* setting = std::getenv("NORMOPT_PAIRING")) return std::atoi(setting);
#if defined(__AVX512F__)
    return __builtin_cpu_is("amd");
#else
    return false;  // with 16 registers, tiles are too small to gain
#endif
}

// The power of two nearest to each positive, normal number.
NORMOPT_INLINE Floats nearest_power(Floats x) { return Floats(Bits(x * float(M_SQRT2)) & 0x7f800000u); }

// Calls body(the first column, the weights, the distance from one of their rows to the next) for each vector of columns.
template <class Body>
void for_columns(const ConvShape& s, float* packed, Body body) {
    for (Index i = 0; i < Panel::count(s); ++i) {
        const Panel panel(s, i);
        for (Index c = 0; c < panel.width; c += kLanes) body(panel.column + c, packed + panel.offset + c, panel.width);
    }
}

NORMOPT_INLINE Floats inverse_or_zero(Floats x) { return x > 0.0f ? 1.0f / x : Floats{}; }

void arrange_block(float* weights, Index depth, Index width) {
    Floats old[kPairedBlock * kPanelVectors];
    std::memcpy(old, weights, depth * width * sizeof(float));
    for (Index first = 0, vectors = width / kLanes; first < vectors; first += 2) {
        for (Index k = 0; k < depth; ++k) {
            for (Index v = first; v < std::min(vectors, first + 2); ++v, weights += kLanes) store(weights, old[k * vectors + v]);
        }
    }
}

}  // namespace

std::shared_ptr<Pairing> pair_up(const ConvShape& s, float* packed) {
    const Index depth = Panel::depth(s), columns = round_up(s.out_channels, kLanes);
    const bool pays = depth >= kLeastDepth && s.out_channels >= kLeastColumns && depth * columns >= kLeastWeights;
    // The direct way skips the padding, which may be much of a dilated kernel or of one along the frames.
    const bool is_compact = s.dilation_frames * s.dilation_height * s.dilation_width == 1 &&
                            (s.taps() == 1 || s.channels >= 8);
    if (!pays || !is_compact || s.groups > 1 || fits_winograd(s) || !has_spare_adders()) return nullptr;

    // The rows' sizes, once the columns are alike.
    const auto pairing = std::make_shared<Pairing>(round_up(depth, kLanes), columns);
    float *const scales = pairing->input_scales.data(), *const column_scales = pairing->column_scales.data();
    std::vector<Floats> by_row(depth);
    bool in_range = true;
    for_columns(s, packed, [&](Index column, const float* weights, Index pitch) {
        Floats size{};
        for (Index k = 0; k < depth; ++k) size += abs(load(weights + k * pitch));
        in_range &= largest(size < 1e15f ? Floats{} : broadcast(1)) == 0;  // which a NaN is not
        size = size > 0.0f ? at_least(size, broadcast(1e-30f)) : size;
        store(column_scales + column, size);
        for (Index k = 0; k < depth; ++k) by_row[k] += abs(load(weights + k * pitch)) * inverse_or_zero(size);
    });
    for (Index k = 0; k < depth; ++k) scales[k] = total(std::exchange(by_row[k], Floats{}));
    const float most = *std::max_element(scales, scales + depth);
    if (!in_range || !(most > 0)) return nullptr;

    // Signs that alternate keep the pairs' products from adding up where inputs are mostly positive.
    std::vector<float> inverses(depth);
    for (Index k = 0; k < depth; ++k) {
        const float size = scales[k] ? nearest_power(broadcast(std::max(scales[k] / most, kLeastInputScale)))[0] : 0;
        scales[k] = k % 6 ? size : -size, inverses[k] = size ? 1 / scales[k] : 0;
    }

    // The columns' sizes, once the rows are alike. Rows and columns that hardly count may be as sparse as they like.
    const Index live_rows = std::count_if(scales, scales + depth, [](float x) { return std::abs(x) > kNearlyZero; });
    Floats live_columns{}, worst_column{};
    for_columns(s, packed, [&](Index column, const float* weights, Index pitch) {
        const Floats rough = load(column_scales + column), factor = inverse_or_zero(rough);
        Floats squares{}, sum{}, shielded{};
        for (Index k = 0; k < depth; ++k) {
            const Floats value = load(weights + k * pitch) * factor * inverses[k];
            squares += value * value, sum += abs(value);
        }
        Floats size{};
        for (int lane = 0; lane < kLanes; ++lane) size[lane] = std::sqrt(squares[lane] / depth) * rough[lane];
        store(column_scales + column, rough > 0.0f ? nearest_power(at_least(size, broadcast(1e-36f))) : rough);
        const Floats live = rough > 1e-12f ? broadcast(1) : Floats{}, limit = sum * (kNearlyZero / depth) * rough;
        live_columns += live;
        for (Index k = 0; k < depth; ++k) {
            if (std::abs(scales[k]) <= kNearlyZero) continue;
            const Floats found = abs(load(weights + k * pitch) * inverses[k]) < limit ? live : Floats{};
            shielded += found, by_row[k] += found;
        }
        worst_column = at_least(worst_column, shielded);
    });
    float worst_row = 0;
    for (const Floats& found : by_row) worst_row = std::max(worst_row, total(found));
    if (largest(worst_column) > kMostNearlyZero * live_rows || worst_row > kMostNearlyZero * total(live_columns)) {
        return nullptr;
    }

    for_columns(s, packed, [&](Index column, float* weights, Index pitch) {
        const Floats factor = inverse_or_zero(load(column_scales + column));
        for (Index k = 0; k < depth; ++k) store(weights + k * pitch, load(weights + k * pitch) * inverses[k] * factor);
        Floats products{};
        for (Index k = 0; k + 3 <= depth; k += 3) products -= load(weights + k * pitch) * load(weights + (k + 1) * pitch);
        store(pairing->column_offsets.data() + column, products);
    });
    for (Index i = 0; i < Panel::count(s); ++i) {
        const Panel panel(s, i);
        for (Index k = 0; k < depth; k += kPairedBlock) {
            arrange_block(packed + panel.offset + k * panel.width, std::min(kPairedBlock, depth - k), panel.width);
        }
    }
    return pairing;
}

}  // namespace normopt
