#include "meter.h"

#include <cmath>

namespace normopt {

Meter::Meter(Index pixels, Index channels)
    : pixels_(pixels),
      channels_(channels),
      pitch_(round_up(channels, kMostLanes) + kMostLanes),
      parts_(std::clamp<Index>(pixels * channels >> 15, 1, std::min<Index>(256, ceil_div(pixels, 128)))),
      totals_(2 * parts_ * pitch_) {}

bool Meter::pays(Index pixels, Index channels) {
    return channels >= 8 && pixels >= 2048 && pixels * channels >= 1 << 19;
}

void Meter::read(double* moments) const {
    for (Index c = 0; c < channels_; ++c) {
        double sum = 0, squares = 0;
        for (Index i = 0; i < parts_; ++i)
            sum += totals_[2 * i * pitch_ + c], squares += totals_[(2 * i + 1) * pitch_ + c];
        const double deviations = squares - sum * sum / pixels_;
        moments[c] = sum / pixels_, moments[channels_ + c] = squares <= 1e6 * deviations ? deviations : NAN;
    }
}

}  // namespace normopt
