// 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a patch of 16 outputs, instead of 144.
//
// In three dimensions, each frame is transformed by itself, and the kernel's frames add to the depth of the products.
//
// The weights are transformed as they are used. Stored transformed they would take four times the memory, and reading
// that costs more than the arithmetic does.
//
// The transforms mix a patch's 36 inputs, so a NaN, an inf or a huge value, with which images mark missing data, would
// spoil outputs that do not read it. Such a patch is convolved again, directly.
#include "winograd.h"

#include <cmath>

#include "buffer.h"
#include "caches.h"
#include "meter.h"
#include "product.h"

namespace normopt {
namespace {

using namespace winograd;

constexpr Index kChunkPatches = 9 * kTileRows;
// With few patches, the weights are transformed in registers, again for each bundle of this many patches.
constexpr Index kBundle = kRegisters / 8;

// What the transforms cost, in multiply-adds: of a patch per channel, and of the weights per pair of channels.
constexpr double kInputCost = 300, kOutputCost = 250, kWeightCost = 25 * kLanes;
// With its products. In 16 registers, some of its sums are spilt.
constexpr double kBundleCost = 36 * kBundle + (kRegisters >= 32 ? 80 : 190);

// The windows of a patch's four corners cover its inputs, so whatever is amiss in those shows in a corner. Each of
// `corners` holds the sizes of one's channels.
NORMOPT_INLINE bool is_sound(const Floats (&corners)[4]) {
    // Rounding is about 1e-6 of the largest output, and so stays below 1e-3 of the smallest.
    constexpr double kMostContrast = 1024, kFarFromOverflow = 1e30;
    double sum = 0, least = kFarFromOverflow / kMostContrast;
    NORMOPT_UNROLL for (const Floats& corner : corners) {
        const double size = total(widen(corner));
        sum += size;
        least = std::min(least, size);
    }
    return sum <= kMostContrast * least;  // false for a NaN
}

// Multiply-adds per pair of channels, in each of the two ways.
double stored_cost(Index patches) { return 36.0 * patches + ceil_div(patches, kChunkPatches) * kWeightCost; }
double bundled_cost(Index patches) { return ceil_div(patches, kBundle) * kBundleCost; }
bool is_bundled(const ConvShape& s) {
    return s.kernel_frames == 1 && bundled_cost(Patch::count(s)) < stored_cost(Patch::count(s));
}

// One row of points, for one vector of columns and a bundle of patches. The inputs are [depth / kLanes, 36, kBundle,
// kLanes], from this row on.
template <int point>
void multiply_bundle(const float* inputs, const float* weights, Index width, Index tap, Index depth, bool goes_on,
                     float* to, Index plane, Prefetcher ahead) {
    Floats sums[kPoints][kBundle];
    const auto each = [&](auto body) NORMOPT_INLINE_LAMBDA {
        NORMOPT_UNROLL for (int j = 0; j < kPoints; ++j) {
            NORMOPT_UNROLL for (int n = 0; n < kBundle; ++n) body(sums[j][n], to + j * plane + n * kPanelColumns);
        }
    };
    each([](Floats& sum, float*) NORMOPT_INLINE_LAMBDA { sum = Floats{}; });
    if (goes_on) each([](Floats& sum, float* at) NORMOPT_INLINE_LAMBDA { sum = load(at); });
    for (; depth > 0; depth -= kLanes, inputs += kPoints * kPoints * kBundle * kLanes) {
        const float* const end = inputs + std::min<Index>(kLanes, depth);
        _Pragma("GCC unroll 1") for (const float* x = inputs; x < end; ++x, weights += width) {
            ahead.fetch();
            Floats g[3];
            NORMOPT_UNROLL for (int j = 0; j < 3; ++j) {
                const float* column = weights + j * tap;
                g[j] = settled(transform_weight(point, load(column), load(column + 3 * tap), load(column + 6 * tap)));
            }
            NORMOPT_UNROLL for (int j = 0; j < kPoints; ++j) {
                const Floats w = settled(transform_weight(j, g[0], g[1], g[2]));
                NORMOPT_UNROLL for (int n = 0; n < kBundle; ++n) {
                    sums[j][n] = settled(sums[j][n] + broadcast(x[(j * kBundle + n) * kLanes]) * w);
                }
            }
        }
    }
    each([](Floats& sum, float* at) NORMOPT_INLINE_LAMBDA { store(at, sum); });
}

// One thread's work on up to `capacity` patches at a time.
class Worker {
public:
    // It keeps the transformed weights of `kept` panels from one chunk to the next.
    Worker(const Conv& conv, Index capacity, Index kept)
        : conv_(conv),
          s_(conv.shape),
          bundled_(is_bundled(s_)),
          keeps_(kept),
          depth_(s_.channels / s_.groups),
          input_row_(round_up(depth_, kLanes)),
          input_plane_(capacity * s_.kernel_frames * input_row_ + kSkew),
          weight_plane_(s_.kernel_frames * depth_ * Panel(s_, 0).width + kSkew),
          sum_row_(bundled_ ? kPanelColumns : Panel(s_, 0).width),
          sum_plane_(capacity * sum_row_ + kSkew),
          inputs_(kPoints * kPoints * input_plane_),
          weights_(bundled_ ? 0 : (kept ? kept * kPoints : 1) * kPoints * weight_plane_),
          sums_(kPoints * kPoints * sum_plane_),
          zeros_(depth_) {}

    void convolve(Index first_patch, Index patches, Index first_panel, Index end_panel, Totals totals) {
        arrange(first_patch, patches);
        for (Index i = first_panel; i < end_panel; ++i) {
            const Panel panel(s_, i), next(s_, i + 1 < end_panel ? i + 1 : first_panel);
            if (i == first_panel || panel.column % (s_.out_channels / s_.groups) == 0) {
                const Index slots = sources_.size();
                for (Index j = 0; j < (bundled_ ? round_up(slots, kBundle) : slots); ++j) {
                    spread_input(sources_[std::min(j, slots - 1)], j, panel.group);
                }
            }
            for (Index j = 0; j < patches; ++j) {
                const Patch patch = patches_[j];
                for (Index row = 0; row < std::min(kPatch, s_.out_height - patch.row); ++row) {
                    output_at(patch, row, panel).claim(std::min(kPatch, s_.out_width - patch.column), panel.columns);
                }
            }
            bundled_ ? multiply_bundles(panel, next, patches) : multiply_panel(panel, next, i - first_panel);
            for (Index j = 0; j < patches; ++j) {
                const Patch patch = patches_[j];
                if (!gather_output(patch, j, panel)) convolve_patch_directly(patch, panel);
                for (Index row = 0; totals.sums && row < std::min(kPatch, s_.out_height - patch.row); ++row) {
                    totals.add(output_at(patch, row, panel), panel.column,
                               std::min(kPatch, s_.out_width - patch.column), panel.columns);
                }
            }
        }
        spread_ = keeps_;
    }

private:
    // Tiles of patches that are alike, and whose slots are evenly spaced.
    struct Run {
        Index first, height, count, step;
    };

    // Gives a slot to each input that the patches read, and lists the rows of their products.
    void arrange(Index first_patch, Index patches) {
        const Index taps = s_.kernel_frames;
        patches_.clear(), sources_.clear(), slots_.clear(), runs_.clear(), rows_.clear();
        for (Index j = 0; j < patches; ++j) {
            for (Index tap = 0; tap < taps; ++tap) {
                Patch source = tap ? patches_.back() : patches_.emplace_back(s_, first_patch + j);
                source.image = s_.source_image(source.image, tap);
                const auto is_same = [&](const Patch& other) {
                    return other.image == source.image && other.row == source.row && other.column == source.column;
                };
                const auto recent = sources_.end() - std::min<Index>(sources_.size(), taps - 1);
                slots_.push_back(std::find_if(recent, sources_.end(), is_same) - sources_.begin());
                if (slots_.back() == Index(sources_.size())) sources_.push_back(source);
            }
        }
        const Tiling tiles(patches);
        for (Index tile = 0; tile < tiles.count && !bundled_; ++tile) {
            const Index first = tiles.first(tile), height = tiles.first(tile + 1) - first, count = height * taps;
            const Index* const slots = &slots_[first * taps];
            if (tile && runs_.back().height == height) {
                Run& run = runs_.back();
                const Index step = run.count > 1 ? run.step : slots[0] - slots[-count];
                if (std::equal(slots, slots + count, slots - count, [=](Index a, Index b) { return a == b + step; })) {
                    run.step = step, ++run.count;
                    continue;
                }
            }
            runs_.push_back({first, height, 1, 0});
            for (Index tap = 0; tap < taps; ++tap) {
                for (Index r = 0; r < kTileRows; ++r) {
                    rows_.push_back(inputs_.data() + slots[std::min(r, height - 1) * taps + tap] * input_row_);
                }
            }
        }
    }

    // The source's image is one of x, or -1.
    NORMOPT_INLINE void locate(Patch source, Index group, const float* (&pixels)[kPoints][kPoints]) const {
        Index columns[kPoints];
        for (Index j = 0; j < kPoints; ++j) columns[j] = s_.source(source.column - s_.pad_left + j, s_.width);
        for (Index i = 0; i < kPoints; ++i) {
            const Index row = s_.source(source.row - s_.pad_top + i, s_.height);
            const Index start = (source.image * s_.height + row) * s_.width;
            for (Index j = 0; j < kPoints; ++j) {
                const bool there = (source.image | row | columns[j]) >= 0;
                pixels[i][j] = there ? conv_.x + (start + columns[j]) * s_.x_pitch + group * depth_ : zeros_.data();
            }
        }
    }

    Epilogue output_at(Patch patch, Index row, const Panel& panel) const {
        return conv_.at((patch.image * s_.out_height + patch.row + row) * s_.out_width + patch.column, panel.column);
    }

    void spread_input(Patch source, Index slot, Index group) {
        const float* pixels[kPoints][kPoints];
        locate(source, group, pixels);
        const Index spacing = bundled_ ? kPoints * kPoints * kBundle : 1, place = bundled_ ? slot % kBundle : 0;
        float* const to =
            inputs_.data() + (slot - place) * input_row_ * (bundled_ ? kPoints * kPoints : 1) + place * kLanes;
        const Index plane = bundled_ ? kBundle * kLanes : input_plane_;
        for_vectors(depth_, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            in_both_directions<kPoints, kPoints, transform_input>(
                [&](int i, int j) NORMOPT_INLINE_LAMBDA { return load(pixels[i][j] + c, lanes); },
                [&](int i, int j, Floats d)
                    NORMOPT_INLINE_LAMBDA { store(to + (i * kPoints + j) * plane + c * spacing, d); });
        });
    }

    // One row of the 6x6 transformed weights: six planes fit in the second-level cache, and 36 may not.
    template <int point>
    void spread_weights(const Panel& panel, float* to) {
        const Index tap = depth_ * panel.width, plane = weight_plane_;
        const float* from = conv_.weights + panel.offset;
        for (Index frame = 0; frame < s_.kernel_frames; ++frame, from += 9 * tap, to += tap) {
            for (Index i = 0; i < tap; i += kLanes) {
                Floats g[3];
                NORMOPT_UNROLL for (int j = 0; j < 3; ++j) {
                    const float* column = from + j * tap + i;
                    g[j] = transform_weight(point, load(column), load(column + 3 * tap), load(column + 6 * tap));
                }
                NORMOPT_UNROLL for (int j = 0; j < kPoints; ++j) {
                    store(to + j * plane + i, transform_weight(j, g[0], g[1], g[2]));
                }
            }
        }
    }

    void multiply_panel(const Panel& panel, const Panel& next, Index place) {
        constexpr void (Worker::* kRows[])(const Panel&, float*) = {
            &Worker::spread_weights<0>, &Worker::spread_weights<1>, &Worker::spread_weights<2>,
            &Worker::spread_weights<3>, &Worker::spread_weights<4>, &Worker::spread_weights<5>};
        const Index taps = s_.kernel_frames;
        const Prefetcher ahead(conv_.weights + next.offset,
                               spread_ || next.offset == panel.offset ? 0 : 9 * taps * depth_ * next.width,
                               kPoints * kPoints * taps * depth_ * Tiling(patches_.size()).count);
        Product product{nullptr,     taps, 0, depth_, nullptr, {nullptr, nullptr, nullptr, 0, sum_row_},
                        panel.width, ahead};
        for (Index down = 0; down < kPoints; ++down) {
            float* const weights = weights_.data() + (keeps_ ? place * kPoints + down : 0) * kPoints * weight_plane_;
            const auto spread = kRows[down];  // GCC's bounds sanitizer misreads the index within a member call
            if (!spread_) (this->*spread)(panel, weights);
            for (Index right = 0, point = down * kPoints; right < kPoints; ++right, ++point) {
                product.weights = weights + right * weight_plane_;
                product.rows = rows_.data(), product.offset = point * input_plane_;
                for (const Run& run : runs_) {
                    product.out.y = sums_.data() + point * sum_plane_ + run.first * sum_row_;
                    product.repeat = {run.count, run.step * input_row_, 0, 0, 0, run.height * sum_row_};
                    multiply(product, run.height);
                    product.rows += taps * kTileRows;
                }
            }
        }
    }

    // A slice of the depth at a time, while the next is fetched: in each of the nine taps it is a run of memory.
    void multiply_bundles(const Panel& panel, const Panel& next, Index patches) {
        constexpr decltype(&multiply_bundle<0>) kRows[] = {multiply_bundle<0>, multiply_bundle<1>, multiply_bundle<2>,
                                                           multiply_bundle<3>, multiply_bundle<4>, multiply_bundle<5>};
        constexpr Index kSlice = 64;
        const Index bundles = ceil_div(patches, kBundle), vectors = panel.width / kLanes,
                    calls = kPoints * bundles * vectors;
        for (Index k = 0; k < depth_; k += kSlice) {
            const bool last = k + kSlice >= depth_;
            const Panel& coming = last ? next : panel;
            const float* const fetched = conv_.weights + coming.offset + (last ? 0 : k + kSlice) * coming.width;
            const Index depth = std::min(kSlice, depth_ - k), run = std::min(kSlice, depth_) * coming.width;
            for (Index call = 0; call < calls; ++call) {
                const Index first = call % bundles * kBundle, down = call / bundles % kPoints,
                            column = call / bundles / kPoints * kLanes;
                // Each tap has a ninth of the calls, or one.
                const Index each = std::max<Index>(1, calls / 9), tap = call / each;
                Prefetcher ahead;
                if (tap < 9)
                    ahead = {fetched + tap * depth_ * coming.width + call % each * run / each, run / each,
                             depth * Prefetcher::kInterval};
                kRows[down](inputs_.data() + (first * input_row_ + k * kBundle) * kPoints * kPoints +
                                down * kPoints * kBundle * kLanes,
                            conv_.weights + panel.offset + k * panel.width + column, panel.width, depth_ * panel.width,
                            depth, k > 0, sums_.data() + down * kPoints * sum_plane_ + first * kPanelColumns + column,
                            sum_plane_, ahead);
            }
        }
    }

    // Writes the outputs only if they can be trusted, since they may overwrite the residual.
    bool gather_output(Patch patch, Index slot, const Panel& panel) const {
        const Index height = std::min(kPatch, s_.out_height - patch.row);
        const Index width = std::min(kPatch, s_.out_width - patch.column);
        const Index plane = sum_plane_;
        const float* const from = sums_.data() + slot * sum_row_;
        alignas(64) float outputs[kPatch][kPatch][kPanelColumns];
        Floats corners[4] = {};
        for_vectors(panel.columns, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            Floats half[kPatch][kPoints], m[kPoints];
            for (int j = 0; j < kPoints; ++j) {
                NORMOPT_UNROLL for (int i = 0; i < kPoints; ++i) m[i] = load(from + (i * kPoints + j) * plane + c);
                transform_output(m);
                NORMOPT_UNROLL for (int i = 0; i < kPatch; ++i) half[i][j] = m[i];
            }
            for (int i = 0; i < height; ++i) {
                NORMOPT_UNROLL for (int j = 0; j < kPoints; ++j) m[j] = half[i][j];
                transform_output(m);
                NORMOPT_UNROLL for (int j = 0; j < kPatch; ++j) store(outputs[i][j] + c, m[j]);
            }
            const Floats bias = conv_.out.bias ? load(conv_.out.bias + panel.column + c, lanes) : Floats{};
            NORMOPT_UNROLL for (int k = 0; k < 4; ++k) {
                corners[k] += abs(load(outputs[k / 2 * (height - 1)][k % 2 * (width - 1)] + c) + bias);
            }
        });
        if (!is_sound(corners)) return false;
        for (Index i = 0; i < height; ++i)
            finish(output_at(patch, i, panel), outputs[i][0], kPanelColumns, width, panel.columns);
        return true;
    }

    __attribute__((noinline)) void convolve_patch_directly(Patch patch, const Panel& panel) const {
        const Index width = std::min(kPatch, s_.out_width - patch.column);
        std::vector<const float*> rows(s_.taps() * kTileRows);
        Product product{rows.data(), s_.taps(), 0, depth_, conv_.weights + panel.offset, {}, panel.columns};
        for (Index i = 0; i < std::min(kPatch, s_.out_height - patch.row); ++i) {
            for (Index frame = 0; frame < s_.kernel_frames; ++frame) {
                const float* pixels[kPoints][kPoints];
                Patch source = patch;
                source.image = s_.source_image(patch.image, frame);
                locate(source, panel.group, pixels);
                for (Index tap = 0; tap < 9; ++tap) {
                    std::copy_n(&pixels[i + tap / 3][tap % 3], width, &rows[(frame * 9 + tap) * kTileRows]);
                }
            }
            product.out = output_at(patch, i, panel);
            multiply(product, width);
        }
    }

    const Conv& conv_;
    const ConvShape s_;
    const bool bundled_, keeps_;
    bool spread_ = false;  // whether the kept weights are there
    const Index depth_, input_row_, input_plane_, weight_plane_, sum_row_, sum_plane_;
    const Buffer inputs_, weights_, sums_;
    const std::vector<float> zeros_;
    std::vector<Patch> patches_, sources_;  // of the chunk; and for each slot
    std::vector<Index> slots_;              // for each patch and each frame of the kernel
    std::vector<Run> runs_;
    std::vector<const float*> rows_;  // of each run's first tile, at the first point
};

// In multiply-adds.
double cost(const ConvShape& s, Index patches, Index panels) {
    const double depth = s.channels / s.groups, groups = ceil_div(panels * s.groups, Panel::count(s));
    const double columns = panels * std::min<Index>(kPanelColumns, round_up(s.out_channels / s.groups, kLanes));
    const double inputs =
        s.kernel_frames > 1
            ? std::min<double>(s.kernel_frames, s.stride_frames + (s.kernel_frames - 1.0) / s.out_frames)
            : 1;
    return patches * (inputs * groups * round_up(depth, kLanes) * kInputCost + columns * kOutputCost) +
           columns * s.kernel_frames * depth * (is_bundled(s) ? bundled_cost(patches) : stored_cost(patches));
}

// How one thread goes through so many patches and panels.
struct Chunks {
    Chunks(const ConvShape& s, Index patches, Index panels) {
        // Where all the transformed weights fit in the cache, they are made once, and chunks can be small.
        const Index transformed = panels * 4 * Panel::depth(s) * Panel(s, 0).width;
        kept = transformed <= cache_floats() * 3 / 8 && patches > kChunkPatches / 2 ? panels : 0;
        const Index most = is_bundled(s) ? patches : kept ? 3 * kTileRows : kChunkPatches;
        size = std::min(patches, round_up(ceil_div(patches, ceil_div(patches, most)), kTileRows));
    }

    Worker worker(const Conv& conv) const { return {conv, round_up(size, kBundle), kept}; }

    Index kept, size;
};

void convolve_share(const Conv& conv, Share share) {
    if (share.first_row == share.end_row || share.first_panel == share.end_panel) return;
    const Chunks chunks(conv.shape, share.end_row - share.first_row, share.end_panel - share.first_panel);
    Worker worker = chunks.worker(conv);
    for (Index first = share.first_row; first < share.end_row; first += chunks.size) {
        worker.convolve(first, std::min(chunks.size, share.end_row - first), share.first_panel, share.end_panel, {});
    }
}

}  // namespace

bool fits_winograd(const ConvShape& s) {
    return s.kernel_height == 3 && s.kernel_width == 3 && s.stride_height == 1 && s.stride_width == 1 &&
           s.dilation_height == 1 && s.dilation_width == 1 && s.channels / s.groups >= 8;
}

double winograd_cost(const ConvShape& s) {
    return fits_winograd(s) ? cost(s, Patch::count(s), Panel::count(s)) : INFINITY;
}

void convolve_by_winograd(const Conv& conv) {
    const ConvShape& s = conv.shape;
    const Index patches = Patch::count(s), panels = Panel::count(s), work = cost(s, patches, panels) / kLanes;
    if (const Chunks chunks(s, patches, panels); conv.meter || patches >= 8 * conv.threads * chunks.size) {
        return share_items(conv, ceil_div(patches, chunks.size), work, [&] {
            return [&, worker = chunks.worker(conv)](Index begin, Index end, Totals totals) mutable {
                for (Index first = begin * chunks.size; begin++ < end; first += chunks.size) {
                    worker.convolve(first, std::min(chunks.size, patches - first), 0, panels, totals);
                }
            };
        });
    }
    const auto cost_of = [&](Index rows, Index columns) {
        return cost(s, rows, columns) + (columns < panels ? kLanes * moving_cycles(s) : 0);
    };
    parallel_for(conv.threads, work, conv.threads, [&](Index begin, Index end) {
        if (end - begin == conv.threads) return convolve_share(conv, {0, patches, 0, panels});
        for (Index i = begin; i < end; ++i)
            convolve_share(conv, Partition(patches, panels, conv.threads, cost_of).share(patches, panels, i));
    });
}

}  // namespace normopt
