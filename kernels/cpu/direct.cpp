// Convolution as a matrix product whose rows are read in place.
#include <optional>
#include <utility>

#include "buffer.h"
#include "caches.h"
#include "meter.h"
#include "windows.h"

namespace normopt {
namespace {

// In floats: of weights, and then of input that stays in the first-level cache.
constexpr Index kLeastBlock = 8 << 10, kBlockPerRow = 1365 / kLanes, kLeastSlice = 16 << 10, kRunFloats = 4096;
constexpr Index kChunkRows = 240;

// The results, cut into tiles. Those of a phase end with their line.
class Tiles {
public:
    explicit Tiles(const ConvShape& s)
        : run_(s.y_column ? s.out_width : s.out_pixels()),
          within_(run_),
          count_(s.out_pixels() / run_ * within_.count) {}

    Index count() const { return count_; }
    Index first(Index tile) const {
        return count_ == within_.count ? within_.first(tile)
                                       : tile / within_.count * run_ + within_.first(tile % within_.count);
    }
    Index alike(Index tile) const { return within_.alike(count_ == within_.count ? tile : tile % within_.count); }

private:
    const Index run_;
    const Tiling within_;
    const Index count_;
};

// The order of work. Each thread has a rectangle of tiles and panels. It takes a chunk of tiles, whose input stays in
// the cache, past one block of weights after another, and fetches each block during the one before. A block is some
// panels, or a slice of the depth of one. An item is one tile times the panels of a block.
struct Schedule {
    explicit Schedule(const Conv& conv) : tiles(conv.shape), panels(Panel::count(conv.shape)) {
        const ConvShape& s = conv.shape;
        // In cycles per step of depth: the arithmetic, reading the input from a cache, and the weights from memory.
        const double input = double(s.stride_frames * s.stride_height * s.stride_width) / s.taps();
        const double reading = std::min(1.0, input) / 2;
        const Index width = Panel(s, 0).width, outputs = round_up(s.out_channels / s.groups, kLanes);
        grid = Partition(tiles.count(), panels, conv.meter ? 1 : conv.threads, [&](Index down, Index across) {
            const double columns = std::min(across * width, s.groups * outputs);
            const double moving = across < panels ? moving_cycles(s) / Panel::depth(s) : 0;
            return down * kTileRows * (columns / kLanes / 2 + reading * ceil_div(across * s.groups, panels)) + columns +
                   moving;
        });
        const Index own_tiles = ceil_div(tiles.count(), grid.down), own_panels = ceil_div(panels, grid.across);
        const Index panel_floats = Panel::depth(s) * width;
        resident = own_panels * panel_floats <= cache_floats() / 4;
        // The first block is waited for, so it is small where there is little work on it.
        const Index budget = std::min(cache_floats() / 4, std::max(kLeastBlock, own_tiles * kTileRows * kBlockPerRow));
        blocks = ceil_div(own_panels, std::max<Index>(1, budget / panel_floats));
        block = ceil_div(own_panels, blocks);
        const Index wanted = std::max<Index>(1, panel_floats / std::max(budget, kLeastSlice));
        const Index rows = s.kernel_frames * s.kernel_height;
        slices = s.taps() == 1 ? wanted : wanted >= rows ? rows : wanted >= s.kernel_frames ? s.kernel_frames : 1;
        chunks = one_pass() ? 1 : ceil_div(own_tiles, kChunkRows / kTileRows);
        chunk = ceil_div(own_tiles, chunks);
    }

    bool one_pass() const { return blocks * slices == 1; }  // over the input
    Index items() const { return grid.down * grid.across * chunks * blocks * chunk; }

    const Tiles tiles;
    const Index panels;
    Partition grid;
    Index chunks, blocks, chunk, block;  // how many in a rectangle, and their sizes in tiles and panels
    Index slices;                        // of a panel: runs of its channels, or else the frames or rows of its kernel
    bool resident;                       // whether a rectangle's weights stay in the cache
};

class Worker {
public:
    Worker(const Conv& conv, const Schedule& schedule) : conv_(conv), plan_(schedule), windows_(conv) {
        if (conv.in) {
            staged_tiles_.assign(plan_.one_pass() ? longest_run(conv.shape.channels) : plan_.chunk, -1);
            staged_.emplace(staged_tiles_.size() * kTileRows * conv.shape.channels);
        }
        if (plan_.slices > 1) partial_.emplace(plan_.chunk * kTileRows * kPanelColumns);
    }

    void operator()(Index begin, Index end, Totals totals) {
        totals_ = totals;
        for (Index pass = begin / plan_.chunk; pass * plan_.chunk < end; ++pass) {
            const Index passes = plan_.chunks * plan_.blocks, chunk = pass % passes / plan_.blocks;
            const Share own = plan_.grid.share(plan_.tiles.count(), plan_.panels, pass / passes);
            const Index first_tile = own.first_row + chunk * plan_.chunk, first_item = pass * plan_.chunk;
            Share part;
            part.first_row = first_tile + std::max<Index>(0, begin - first_item);
            part.end_row = std::min(own.end_row, first_tile + std::min(plan_.chunk, end - first_item));
            part.first_panel = own.first_panel + pass % plan_.blocks * plan_.block;
            part.end_panel = std::min(own.end_panel, part.first_panel + plan_.block);
            if (part.first_row >= part.end_row || part.first_panel >= part.end_panel) continue;
            const bool fetches = !plan_.one_pass() && (!plan_.resident || chunk == 0);
            const Index next = part.end_panel < own.end_panel ? part.end_panel : own.first_panel;
            const bool again = next > part.first_panel || (chunk + 1 < plan_.chunks && !plan_.resident);
            for (Index slice = 0; slice < plan_.slices; ++slice) {
                const bool last = slice + 1 == plan_.slices;
                const Panel coming(conv_.shape, last ? next : part.first_panel);
                const float* ahead = conv_.weights + coming.offset + (last ? 0 : first_step(slice + 1) * coming.width);
                convolve(part, slice, fetches && (again || !last) ? ahead : nullptr, part.first_row - first_tile);
            }
        }
    }

private:
    static Index longest_run(Index depth) { return std::max<Index>(1, kRunFloats / (kTileRows * depth)); }
    Index first_step(Index slice) const { return Panel::depth(conv_.shape) * slice / plan_.slices; }

    // Meanwhile fetches the next block of weights, or else the input. The part starts `tiles_done` tiles into its
    // chunk. In a last slice those have had their share of the fetching; in another, this part fetches all.
    void convolve(Share part, Index slice, const float* next_weights, Index tiles_done) {
        const ConvShape& s = conv_.shape;
        const Panel first(s, part.first_panel), last(s, part.end_panel - 1);
        const Index skipped = first_step(slice), depth = first_step(slice + 1) - skipped;
        const Index steps = (part.end_panel - part.first_panel) * depth;
        const Index inputs = s.channels / s.groups, outputs = s.out_channels / s.groups,
                    span = kTileRows * windows_.step();
        const bool fetches_input = !next_weights && plan_.one_pass();
        Product product{};
        if (next_weights) {
            const bool shared = slice + 1 == plan_.slices;
            const Index tiles = shared ? plan_.chunk : part.end_row - part.first_row;
            product.ahead = {next_weights,
                             plan_.block * depth * std::min<Index>(kPanelColumns, round_up(outputs, kLanes)),
                             steps * tiles};
            if (shared) product.ahead.address += tiles_done * (steps / Prefetcher::kInterval) * product.ahead.stride;
        } else if (fetches_input) {
            product.ahead = {nullptr, span, steps};
        }
        // Whole groups of one panel each repeat the first. Otherwise tiles do, while their input stays in the first
        // cache for a last panel that is narrower.
        const bool by_groups = first.group < last.group && outputs <= kPanelColumns;
        const Index longest = by_groups || conv_.meter ? 1 : longest_run(depth);
        const Index first_pixel = plan_.tiles.first(part.first_row);
        for (Index tile = part.first_row, pixel = first_pixel, run = 1, rows; tile < part.end_row;
             tile += run, pixel += run * rows) {
            rows = plan_.tiles.first(tile + 1) - pixel;
            run = windows_.aim(product, pixel, rows, std::min({longest, plan_.tiles.alike(tile), part.end_row - tile}));
            const float* const input = product.rows[(product.taps - 1) * kTileRows];
            if (fetches_input)
                product.ahead.address = std::uintptr_t(input ? input : conv_.x) + 2 * span * sizeof(float);
            const Index slot = plan_.one_pass() ? 0 : tiles_done + tile - part.first_row;
            const Index tile_pitch = conv_.in ? stage(product, tile, run, pixel, rows, slot) : rows * windows_.step();
            product.weights = conv_.weights + first.offset + skipped * first.width;
            for (Index group = first.group, column = first.column; group <= (by_groups ? first : last).group; ++group) {
                product.offset = group * inputs;
                product.columns = std::min((group + 1) * outputs, last.column + last.columns) - column;
                product.out = conv_.at(pixel, column);
                product.repeat =
                    by_groups
                        ? Repeat{last.group + 1 - first.group, inputs, depth * first.width, outputs, outputs, outputs}
                        : Repeat{run, tile_pitch, 0, 0, rows * product.out.residual_stride, rows * product.out.stride};
                if (plan_.slices > 1) keep_to_slice(product, slice, pixel - first_pixel, rows);
                multiply(product, rows);
                if (slice + 1 == plan_.slices) {
                    totals_.add(product.out, column, rows,
                                by_groups ? product.repeat.count * outputs : product.columns);
                }
                column += product.columns;
                product.weights += round_up(product.columns, kLanes) * depth;
            }
        }
    }

    // Points the product at the prologue's results for a run of tiles, which later passes over the chunk find again.
    // Returns the floats from one tile to the next.
    Index stage(Product& product, Index tile, Index run, Index pixel, Index rows, Index slot) {
        const Index channels = conv_.shape.channels, pitch = kTileRows * channels;
        float* const to = staged_->data() + slot * pitch;
        for (Index i = 0; i < run; ++i) {
            if (std::exchange(staged_tiles_[slot + i], tile + i) == tile + i) continue;
            conv_.in.apply(conv_.x, conv_.shape.x_pitch, pixel + i * rows, rows, channels, to + i * pitch);
        }
        for (Index r = 0; r < rows; ++r) staged_rows_[r] = to + r * channels;
        product.rows = staged_rows_;
        return pitch;
    }

    // A slice goes on from the sums of the one before, so that slicing changes no bit of the result.
    void keep_to_slice(Product& product, Index slice, Index row, Index rows) const {
        if (product.taps == 1) {
            product.offset += first_step(slice), product.depth = first_step(slice + 1) - first_step(slice);
        } else {
            product.taps /= plan_.slices, product.rows += slice * product.taps * kTileRows;
        }
        float* const sums = partial_->data() + row * kPanelColumns;
        product.start = slice ? sums : nullptr;
        if (slice + 1 == plan_.slices) return;
        product.out = {nullptr, nullptr, sums, 0, kPanelColumns};
        product.columns = round_up(product.columns, kLanes), product.repeat.y = rows * kPanelColumns;
    }

    const Conv& conv_;
    const Schedule plan_;
    Windows windows_;
    std::optional<Buffer> partial_, staged_;
    std::vector<Index> staged_tiles_;
    const float* staged_rows_[kTileRows];
    Totals totals_;
};

}  // namespace

double direct_cost(const ConvShape& s) {
    // A tile of one vector's width waits for its own additions, and each tap has a loop to set up.
    const double columns = s.groups * std::max<double>(round_up(s.out_channels / s.groups, kLanes), 1.4 * kLanes);
    const double frames = std::min(s.kernel_frames, s.border == Border::zeros ? s.frames : s.kernel_frames);
    return s.out_pixels() * frames * s.kernel_height *
           (s.kernel_width * (s.channels / s.groups) * columns + 4 * kLanes);
}

void convolve_directly(const Conv& conv) {
    const ConvShape& s = conv.shape;
    const Schedule schedule(conv);
    const Index work = (s.out_pixels() + kLanes) * s.out_channels * Panel::depth(s) / kLanes;
    share_items(conv, schedule.items(), work, [&] { return Worker(conv, schedule); });
}

}  // namespace normopt
