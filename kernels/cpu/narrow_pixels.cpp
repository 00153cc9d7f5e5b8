// The kernels that make narrow tensors, or work on them with no product.
#include "narrow_pixels.h"

#include <algorithm>
#include <iterator>

#include "parallel.h"

namespace normopt {
namespace {

void round_rows(const float* x, Index pitch, Index rows, Index columns, const float* gains, const Pixels y,
                Index first) {
    if (pitch == columns && y.pitch == columns && !gains) columns *= rows, rows = 1;
    const auto each = [&](auto* to, auto store_strip) NORMOPT_INLINE_LAMBDA {
        for (to += first * y.pitch; rows > 0; --rows, x += pitch, to += y.pitch) {
            for_strips(columns, [&](Index i, auto& values, auto lanes) NORMOPT_INLINE_LAMBDA {
                constexpr int kCount = sizeof values / sizeof(Floats);
                NORMOPT_UNROLL for (int v = 0; v < kCount; ++v) values[v] = load(x + i + v * kLanes, lanes);
                if (gains) {
                    NORMOPT_UNROLL for (int v = 0; v < kCount; ++v) values[v] *= load(gains + i + v * kLanes, lanes);
                }
                store_strip(to + i, values, lanes);
            });
        }
    };
    if (y.element == Element::uint8) {
        const ByteGrid grid(y);
        NanWatch watch;
        each(static_cast<Byte*>(y.data), [&](Byte* to, const auto& values, auto lanes) NORMOPT_INLINE_LAMBDA {
            watch.see(values);
            grid.store(to, values, lanes);
        });
        watch.check();
    } else if (y.element == Element::bfloat16) {
        const bool at_once = converts_at_once();
        each(static_cast<BFloat16*>(y.data), [=](BFloat16* to, const auto& values, auto lanes)
                                                 NORMOPT_INLINE_LAMBDA { store_bfloat16(to, values, lanes, at_once); });
    } else {
        each(static_cast<Half*>(y.data), [](Half* to, const auto& values, auto lanes) NORMOPT_INLINE_LAMBDA {
            for (Index v = 0; v < Index(std::size(values)); ++v) store(to + v * kLanes, values[v], lanes);
        });
    }
}

// The largest of one window, for `size` bytes of channels.
template <class T, int size>
NORMOPT_INLINE void pool(const Byte* x, Byte* y, Index rows, Index columns, Index row_pitch, Index pitch) {
    typedef T Vector __attribute__((vector_size(size)));
    typedef std::make_unsigned_t<T> Wrapping __attribute__((vector_size(size)));
    // A bfloat16's rank orders it as its value does, with NaNs of either sign on top.
    constexpr T kNans = 0x7f;
    const auto flipped = [](Vector v) NORMOPT_INLINE_LAMBDA { return v ^ (Vector(v < 0) & T(0x7fff)); };
    const auto rank = [&](const Byte* from) NORMOPT_INLINE_LAMBDA {
        const Vector v = read<Vector>(from, Full{});
        return sizeof(T) == 1 ? v : Vector(Wrapping(flipped(v)) - kNans);
    };
    Vector most = rank(x);
    for (Index row = 0; row < rows; ++row) {
        for (Index column = 0; column < columns; ++column) {
            const Vector value = rank(x + row * row_pitch + column * pitch);
            most = most > value ? most : value;
        }
    }
    write(y, sizeof(T) == 1 ? most : flipped(Vector(Wrapping(most) + kNans)), Full{});
}

template <class T>
void pool_lines(const ConvShape s, const Byte* x, Byte* y, Index begin, Index end) {
    constexpr Index kWhole = sizeof(Floats), kSize = sizeof(T);
    const Index pitch = s.x_pitch * kSize, row_pitch = s.width * pitch, bytes = s.channels * kSize;
    for (Index line = begin; line < end; ++line) {
        const Index top = line % s.out_height * s.stride_height - s.pad_top, first_row = std::max<Index>(top, 0);
        const Index rows = std::min(top + s.kernel_height, s.height) - first_row;
        const Byte* row = x + (line / s.out_height * s.height + first_row) * row_pitch;
        for (Index pixel = 0; pixel < s.out_width; ++pixel) {
            const Index left = pixel * s.stride_width - s.pad_left, first = std::max<Index>(left, 0);
            const Index columns = std::min(left + s.kernel_width, s.width) - first;
            const Byte* from = row + first * pitch;
            Byte* to = y + (line * s.out_width + pixel) * s.y_pitch * kSize;
            Index c = 0;
            for (; c + kWhole <= bytes; c += kWhole) pool<T, kWhole>(from + c, to + c, rows, columns, row_pitch, pitch);
            for (; c + 16 <= bytes; c += 16) pool<T, 16>(from + c, to + c, rows, columns, row_pitch, pitch);
            for (; c < bytes; c += kSize) pool<T, kSize>(from + c, to + c, rows, columns, row_pitch, pitch);
        }
    }
}

}  // namespace

void round_pixels(const Pixels& x, Index first, Index pixels, Index channels, Index plane, const Pixels& to) {
    if (x.element != Element::float32) {
        const Index size = element_bytes(x.element), runs = x.pitch == channels && to.pitch == channels ? 1 : pixels;
        for (Index run = 0; run < runs; ++run) {
            const Byte* from = static_cast<Byte*>(x.data) + (first + run) * x.pitch * size;
            std::memcpy(static_cast<Byte*>(to.data) + run * to.pitch * size, from, pixels / runs * channels * size);
        }
        return;
    }
    const float* const data = static_cast<float*>(x.data);
    if (x.pitch) {
        for (Index done = 0, rows; done < pixels; done += rows) {
            const Index pixel = first + done;
            rows = x.gains ? std::min(pixels - done, x.run - pixel % x.run) : pixels;
            const float* const gains = x.gains ? x.gains + pixel / x.run * channels : nullptr;
            round_rows(data + pixel * x.pitch, x.pitch, rows, channels, gains, to, done);
        }
        return;
    }
    constexpr Index kRoom = 1536;
    alignas(kLine) float turned[kRoom];
    for (Index done = 0, rows; done < pixels; done += rows) {
        const Index pixel = (first + done) % plane;
        rows = std::min({kRoom / channels, pixels - done, plane - pixel});
        const float* from = data + (first + done - pixel) * channels + pixel;
        with_count<3>(channels, [&](auto count) NORMOPT_INLINE_LAMBDA {
            for (Index i = 0; i < rows; ++i) {
                for (Index c = 0; c < count; ++c) turned[i * count + c] = from[c * plane + i];
            }
        });
        round_rows(turned, channels, rows, channels, nullptr, to, done);
    }
}

void narrow_max_pool(ConvShape s, Element element, const void* x, void* y, int threads) {
    const auto lines = element == Element::uint8 ? pool_lines<Byte> : pool_lines<std::int16_t>;
    parallel_for(
        s.batch * s.out_height, s.batch * s.height * s.width * s.channels / 4, threads,
        [=](Index begin, Index end) { lines(s, static_cast<const Byte*>(x), static_cast<Byte*>(y), begin, end); });
}

}  // namespace normopt
