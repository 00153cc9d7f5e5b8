// Adaptive average pooling, and sums. Both directions gather, so each element has one writer and needs no atomic.
#include <algorithm>

#include "aligned_floats.h"
#include "buffer.h"
#include "doubles.h"
#include "parallel.h"

namespace normopt {
namespace {

struct Span {
    Index begin, end;
    Index size() const { return end - begin; }
};

// The input positions that each output averages. With the sizes swapped: the outputs that read each input position.
std::vector<Span> windows(Index inputs, Index outputs) {
    std::vector<Span> spans(outputs);
    for (Index i = 0; i < outputs; ++i) spans[i] = {i * inputs / outputs, ceil_div((i + 1) * inputs, outputs)};
    return spans;
}

// Sums are kept in floats for about this many additions, and then moved to doubles.
constexpr Index kFloatTerms = 16;
constexpr Index kMaxChannels = 2048;
constexpr Index kPrefetchBytes = 2048;
// The processor follows one stream per page by itself.
constexpr std::size_t kPageBytes = 4096;

template <class T>
struct Pooling {
    Pooling(Index images, Index height, Index width, Index channels, Index out_height, Index out_width)
        : images(images),
          height(height),
          width(width),
          channels(channels),
          out_height(out_height),
          out_width(out_width),
          rows(windows(height, out_height)),
          columns(windows(width, out_width)) {}

    Index elements() const { return images * channels * (height * width + out_height * out_width); }

    // A mean is a quotient, as a product with the reciprocal would miss a whole number.
    Index divisor(Index area) const { return averages ? area : 1; }

    // Averages `count` channels of a window that starts at x.
    void small_window(const T* x, Index tall, Index wide, Index count, T* y) const {
        const T* pixels[kFloatTerms];
        for (Index h = 0; h < tall; ++h) {
            for (Index w = 0; w < wide; ++w) pixels[h * wide + w] = x + (h * width + w) * channels;
        }
        const Index next_window = wide * channels;
        const float terms = divisor(tall * wide);
        with_count<1, 2, 4>(tall * wide, [&](auto area) NORMOPT_INLINE_LAMBDA {
            for_vectors(count, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                Floats sum{};
                for (Index i = 0; i < area; ++i) {
                    if (area >= 4) prefetch(pixels[i], c + next_window);
                    sum += load(pixels[i] + c, lanes);
                }
                store(y + c, sum / terms, lanes);
            });
        });
    }

    // Writes whole vectors of a window's sums. It takes a few pixels at a time, so that memory is read nearly in order.
    void add_window(const T* x, Index tall, Index wide, Index count, double* sums) const {
        constexpr Index kPixels = 8;
        const Index pitch = channels;
        if (wide == width) wide *= tall, tall = 1;
        std::fill_n(sums, round_up(count, kLanes), 0.0);
        // The processor fetches ahead best in a few streams that are far apart, and then needs no hints.
        constexpr Index kStreams = 4, kEach = kFloatTerms / kStreams;
        const Index stream = wide / kFloatTerms * kEach, apart = stream * pitch;
        for (Index h = 0; h < tall; ++h) {
            for (Index w = 0; w < stream; w += kEach) {
                const T* from = x + (h * width + w) * pitch;
                for_vectors(count, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    Floats sum{};
                    NORMOPT_UNROLL for (Index i = 0; i < kEach; ++i) {
                        Floats some = load(from + i * pitch + c, lanes);
                        NORMOPT_UNROLL for (Index s = 1; s < kStreams; ++s) {
                            some += load(from + s * apart + i * pitch + c, lanes);
                        }
                        sum += some;
                    }
                    store(sums + c, load(sums + c) + widen(sum));
                });
            }
            for (Index w = kStreams * stream; w < wide; w += kPixels) {
                const T* from = x + (h * width + w) * pitch;
                with_count<kPixels>(std::min(kPixels, wide - w), [&](auto pixels) NORMOPT_INLINE_LAMBDA {
                    for_vectors(count, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                        if (pitch * sizeof(T) < kPageBytes) prefetch_rows(from, pitch, kPixels, pixels, c);
                        Floats sum{};
                        for (Index i = 0; i < pixels; ++i) sum += load(from + i * pitch + c, lanes);
                        store(sums + c, load(sums + c) + widen(sum));
                    });
                });
            }
        }
    }

    void large_window(const T* x, Index tall, Index wide, Index count, T* y) const {
        alignas(64) double sums[kMaxChannels];
        add_window(x, tall, wide, count, sums);
        const double terms = divisor(tall * wide);
        alignas(64) float means[kMaxChannels];
        for (Index c = 0; c < count; ++c) means[c] = sums[c] / terms;
        convert(means, y, count);
    }

    void forward_channels_last(const T* x, T* y, int threads) const {
        // With few windows, threads share a window's channels. That changes no channel's order of summation.
        const Index pixels = images * out_height * out_width;
        const Index shares = pixels % threads == 0 || pixels >= 4 * threads ? 1 : threads;
        const Index block = std::min(kMaxChannels, round_up(ceil_div(channels, shares), 32));
        parallel_for(pixels * ceil_div(channels, block), elements(), threads, [&](Index begin, Index end) {
            Index first = begin / pixels * block, pixel = begin % pixels;
            Index image = pixel / (out_height * out_width), h = pixel / out_width % out_height, w = pixel % out_width;
            for (Index task = begin; task < end; ++task) {
                const T* from = x + ((image * height + rows[h].begin) * width + columns[w].begin) * channels + first;
                T* to = y + ((image * out_height + h) * out_width + w) * channels + first;
                const Index tall = rows[h].size(), wide = columns[w].size(), count = std::min(block, channels - first);
                if (tall * wide <= kFloatTerms) {
                    small_window(from, tall, wide, count, to);
                } else {
                    large_window(from, tall, wide, count, to);
                }
                if (++w < out_width) continue;
                if (w = 0; ++h < out_height) continue;
                if (h = 0; ++image < images) continue;
                image = 0, first += block;
            }
        });
    }

    static double sum_of_run(const T* x, Index length) {
        Doubles sum{};
        for (Index done = 0; done < length; done += kFloatTerms * kLanes) {
            Floats block{};
            for_vectors(std::min(kFloatTerms * kLanes, length - done), [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                prefetch(x, done + i + kPrefetchBytes / sizeof(T));
                block += load(x + done + i, lanes);
            });
            sum += widen(block);
        }
        return total(sum);
    }

    // With one channel the vectors lie along a row: add the window's rows, then pool that one row.
    void forward_planar(const T* x, T* y, int threads) const {
        parallel_for(images * out_height, elements(), threads, [&](Index begin, Index end) {
            std::vector<double> sums(round_up(width, kLanes));
            std::vector<float> means(out_width);
            for (Index row = begin; row < end; ++row) {
                const Span span = rows[row % out_height];
                const T* from = x + (row / out_height * height + span.begin) * width;
                if (out_width == 1) {
                    store_one(y + row, sum_of_run(from, span.size() * width) / divisor(span.size() * width));
                    continue;
                }
                for_vectors(width, [&](Index w, auto lanes) {
                    Doubles sum{};
                    for (Index h = 0; h < span.size(); ++h) sum += load_wide(from + h * width + w, lanes);
                    store(&sums[w], sum);
                });
                for (Index w = 0; w < out_width; ++w) {
                    double sum = 0;
                    for (Index i = columns[w].begin; i < columns[w].end; ++i) sum += sums[i];
                    means[w] = sum / divisor(span.size() * columns[w].size());
                }
                convert(means.data(), y + row * out_width, out_width);
            }
        });
    }

    void forward(const T* x, T* y, int threads) const {
        channels == 1 ? forward_planar(x, y, threads) : forward_channels_last(x, y, threads);
    }

    // Adds up, for one input row, the rows of grad_y that read it, each element divided by its window's area.
    void gather_rows(const T* grad_y, Span readers, float* shares) const {
        const Index pitch = channels;
        for (Index h = readers.begin; h < readers.end; ++h) {
            const bool first = h == readers.begin;
            for (Index w = 0; w < out_width; ++w) {
                const T* from = grad_y + (h * out_width + w) * pitch;
                float* to = shares + w * pitch;
                const float inverse_area = 1.0f / (rows[h].size() * columns[w].size());
                if (pitch == 1) {
                    *to = (first ? 0.0f : *to) + load_one(from) * inverse_area;
                    continue;
                }
                for_vectors(pitch, [=](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    prefetch(from, c + kPrefetchBytes / sizeof(T));
                    const Floats share = load(from + c, lanes) * inverse_area;
                    store(to + c, first ? share : share + load(to + c, lanes), lanes);
                });
            }
        }
    }

    void spread_row(const float* shares, const std::vector<Span>& readers, T* grad_x) const {
        const Index pitch = channels;
        for (Index w = 0; w < width; ++w, grad_x += pitch) {
            const float* from = shares + readers[w].begin * pitch;
            const Index terms = readers[w].size();
            if (pitch == 1) {
                float sum = *from;
                for (Index i = 1; i < terms; ++i) sum += from[i];
                store_one(grad_x, sum);
                continue;
            }
            with_count<1, 2, 3>(terms, [=](auto count) NORMOPT_INLINE_LAMBDA {
                for_vectors(pitch, [=](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    Floats sum = load(from + c, lanes);
                    for (Index i = 1; i < count; ++i) sum += load(from + i * pitch + c, lanes);
                    store(grad_x + c, sum, lanes);
                });
            });
        }
    }

    void backward(const T* grad_y, T* grad_x, int threads) const {
        const std::vector<Span> row_readers = windows(out_height, height), column_readers = windows(out_width, width);
        const Index row_size = width * channels;
        parallel_for(images * height, elements(), threads, [&](Index begin, Index end) {
            const AlignedFloats shares(out_width * channels);
            for (Index row = begin, h = begin % height; row < end; ++row, h = h + 1 < height ? h + 1 : 0) {
                const Span readers = row_readers[h];
                const bool as_above = row > begin && h > 0 && readers.begin == row_readers[h - 1].begin &&
                                      readers.end == row_readers[h - 1].end;
                T* to = grad_x + row * row_size;
                if (as_above && channels < kLanes) {
                    std::copy_n(to - row_size, row_size, to);
                    continue;
                }
                if (!as_above)
                    gather_rows(grad_y + row / height * out_height * out_width * channels, readers, shares.data());
                spread_row(shares.data(), column_readers, to);
            }
        });
    }

    const Index images, height, width, channels, out_height, out_width;
    const std::vector<Span> rows, columns;
    bool averages = true;
};

}  // namespace

void adaptive_avg_pool(DType dtype, const void* x, void* y, Index images, Index height, Index width, Index channels,
                       Index out_height, Index out_width, int threads) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        Pooling<T>(images, height, width, channels, out_height, out_width)
            .forward(static_cast<const T*>(x), static_cast<T*>(y), threads);
    });
}

void reduce(const float* x, float* y, Index outer, Index terms, Index inner, bool mean, int threads) {
    Pooling<float> pooling(outer, 1, terms, inner, 1, 1);
    pooling.averages = mean;
    // Threads share few long sums by their terms, as they did in the layer that wrote those.
    const Index parts = std::min(terms / 48, 16 / outer) & ~Index(1), pitch = round_up(inner, 2 * kLanes);
    if (!parts || inner == 1 || inner > kMaxChannels) return pooling.forward(x, y, threads);
    const Buffer memory(2 * outer * parts * pitch);
    double* const sums = reinterpret_cast<double*>(memory.data());
    parallel_for(outer * parts, pooling.elements(), threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Index first = terms * i / parts;
            pooling.add_window(x + first * inner, 1, terms * (i + 1) / parts - first, inner, sums + i * pitch);
        }
    });
    for (Index n = 0; n < outer; ++n) {
        double* const total = sums + n * parts * pitch;
        for (Index i = 1; i < parts; ++i) {
            for (Index c = 0; c < inner; ++c) total[c] += total[i * pitch + c];
        }
        for (Index c = 0; c < inner; ++c) y[n * inner + c] = total[c] / pooling.divisor(terms);
    }
}

void adaptive_avg_pool_backward(DType dtype, const void* grad_y, void* grad_x, Index images, Index height, Index width,
                                Index channels, Index out_height, Index out_width, int threads) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        Pooling<T>(images, height, width, channels, out_height, out_width)
            .backward(static_cast<const T*>(grad_y), static_cast<T*>(grad_x), threads);
    });
}

}  // namespace normopt
