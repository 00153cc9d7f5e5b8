// The geometry of a convolution, in one to three dimensions.
#pragma once

#include <algorithm>
#include <cstdint>

namespace normopt {

using Index = std::int64_t;

// What a window finds beyond the edge of an image.
enum class Border : Index { zeros, reflect, replicate };

// Python passes this as a tuple, which may end after `pad_left`. The padding at an axis's end is whatever the output's
// size needs, and a negative padding skips inputs.
struct ConvShape {
    Index batch, height, width, channels, out_height, out_width, out_channels, groups;
    Index kernel_height, kernel_width, stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left;
    // Floats from one pixel to the next in x (if it is channels-last), the residual and y, which can thus be slices of
    // the channels of wider tensors.
    Index x_pitch = 0, other_pitch = 0, y_pitch = 0;
    // 0: act(conv + bias + residual). 1: act(conv + bias) + residual. 2: act(conv + bias) * residual.
    Index join = 0;
    // The outermost axis of a clip or a volume. Each frame of each sample is an *image*.
    Index frames = 1, out_frames = 1, kernel_frames = 1, stride_frames = 1, dilation_frames = 1, pad_front = 0;
    Border border = Border::zeros;
    // For a phase of a transposed convolution, whose results are spread over y and the residual: the pixels from one
    // column, line, frame and sample to the next. Otherwise they are 0.
    Index y_column = 0, y_line = 0, y_frame = 0, y_sample = 0;

    Index taps() const { return kernel_frames * kernel_height * kernel_width; }
    Index out_images() const { return batch * out_frames; }
    Index out_pixels() const { return out_images() * out_height * out_width; }
    Index in_pixels() const { return batch * frames * height * width; }
    bool is_depthwise() const { return groups > 1 && groups == channels && groups == out_channels; }

    // Whether each result reads the one pixel with its own number.
    bool is_pointwise() const {
        return taps() * stride_frames * stride_height * stride_width == 1 && !(pad_front | pad_top | pad_left) &&
               out_frames == frames && out_height == height && out_width == width;
    }

    // The input at position i of an axis of this size, or -1 for a zero.
    Index source(Index i, Index size) const {
        if (std::uint64_t(i) < std::uint64_t(size)) return i;
        if (border == Border::zeros) return -1;
        return std::clamp<Index>(border == Border::replicate ? i : i < 0 ? -i : 2 * (size - 1) - i, 0, size - 1);
    }

    // The image of x that an image of y reads through a frame of the kernel, or -1.
    Index source_image(Index image, Index tap) const {
        const Index sample = out_frames == 1 ? image : image / out_frames;
        const Index frame =
            source((image - sample * out_frames) * stride_frames - pad_front + tap * dilation_frames, frames);
        return frame < 0 ? -1 : sample * frames + frame;
    }

    // The pixel of y that the result with this number goes to.
    Index place(Index result) const {
        if (!y_column) return result;
        const Index line = result / out_width, image = line / out_height;
        return image / out_frames * y_sample + image % out_frames * y_frame + line % out_height * y_line +
               result % out_width * y_column;
    }
};

}  // namespace normopt
