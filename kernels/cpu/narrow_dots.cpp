// A narrow convolution as a matrix product. Each thread copies a chunk of windows, and passes blocks of weights over
// it.
#include <algorithm>
#include <optional>

#include "balance.h"
#include "buffer.h"
#include "caches.h"
#include "narrow_product.h"
#include "narrow_windows.h"
#include "x86/amx.h"

namespace normopt {
namespace {

constexpr Index kBlockBytes = 64 << 10, kOneBlock = 128 << 10, kSmallChunkBytes = 16 << 10;
// In cycles: fetching a line of weights, and a line of input that another core reads too.
constexpr Index kWeightCost = 16, kCopyCost = 8;

constexpr int kMostRows = [] {
    int most = 0;
    for (const Microkernel& kernel : kMicrokernels) most = std::max(most, kernel.rows);
    return most;
}();

// The input that stands for zero, as the microkernel reads it.
int zero_point_of(const NarrowConv& conv) { return conv.rounded.zero_point - 128 * conv.pack.kernel.signed_inputs; }

// Memory that stays with its thread, and so in its core's cache; unless a call needs unusually much.
class Scratch {
public:
    explicit Scratch(Index bytes) {
#ifndef __SANITIZE_ADDRESS__
        constexpr Index kKeptFloats = 512 << 10;
        if (bytes <= kKeptFloats * Index(sizeof(float))) {
            thread_local const Buffer kept(kKeptFloats);
            data = reinterpret_cast<Byte*>(kept.data());
            return;
        }
#endif
        data = reinterpret_cast<Byte*>(own_.emplace(bytes / sizeof(float)).data());
    }

    Byte* data;

private:
    std::optional<Buffer> own_;
};

// The result is cut into `down` by `across` parts, one for each thread to start on. A part is a list of tasks: for
// each chunk of its positions, and each block of its columns, each tile of rows. Some at the edges are empty.
struct Division {
    Division(const NarrowConv& conv, const NarrowWindows& windows) {
        const ConvShape& s = conv.shape;
        const Microkernel& kernel = conv.pack.kernel;
        pixels = s.out_pixels(), strips = ceil_div(s.out_channels, kStripColumns);
        // Threads that share out the pixels each read all the weights, and those that share out the columns all the
        // input.
        const Index strip_bytes = ceil_div(conv.pack.bytes, strips), input = s.channels * s.height * s.width;
        const Index pixel_lines = ceil_div(input * element_bytes(conv.x.element), kLine * s.out_height * s.out_width);
        const auto cost = [&](Index parts) {
            const Index rows = ceil_div(pixels, parts), share = ceil_div(strips, conv.threads / parts);
            const Index arithmetic = kernel.uses_amx() ? round_up(rows, 16) / 8 : rows;
            return share * ((strip_bytes / kLine + 1) * (arithmetic + kWeightCost) + rows * 24) +
                   rows * pixel_lines * (parts == conv.threads ? 4 : 4 + kCopyCost);
        };
        down = std::min<Index>(conv.threads, pixels);
        for (Index parts = down - 1; parts > 0; --parts) down = cost(parts) < cost(down) ? parts : down;
        across = std::min(conv.threads / down, strips), cycles = cost(down) * down * across;

        // A chunk stays in the second-level cache while blocks pass by; and in the first, if there is only one block.
        const Index share = ceil_div(strips, across), height = kernel.rows;
        const bool one_block = share * strip_bytes <= kOneBlock;
        const Index block_strips = one_block ? share : std::max<Index>(1, kBlockBytes / strip_bytes);
        block = block_strips * kStripColumns, blocks = ceil_div(share, block_strips);
        Index longest = 0;
        for (Index i = 0; i < down; ++i) longest = std::max(longest, end_of(windows, i) - start_of(windows, i));
        const Index room = (one_block ? kSmallChunkBytes : cache_floats()) / (windows.planes() * kLine);
        chunks = ceil_div(longest, round_up(std::max<Index>({1, room, (one_block ? 8 : 2) * windows.reach()}), height));
        tiles = ceil_div(ceil_div(longest, chunks), height), chunk = tiles * height;
    }

    Index tasks() const { return down * across * chunks * blocks * tiles; }
    Index start_of(const NarrowWindows& windows, Index i) const { return windows.position_of(pixels * i / down); }
    Index end_of(const NarrowWindows& windows, Index i) const {
        return windows.position_of(pixels * (i + 1) / down - 1) + 1;
    }
    Index column_of(Index j) const { return strips * j / across * kStripColumns; }

    Index pixels, strips, down, across, cycles;
    Index chunk, chunks, block, blocks, tiles;
};

// What one thread keeps from task to task.
class Worker {
public:
    Worker(const NarrowConv& conv, const Division& division)
        : conv_(conv),
          pack_(conv.pack),
          division_(division),
          height_(pack_.kernel.rows),
          multiplier_(multiplier_of(pack_.kernel)),
          windows_(conv),
          // Odd, to spread the planes over the cache.
          length_((division.chunk + (pack_.kernel.uses_amx() ? height_ : 0) + windows_.reach()) | 1),
          scratch_(windows_.planes() * length_ * kLine + windows_.staging_bytes()),
          offsets_(new Index[pack_.places.size()]),
          listed_(new Index[division.chunk]),
          starts_(zero_point_of(conv) ? pack_.column_sums : std::vector<std::int32_t>()),
          epilogue_(conv),
          setup_(pack_.kernel.uses_amx()),
          product_{nullptr, nullptr, nullptr, nullptr, 0, 0, epilogue_, {}} {
        windows_.settle(scratch_.data, length_);
        windows_.locate(pack_.places.data(), pack_.places.size(), offsets_.get());
        for (std::int32_t& start : starts_) start *= -zero_point_of(conv);
    }

    void operator()(Index task, Index end_task) {
        const Division& d = division_;
        for (Index tiles; task < end_task; task += tiles) {
            const Index tile = task % d.tiles, pass = task / d.tiles, part = pass / d.blocks / d.chunks;
            tiles = std::min(d.tiles - tile, end_task - task);
            const Index first = d.start_of(windows_, part / d.across) + pass / d.blocks % d.chunks * d.chunk;
            const Index end = d.end_of(windows_, part / d.across), count = std::min(d.chunk, end - first);
            const Index right = std::min(d.column_of(part % d.across + 1), conv_.shape.out_channels);
            const Index from = d.column_of(part % d.across) + pass % d.blocks * d.block;
            if (tile * height_ >= count || from >= right) continue;
            const Index to = std::min(from + d.block, right);
            if (first != copied_) copy(first, count);
            if (pass != pass_) look_ahead(first + count, end, count, from, to, right);
            pass_ = pass;
            multiply(tile * height_, std::min((tile + tiles) * height_, count), from, to);
        }
        epilogue_.finish(product_.waiting, height_);
    }

private:
    void copy(Index first, Index count) {
        epilogue_.finish(product_.waiting, height_);  // it reads the list
        windows_.list_pixels(copied_ = first, count, listed_.get());
        if (std::any_of(&listed_[0], &listed_[count], [](Index pixel) { return pixel >= 0; })) {
            windows_.copy(first, count);
        }
    }

    const Byte* weights_at(Index column) const {
        const bool inside = column < conv_.shape.out_channels;
        return inside ? pack_.panels[column / pack_.width].weights : pack_.weights.get() + pack_.bytes;
    }

    // The products of a block fetch the next block; or those of the last, the next chunk's input.
    void look_ahead(Index next, Index end, Index count, Index from, Index to, Index right) {
        Index wanted = 0;
        if (to < right) {
            product_.ahead = std::uintptr_t(weights_at(to));
            wanted = weights_at(std::min(to + division_.block, right)) - weights_at(to);
        } else if (next < end && conv_.x.pitch) {
            product_.ahead = windows_.input_after(next);
            wanted = windows_.input_after(std::min(next + count, end)) - product_.ahead;
        }
        const Index products = ceil_div(count, height_) * ceil_div(to - from, pack_.width);
        const Index steps = products * pack_.panels[from / pack_.width].steps;
        product_.pace = std::clamp<Index>(ceil_div(wanted, steps), 0, pack_.kernel.uses_amx() ? 32 * kLine : kLine);
    }

    // These rows of the chunk, and the columns from `from` to `to`.
    void multiply(Index row, Index end_row, Index from, Index to) {
        const Index height = height_, width = pack_.width, *const listed = listed_.get();
        const NarrowMultiply usual = multiplier_(height, width / kLanes);
        const NarrowPanel* const panels = &pack_.panels[from / width];
        for (Index rows; row < end_row; row += rows) {
            rows = 1;
            if (listed[row] < 0) continue;
            rows = std::min(height, end_row - row);
            while (listed[row + rows - 1] < 0) --rows;
            product_.windows = scratch_.data + row * kLine;
            const NarrowPanel* panel = panels;
            for (Index column = from; column < to; column += kStripColumns, turn_ ^= 1) {
                const Index columns = std::min(kStripColumns, to - column);
                for (Index c = 0; c < columns; c += width, ++panel) {
                    product_.places = &offsets_[panel->first_place];
                    product_.start = starts_.empty() ? nullptr : &starts_[column + c];
                    product_.sums = sums_[turn_] + c;
                    const bool whole = rows == height && panel->vectors * kLanes == width;
                    (whole ? usual : multiplier_(rows, panel->vectors))(product_, *panel);
                }
                epilogue_.finish(product_.waiting, height);
                const bool last = column + columns == to;
                const Index rows_ahead = last ? height : 0, columns_ahead = last ? from - column : kStripColumns;
                product_.waiting = {sums_[turn_], listed + row, kStripColumns, rows,
                                    column,       columns,      rows_ahead,    columns_ahead};
            }
        }
    }

    const NarrowConv& conv_;
    const NarrowPack& pack_;
    const Division& division_;
    const Index height_;
    const NarrowMultiplier multiplier_;
    NarrowWindows windows_;
    const Index length_;
    const Scratch scratch_;
    const std::unique_ptr<Index[]> offsets_, listed_;
    std::vector<std::int32_t> starts_;
    const NarrowEpilogue epilogue_;
    const TileSetup setup_;
    NarrowProduct product_;
    Index copied_ = -1, pass_ = -1;
    int turn_ = 0;
    alignas(kLine) float sums_[2][kMostRows * kStripColumns];
};

}  // namespace

void convolve_by_dots(const NarrowConv& conv) {
    const Division division(conv, NarrowWindows(conv));
    balanced_for(division.tasks(), division.cycles, conv.threads, [&] { return Worker(conv, division); });
}

void narrow_conv2d(ConvShape shape, const NarrowPack* pack, Pixels x, Pixels rounded, const float* weight_scale,
                   const float* bias, Pixels other, Pixels y, Activation act, int threads) {
    const NarrowConv conv{shape, *pack, x, rounded, weight_scale, bias, other, y, act, useful_threads(threads)};
    pack->kernel.element == Element::float32 ? convolve_by_floats(conv) : convolve_by_dots(conv);
}

}  // namespace normopt
