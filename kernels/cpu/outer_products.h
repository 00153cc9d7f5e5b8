// Sums of outer products: the matrix product whose depth is the outer axis of both factors.
#pragma once

#include <vector>

#include "product.h"

namespace normopt {

constexpr Index kStrip = 16;  // rows that are staged together, a cache line for each term

// The memory that the next chunk will stage, which is fetched while this one is multiplied. Each product takes a *job*:
// a panel's width of one pixel for every few of its terms.
class Lookahead {
public:
    static constexpr Index kTermsPerPixel = 4;
    struct Job {
        std::uintptr_t address = 0, pitch = 0;
    };

    void start(Index products, Index terms) {
        jobs_.clear(), products_ = products, pixels_ = std::max<Index>(1, terms / kTermsPerPixel), next_ = credit_ = 0;
    }

    void add(const float* tensor, Index pitch, Index begin, Index end, Index channel, Index channels) {
        for (Index pixel = begin; pixel < end; pixel += pixels_) {
            for (Index c = channel; c < channel + channels; c += kPanelColumns) {
                jobs_.push_back({std::uintptr_t(tensor) + (pixel * pitch + c) * sizeof(float), pitch * sizeof(float)});
            }
        }
    }

    Job take() {
        if ((credit_ += jobs_.size()) < products_ || next_ == jobs_.size()) return {};
        credit_ -= products_;
        return jobs_[next_++];
    }

private:
    std::vector<Job> jobs_;
    Index products_ = 0, pixels_ = 0, credit_ = 0;
    std::size_t next_ = 0;
};

// sums[r, c] = a[k, r] * b[k, c] over the terms k, or with `adds`, +=; for up to a strip of rows and a panel of
// columns. The rows of `a` are kStrip apart, and those of the others kPanelColumns.
void multiply_strip(const float* a, const float* b, Index terms, Index rows, Index columns, float* sums, bool adds,
                    Lookahead& ahead);

}  // namespace normopt
