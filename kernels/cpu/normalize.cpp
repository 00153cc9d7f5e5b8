#include "normalize.h"

#include <algorithm>

#include "activations.h"
#include "parallel.h"

namespace normopt {
namespace {

constexpr Index kPrefetchBytes = 2048;
constexpr Index kLineFloats = 16;

// Kernels reach a coefficient through one of these, so that one body serves both layouts.
struct OneChannel {
    Index channel;
    NORMOPT_INLINE Floats operator()(const float* coefficient) const { return broadcast(coefficient[channel]); }
};
struct AdjacentChannels {
    Index first;
    NORMOPT_INLINE Floats operator()(const float* coefficient) const { return load(coefficient + first); }
};

// Calls body(position, channels, lanes) for every vector of the slab.
template <class Body>
void for_each_vector(Slab slab, int threads, const Body& shared_body) {
    const Index channels = slab.channels, inner = slab.inner;
    if (inner == 1) {
        parallel_for(slab.outer, slab.elements(), threads, [&, channels](Index begin, Index end) {
            const Body body = shared_body;  // a local copy cannot alias the output, so it stays in registers
            for (Index row = begin * channels; row < end * channels; row += channels) {
                for_vectors(channels, [&](Index i, auto lanes)
                                          NORMOPT_INLINE_LAMBDA { body(row + i, AdjacentChannels{i}, lanes); });
            }
            if (slab.uncached) finish_streaming();
        });
        return;
    }
    // Threads divide cache lines, not runs, of which there may be few.
    const Index elements = slab.elements();
    parallel_for(ceil_div(elements, kLineFloats), elements, threads, [&, channels, inner](Index first, Index last) {
        const Body body = shared_body;
        const Index begin = first * kLineFloats, end = std::min(last * kLineFloats, elements);
        Index channel = begin ? begin / inner % channels : 0, length = begin ? inner - begin % inner : inner;
        for (Index start = begin; start < end; start += length, length = inner) {
            for_vectors(std::min(length, end - start), [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                body(start + i, OneChannel{channel}, lanes);
            });
            if (++channel == channels) channel = 0;
        }
        if (slab.uncached) finish_streaming();
    });
}

// Writes a result, past the cache if it would not stay there. That saves first reading what is about to be overwritten.
template <class T>
struct Output {
    Output(Slab slab, void* to)
        : to(static_cast<T*>(to)),
          streaming(slab.uncached && (slab.inner == 1 ? slab.channels : slab.inner) % kLineFloats == 0 &&
                    std::uintptr_t(to) % (kLineFloats * sizeof(float)) == 0) {}

    template <class Lanes>
    NORMOPT_INLINE void put(Index i, Floats value, Lanes lanes) const {
        if constexpr (std::is_same_v<T, float> && std::is_same_v<Lanes, Full>) {
            if (streaming) return stream(to + i, value);
        }
        store(to + i, value, lanes);
    }

    T* to;
    bool streaming;  // only ever of whole cache lines
};

// Works out what the activation was given.
template <class T>
struct Preactivation {
    Preactivation(const Coefficients& c, const void* x, const void* residual)
        : x(static_cast<const T*>(x)),
          residual(static_cast<const T*>(residual)),
          centre(c[Coefficients::centre]),
          scale(c[Coefficients::scale]),
          shift(c[Coefficients::shift]) {}

    template <class Channels, class Lanes>
    NORMOPT_INLINE Floats centred(Index i, Channels of, Lanes lanes) const {
        prefetch(x, i + kPrefetchBytes / sizeof(T));
        return load(x + i, lanes) - of(centre);
    }

    template <class Channels, class Lanes>
    NORMOPT_INLINE Floats from(Floats centred, Index i, Channels of, Lanes lanes) const {
        const Floats normalized = centred * of(scale) + of(shift);
        if (!residual) return normalized;
        prefetch(residual, i + kPrefetchBytes / sizeof(T));
        return normalized + load(residual + i, lanes);
    }

    const T *x, *residual;
    const float *centre, *scale, *shift;
};

template <class Body>
NORMOPT_INLINE void with_types(DType dtype, Activation act, Body body) {
    with_type(dtype, [&](auto type) { with_activation(act, [&](auto activation) { body(type, activation); }); });
}

// Sums are kept in floats for this many additions, and then moved to doubles.
constexpr Index kFloatTerms = 32;
constexpr Index kMaxColumns = 1024;

struct Terms {
    Floats plain, centred;
};

// Adds the terms of rows [begin, end) and `count` channels to their sums, for channels-last data.
template <class TermsAt>
void sum_columns(Slab slab, Index begin, Index end, Index first, Index count, const TermsAt terms, GradientSums* sums) {
    alignas(64) float plain[kMaxColumns], centred[kMaxColumns];
    for (Index row = begin; row < end;) {
        std::fill_n(plain, round_up(count, kLanes), 0.0f);
        std::fill_n(centred, round_up(count, kLanes), 0.0f);
        for (const Index stop = std::min(row + kFloatTerms, end); row < stop; ++row) {
            for_vectors(count, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                const Terms t = terms(row * slab.channels + first + i, AdjacentChannels{first + i}, lanes);
                store(plain + i, load(plain + i) + t.plain);
                store(centred + i, load(centred + i) + t.centred);
            });
        }
        for (Index i = 0; i < count; ++i) sums[i].plain += plain[i], sums[i].centred += centred[i];
    }
}

// The same for one channel that lies in runs.
template <class TermsAt>
void sum_runs(Slab slab, Index begin, Index end, Index channel, const TermsAt terms, GradientSums* sums) {
    Doubles plain{}, centred{};
    for (Index row = begin; row < end; ++row) {
        for (Index done = 0; done < slab.inner; done += kFloatTerms * kLanes) {
            const Index start = (row * slab.channels + channel) * slab.inner + done;
            const Index length = std::min(kFloatTerms * kLanes, slab.inner - done);
            Terms block{};
            for_vectors(length, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                const Terms t = terms(start + i, OneChannel{channel}, lanes);
                block.plain += pad(t.plain, Floats{}, lanes);
                block.centred += pad(t.centred, Floats{}, lanes);
            });
            plain += widen(block.plain);
            centred += widen(block.centred);
        }
    }
    *sums = {total(plain), total(centred)};
}

template <class TermsAt>
void sum_per_channel(Slab slab, int threads, const TermsAt& terms, GradientSums* sums) {
    const Index channels = slab.channels, block = slab.inner == 1 ? kMaxColumns : 1;
    const Index blocks = ceil_div(channels, block);
    const Index most_parts = std::min<Index>({slab.outer, 64, slab.outer * slab.inner / 128});
    const Index parts = std::max<Index>(1, std::min(slab.elements() / kParallelElements, most_parts));
    std::vector<GradientSums> later_parts((parts - 1) * channels);
    std::fill_n(sums, channels, GradientSums{});

    parallel_for(parts * blocks, slab.elements(), threads, [&](Index first_task, Index last_task) {
        for (Index task = first_task; task < last_task; ++task) {
            const Index part = task / blocks, first = task % blocks * block;
            const Index begin = slab.outer * part / parts, end = slab.outer * (part + 1) / parts;
            GradientSums* to = (part ? &later_parts[(part - 1) * channels] : sums) + first;
            if (slab.inner == 1) {
                sum_columns(slab, begin, end, first, std::min(block, channels - first), terms, to);
            } else {
                sum_runs(slab, begin, end, first, terms, to);
            }
        }
    });
    for (Index part = 1; part < parts; ++part) {
        const GradientSums* from = &later_parts[(part - 1) * channels];
        for (Index i = 0; i < channels; ++i) sums[i].plain += from[i].plain, sums[i].centred += from[i].centred;
    }
}

}  // namespace

std::vector<float> read_floats(DType dtype, const void* from, Index count, float absent) {
    std::vector<float> values(count, absent);
    if (from)
        with_type(dtype, [&](auto type) { convert(static_cast<const decltype(type)*>(from), &values[0], count); });
    return values;
}

void write_floats(DType dtype, const std::vector<float>& values, void* to) {
    if (to) with_type(dtype, [&](auto type) { convert(&values[0], static_cast<decltype(type)*>(to), values.size()); });
}

Parameters::Parameters(DType dtype, const void* weight, const void* bias, Index channels)
    : weight(read_floats(dtype, weight, channels, 1.0f)), bias(read_floats(dtype, bias, channels, 0.0f)) {}

void normalize(Slab slab, const Coefficients& coefficients, const void* x, const void* residual, Activation act,
               void* y, int threads) {
    with_types(slab.dtype, act, [&](auto type, auto activation) {
        using T = decltype(type);
        const Preactivation<T> input(coefficients, x, residual);
        const Output<T> out(slab, y);
        for_each_vector(slab, threads, [=](Index i, auto of, auto lanes) NORMOPT_INLINE_LAMBDA {
            out.put(i, activation.forward(input.from(input.centred(i, of, lanes), i, of, lanes)), lanes);
        });
    });
}

void normalize_pieces(Slab slab, const Coefficients& coefficients, const std::vector<Index>& addresses,
                      const std::vector<Index>& widths, Activation act, void* y, int threads) {
    with_types(slab.dtype, act, [&](auto type, auto activation) {
        using T = decltype(type);
        parallel_for(slab.outer, slab.elements(), threads, [&](Index begin, Index end) {
            Preactivation<T> input(coefficients, nullptr, nullptr);
            for (Index row = begin; row < end; ++row) {
                T* to = static_cast<T*>(y) + row * slab.channels;
                Index first = 0;
                for (std::size_t piece = 0; piece < widths.size(); first += widths[piece++]) {
                    input.x = reinterpret_cast<const T*>(addresses[piece]) + row * widths[piece];
                    for_vectors(widths[piece], [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                        const AdjacentChannels of{first + i};
                        const Floats value = input.from(input.centred(i, of, lanes), i, of, lanes);
                        store(to + first + i, activation.forward(value), lanes);
                    });
                }
            }
        });
    });
}

void sum_gradients(Slab slab, const Coefficients& coefficients, Upstream upstream, void* grad_sum, GradientSums* sums,
                   int threads) {
    with_types(slab.dtype, upstream.act, [&](auto type, auto activation) {
        using T = decltype(type);
        const Preactivation<T> input(coefficients, upstream.x, upstream.residual);
        const T* grad_y = static_cast<const T*>(upstream.grad_y);
        T* out = static_cast<T*>(grad_sum);
        const auto terms = [=](Index i, auto of, auto lanes) NORMOPT_INLINE_LAMBDA {
            prefetch(grad_y, i + kPrefetchBytes / sizeof(T));
            const Floats centred = input.centred(i, of, lanes);
            const Floats g = activation.backward(input.from(centred, i, of, lanes), load(grad_y + i, lanes));
            if (out) store(out + i, g, lanes);
            return Terms{g, g * centred};
        };
        sum_per_channel(slab, threads, terms, sums);
    });
}

void input_gradient(Slab slab, const Coefficients& coefficients, Upstream upstream, bool frozen, void* grad_x,
                    int threads) {
    with_types(slab.dtype, upstream.act, [&](auto type, auto activation) {
        using T = decltype(type);
        const Preactivation<T> input(coefficients, upstream.x, upstream.residual);
        const T* grad_y = static_cast<const T*>(upstream.grad_y);
        const Output<T> out(slab, grad_x);
        const float *rstd = coefficients[Coefficients::rstd], *slope = coefficients[Coefficients::slope];
        const float* offset = coefficients[Coefficients::offset];
        for_each_vector(slab, threads, [=](Index i, auto of, auto lanes) NORMOPT_INLINE_LAMBDA {
            prefetch(grad_y, i + kPrefetchBytes / sizeof(T));
            const Floats centred = input.centred(i, of, lanes);
            const Floats g = activation.backward(input.from(centred, i, of, lanes), load(grad_y + i, lanes));
            const Floats through_statistics = frozen ? Floats{} : centred * of(rstd) * of(slope) + of(offset);
            out.put(i, g * of(input.scale) + through_statistics, lanes);
        });
    });
}

}  // namespace normopt
