// The passes over memory that batch norm and group norm share, once each channel's statistics are known.
#pragma once

#include <vector>

#include "aligned_floats.h"
#include "moments.h"

namespace normopt {

// A dense [outer, channels, inner] block of a tensor. `inner` is 1 for channels-last data.
struct Slab {
    DType dtype;
    Index outer, channels, inner;
    bool uncached;  // the whole tensor is too large to stay in cache

    Index elements() const { return outer * channels * inner; }
};

// With its input, a tensor of this size fills a 32 MB last-level cache.
constexpr bool outgrows_cache(DType dtype, Index elements) { return elements * element_bytes(dtype) >= 16 << 20; }

// A layer's weight and bias as floats, or ones and zeros where it has none.
struct Parameters {
    Parameters(DType dtype, const void* weight, const void* bias, Index channels);
    std::vector<float> weight, bias;
};

std::vector<float> read_floats(DType dtype, const void* from, Index count, float absent);
void write_floats(DType dtype, const std::vector<float>& values, void* to);

// Per channel, the value before the activation is (x - centre) * scale + shift. Subtracting first keeps it accurate
// when the mean dwarfs the spread. In the backward pass, with g the gradient of that value,
// grad_x = g * scale + (x - centre) * rstd * slope + offset.
class Coefficients {
public:
    explicit Coefficients(Index channels) : pitch_(round_up(channels, kLanes)), values_(6 * pitch_) {}

    enum Name { centre, scale, shift, rstd, slope, offset };
    float* operator[](Name name) { return values_.data() + name * pitch_; }
    const float* operator[](Name name) const { return values_.data() + name * pitch_; }

    void set_forward(Index channel, double mean, double inverse_std, float weight, float bias) {
        const float rounded = mean;
        (*this)[centre][channel] = rounded;
        (*this)[rstd][channel] = inverse_std;
        (*this)[scale][channel] = inverse_std * weight;
        (*this)[shift][channel] = bias - rounding_of(mean) * inverse_std * weight;
    }

    // The averages, over all that share these statistics, of g * weight and of that times the normalised x.
    void set_backward(Index channel, double mean, double inverse_std, double average, double average_product) {
        (*this)[slope][channel] = -inverse_std * average_product;
        (*this)[offset][channel] = -inverse_std * (average - rounding_of(mean) * inverse_std * average_product);
    }

    // What `centre` lacks of the mean.
    static double rounding_of(double mean) { return mean - float(mean); }

private:
    Index pitch_;  // whole vectors, so that no load of a coefficient needs a mask
    AlignedFloats values_;
};

// Per channel, the sums of g and of g * (x - centre).
struct GradientSums {
    double plain = 0, centred = 0;

    double times_normalized(double mean, double inverse_std) const {
        return (centred - Coefficients::rounding_of(mean) * plain) * inverse_std;
    }
};

// The tensors that the backward pass reads; `residual` may be null.
struct Upstream {
    const void *grad_y, *x, *residual;
    Activation act;
};

void normalize(Slab slab, const Coefficients& coefficients, const void* x, const void* residual, Activation act,
               void* y, int threads);

// The same for channels-last data whose channels lie in several tensors, of these addresses and widths.
void normalize_pieces(Slab slab, const Coefficients& coefficients, const std::vector<Index>& addresses,
                      const std::vector<Index>& widths, Activation act, void* y, int threads);

// Also writes g to `grad_sum` unless that is null.
void sum_gradients(Slab slab, const Coefficients& coefficients, Upstream upstream, void* grad_sum, GradientSums* sums,
                   int threads);

// With `frozen` statistics, grad_x is only g * scale.
void input_gradient(Slab slab, const Coefficients& coefficients, Upstream upstream, bool frozen, void* grad_x,
                    int threads);

}  // namespace normopt
