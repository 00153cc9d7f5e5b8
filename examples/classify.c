/* Prints the likeliest class of a binary PPM image, for a file that was converted with --embed-preprocessing. */
#include <stdio.h>
#include <stdlib.h>

#include "normopt.h"

static void fail(const char* message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(normopt_status status) {
    if (status != NORMOPT_OK) fail(normopt_last_error());
}

static normopt_tensor read_image(FILE* file) {
    int width, height, brightest;
    if (fscanf(file, "P6 %5d %5d %5d%*c", &width, &height, &brightest) != 3 || width < 1 || height < 1 ||
        brightest != 255) {
        fail("The image must be a binary PPM of 8 bits, with no comments.");
    }
    const size_t bytes = (size_t)height * width * 3;
    const normopt_tensor image = {malloc(bytes), bytes, NORMOPT_UINT8, 4, {1, height, width, 3}};
    if (!image.data || fread(image.data, 1, bytes, file) != bytes) fail("The image is cut short, or too large.");
    return image;
}

int main(int argc, char** argv) {
    if (argc != 2) fail("Usage: classify model.normopt < image.ppm");
    normopt_model* model;
    check(normopt_load(argv[1], 0, &model));

    normopt_tensor image = read_image(stdin), scores;
    check(normopt_output_shapes(model, &image, 1, &scores, 1));
    if (scores.dtype != NORMOPT_FLOAT32 || scores.rank != 2 || !scores.bytes) fail("The model is no classifier.");
    const float* const score = scores.data = malloc(scores.bytes);
    check(normopt_run(model, &image, 1, &scores, 1));

    int best = 0;
    for (int i = 1; i < scores.shape[1]; ++i) {
        if (score[i] > score[best]) best = i;
    }
    const normopt_info* info = normopt_describe(model);
    printf("%d %.4f %s\n", best, score[best], best < info->label_count ? info->labels[best] : "");

    free(scores.data);
    free(image.data);
    normopt_free(model);
    return 0;
}
