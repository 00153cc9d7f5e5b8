#include "narrow_epilogue.h"

#include <iterator>

#include "epilogue.h"

namespace normopt {
namespace {

// What an epilogue does, as bits. With AMX it is half of the time, so the usual ones are compiled without their tests.
enum : int {
    kIntegers = 1,  // the sums are
    kScales = 2,
    kFloatOther = 4,
    kByteOther = 8,
    kShortOther = 16,
    kJoinsLast = 32,
    kRounds = 64,  // although it writes floats
    kToBytes = 128,
    kToShorts = 256,
    kWatches = 512,
    kOffset = 1024,  // a grid has a zero point other than 0
    kConvertsAtOnce = 2048,
    kGains = 4096,  // for the residual and the result
    kAnyForm = -1,
};

constexpr int kInt8 = kIntegers | kScales;
constexpr bool kHasInt8 = std::string_view(kInstructionSet) != "portable";

template <int... forms, class Body>
void with_form(int form, Body body) {
    ((form == forms ? body(std::integral_constant<int, forms>{}) : void()), ...);
}

}  // namespace

template <class Act, int fixed>
void NarrowEpilogue::finish_as(const NarrowEpilogue& self, const Strip& strip, Index rows) {
    const int form = fixed == kAnyForm ? self.form_ : fixed;
    const Pixels other = self.conv_.other, y = self.conv_.y;
    const ByteGrid other_grid = self.other_grid_, y_grid = self.y_grid_;
    const bool multiplies = Join(self.conv_.shape.join) == Join::multiply_after, from_zero = !(form & kOffset);
    const Index stride = strip.stride, *const pixels = strip.pixels;
    const Index other_ahead = strip.rows_ahead * other.pitch + strip.columns_ahead;
    const Index y_ahead = strip.rows_ahead * y.pitch + strip.columns_ahead;
    NanWatch watch;
    for_strips(strip.columns, [&](Index c, auto& x, auto lanes) NORMOPT_INLINE_LAMBDA {
        constexpr int kCount = sizeof x / sizeof(Floats);
        const auto each = [&](auto body)
                              NORMOPT_INLINE_LAMBDA { NORMOPT_UNROLL for (int v = 0; v < kCount; ++v) body(x[v], v); };
        const Index column = strip.column + c, vector = std::size_t(column) / kLanes;
        const auto at = [&](auto* data, Index offset, Index ahead) NORMOPT_INLINE_LAMBDA {
            NORMOPT_UNROLL for (Index i = 0; i < kCount * kLanes; i += kLine / sizeof *data) {
                prefetch(data + offset + column, ahead + i);
            }
            return data + offset + column;
        };
        Floats factors[kCount], biases[kCount];
        each([&](Floats&, int v) { factors[v] = self.factors_[vector + v], biases[v] = self.biases_[vector + v]; });
        const Floats *const other_gains = self.other_gains_.data(), *const y_gains = self.y_gains_.data();
        const float* sums = strip.sums + c;
        for (Index row = 0; row < rows; ++row, sums += stride) {
            const Index pixel = pixels[row];
            if (pixel < 0) continue;
            const auto join = [&](auto operation) NORMOPT_INLINE_LAMBDA {
                const auto combine = [&](Floats a, Floats b, int v) NORMOPT_INLINE_LAMBDA {
                    return operation(a, form & kGains ? b * other_gains[vector + v] : b);
                };
                const auto from = [&](auto element) NORMOPT_INLINE_LAMBDA {
                    return at(static_cast<const decltype(element)*>(other.data), pixel * other.pitch, other_ahead);
                };
                const auto with_plain = [&](const auto* from) NORMOPT_INLINE_LAMBDA {
                    each([&](Floats& a, int v) { a = combine(a, load(from + v * kLanes, lanes), v); });
                };
                if (form & kByteOther) {
                    const Byte* bytes = from(Byte{});
                    each([&](Floats& a, int v) {
                        a = combine(a, other_grid.load(bytes + v * kLanes, lanes, from_zero), v);
                    });
                } else if (form & kShortOther) {
                    with_plain(from(BFloat16{}));
                } else if (form & kFloatOther) {
                    with_plain(from(float{}));
                }
            };
            const auto to = [&](auto element) NORMOPT_INLINE_LAMBDA {
                return at(static_cast<decltype(element)*>(y.data), pixel * y.pitch, y_ahead);
            };
            each([&](Floats& a, int v) { a = load(sums + v * kLanes, lanes); });
            if (form & kIntegers) each([&](Floats& a, int) { a = __builtin_convertvector(Ints(a), Floats); });
            if (form & kScales) each([&](Floats& a, int v) { a = unfused(a * factors[v]); });
            each([&](Floats& a, int v) { a += biases[v]; });
            if (!(form & kJoinsLast)) join([](Floats a, Floats b) { return a + b; });
            activate_all<Act>(x);
            if (form & kJoinsLast) join([=](Floats a, Floats b) { return multiplies ? a * b : unfused(a) + b; });
            if (form & kGains) each([&](Floats& a, int v) { a *= y_gains[vector + v]; });
            if (form & kRounds) {
                each([&](Floats& a, int) { a = form & kScales ? y_grid.nearest(a) : nearest_bfloat16(a); });
            }
            if (form & kWatches) watch.see(x);
            if (form & kToBytes) {
                y_grid.store(to(Byte{}), x, lanes, from_zero);
            } else if (form & kToShorts) {
                store_bfloat16(to(BFloat16{}), x, lanes, form & kConvertsAtOnce);
            } else {
                each([floats = to(float{}), lanes](Floats& a, int v) { store(floats + v * kLanes, a, lanes); });
            }
        }
    });
    if (form & kWatches) watch.check();
}

NarrowEpilogue::NarrowEpilogue(const NarrowConv& conv) : conv_(conv), other_grid_(conv.other), y_grid_(conv.y) {
    const Pixels &other = conv.other, &y = conv.y;
    const bool to_bytes = y.element == Element::uint8, to_shorts = y.element == Element::bfloat16;
    factors_.resize(ceil_div(conv.shape.out_channels, kLanes));
    biases_.resize(factors_.size());
    NanWatch watch;
    for_vectors(conv.shape.out_channels, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
        const Floats bias = biases_[c / kLanes] = conv.bias ? load(conv.bias + c, lanes) : Floats{};
        if (!conv.weight_scale) return;
        const Floats factor = factors_[c / kLanes] = load(conv.weight_scale + c, lanes) * conv.rounded.scale;
        // If no sum can overflow, only a residual of floats can bring a NaN.
        watch.see({unfused(abs(factor) * 0x1p40f + abs(bias) * 4) * 0.0f});
    });
    if (to_bytes) watch.check();

    form_ = conv.pack.kernel.sums_integers() * kIntegers | bool(conv.weight_scale) * kScales;
    if (other.data) {
        form_ |= other.element == Element::uint8      ? kByteOther
                 : other.element == Element::bfloat16 ? kShortOther
                                                      : kFloatOther;
        if (Join(conv.shape.join) != Join::add_before) form_ |= kJoinsLast;
    }
    form_ |= to_bytes ? kToBytes : to_shorts ? kToShorts | converts_at_once() * kConvertsAtOnce : y.scale ? kRounds : 0;
    if (to_bytes && (!conv.weight_scale || form_ & (kFloatOther | kShortOther))) form_ |= kWatches;
    if (other.gains || y.gains) {
        form_ |= kGains;
        for (auto [to, from] : {std::pair{&other_gains_, other.gains}, std::pair{&y_gains_, y.gains}}) {
            to->assign(factors_.size(), broadcast(1));
            if (from) std::memcpy(to->data(), from, conv.shape.out_channels * sizeof(float));
        }
    }
    if ((to_bytes && y.zero_point) || (form_ & kByteOther && other.zero_point)) form_ |= kOffset;

    // A grid that starts at zero is a ReLU by itself.
    const bool implied = conv.act == Activation::relu && to_bytes && !y.zero_point && !(form_ & kJoinsLast);
    with_activation(implied ? Activation::none : conv.act, [&](auto act) {
        using Act = decltype(act);
        const auto choose = [&](auto form) { finish_ = finish_as<Act, form>; };
        finish_ = finish_as<Act, kAnyForm>;
        if constexpr (kHasInt8 && std::is_same_v<Act, Identity>) {
            constexpr int kBytes = kInt8 | kToBytes;
            with_form<kBytes, kBytes | kOffset, kBytes | kByteOther, kBytes | kByteOther | kOffset,
                      kBytes | kFloatOther | kWatches, kInt8, kInt8 | kFloatOther>(form_, choose);
            constexpr int kGained = kBytes | kGains;
            with_form<kGained, kGained | kOffset, kGained | kByteOther, kGained | kByteOther | kOffset,
                      kGained | kFloatOther | kWatches, kInt8 | kGains | kByteOther, kInt8 | kByteOther>(form_, choose);
        }
        if constexpr (kLanes == 16 && (std::is_same_v<Act, Identity> || std::is_same_v<Act, Relu>)) {
            constexpr int kShorts = kToShorts | kConvertsAtOnce;
            with_form<0, kFloatOther, kShorts, kShorts | kShortOther>(form_, choose);
        }
        if constexpr (kHasInt8 && !std::is_same_v<Act, Identity>) {
            with_form<kInt8, kInt8 | kToBytes | kOffset, kInt8 | kToBytes | kOffset | kGains>(form_, choose);
        }
    });
}

}  // namespace normopt
