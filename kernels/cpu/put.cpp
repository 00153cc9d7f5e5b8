#include <algorithm>
#include <numeric>

#include "indexing.h"
#include "narrow_kernels.h"
#include "parallel.h"

namespace normopt {
namespace {

// One thread takes all the points that can meet in an element, and in their order.
template <class T, class Join>
void put_rows(const std::vector<Index>& sizes, const T* values, const Index* value_strides,
              const std::vector<Lookup>& lookups, T* y, const Index* y_strides, bool wraps, int threads, Join join) {
    constexpr Index kPiece = 1024, kLeastShare = 64;
    const Index last = sizes.size() - 1,
                total = std::accumulate(sizes.begin(), sizes.end(), Index(1), std::multiplies());
    const auto shares = [&](Index axis) {
        return y_strides[axis] ? ceil_div(sizes[axis], axis == last ? kLeastShare : 1) : 1;
    };
    Index shared = 0;
    for (Index axis = 0; axis <= last && shares(shared) < 4 * threads; ++axis) {
        if (shares(axis) > shares(shared)) shared = axis;
    }
    const Index share = !y_strides[shared] ? sizes[shared] : shared == last ? kLeastShare : 1;
    parallel_for(shares(shared), total, threads, [&](Index begin, Index end) {
        std::vector<Index> low(sizes.size()), high = sizes;
        low[shared] = begin * share, high[shared] = std::min(end * share, sizes[shared]);
        Index offsets[kPiece];
        const Index value_step = value_strides[last], y_step = y_strides[last];
        for (std::vector<Index> point = low; point[0] < high[0];) {
            const Index count = std::min(kPiece, high[last] - point[last]);
            const T* const from = values + offset_of(point, value_strides);
            const auto [shift, scattered] = look_up(lookups, point, count, y_step, wraps, offsets);
            T* const to = y + offset_of(point, y_strides) + shift;
            if (scattered) {
                for (Index i = 0; i < count; ++i) to[offsets[i]] = join(to[offsets[i]], from[i * value_step]);
            } else {
                for (Index i = 0; i < count; ++i) to[i * y_step] = join(to[i * y_step], from[i * value_step]);
            }
            point[last] += count;
            for (Index axis = last; axis && point[axis] == high[axis]; ++point[--axis]) point[axis] = low[axis];
        }
    });
}

template <class T>
void put_as(const std::vector<Index>& sizes, const void* values, const Index* value_strides,
            const std::vector<Lookup>& lookups, void* y, const Index* y_strides, Combine combine, bool wraps,
            int threads) {
    const auto with = [&](auto join) {
        put_rows(sizes, static_cast<const T*>(values), value_strides, lookups, static_cast<T*>(y), y_strides, wraps,
                 threads, join);
    };
    // Integers wrap round, as torch's do.
    using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
    if constexpr (std::is_signed_v<T>) {
        if (combine == Combine::add) return with([](T a, T b) { return T(Wrapping(a) + Wrapping(b)); });
        if (combine == Combine::mul) return with([](T a, T b) { return T(Wrapping(a) * Wrapping(b)); });
        if (combine == Combine::max) return with([](T a, T b) { return b != b || a < b ? b : a; });
        if (combine == Combine::min) return with([](T a, T b) { return b != b || b < a ? b : a; });
    }
    with([](T, T b) { return b; });
}

}  // namespace

void put(const std::vector<Index>& sizes, const void* values, const Index* value_strides,
         const std::vector<Lookup>& lookups, void* y, const Index* y_strides, ValueType type, Combine combine,
         bool wraps, int threads) {
    const auto kernel = type == ValueType::float32 ? put_as<float>
                        : type == ValueType::int64 ? put_as<std::int64_t>
                        : type == ValueType::int32 ? put_as<std::int32_t>
                                                   : put_as<std::uint8_t>;
    kernel(sizes, values, value_strides, lookups, y, y_strides, combine, wraps, threads);
}

}  // namespace normopt
