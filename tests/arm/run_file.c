/* Usage: run_file MODEL < INPUTS > OUTPUTS
 * Each tensor in either stream is its sizes and its count of bytes, all as int64, and then those bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "normopt.h"

static void require(int holds, const char* what) {
    if (holds) return;
    fprintf(stderr, "cannot %s. %s\n", what, normopt_last_error());
    exit(1);
}

int main(int argc, char** argv) {
    normopt_model* model;
    require(argc == 2 && normopt_load(argv[1], 2, &model) == NORMOPT_OK, "load the model");
    const normopt_info* info = normopt_describe(model);
    normopt_tensor *inputs = calloc(info->input_count, sizeof *inputs),
                   *outputs = calloc(info->output_count, sizeof *outputs);
    for (int i = 0; i < info->input_count; ++i) {
        normopt_tensor* x = &inputs[i];
        x->dtype = info->inputs[i].dtype, x->rank = info->inputs[i].rank;
        require(fread(x->shape, 8, x->rank, stdin) + fread(&x->bytes, 8, 1, stdin) == x->rank + 1u, "read a shape");
        require(fread(x->data = malloc(x->bytes), 1, x->bytes, stdin) == x->bytes, "read an input");
    }
    require(!normopt_output_shapes(model, inputs, info->input_count, outputs, info->output_count), "take the shapes");
    for (int i = 0; i < info->output_count; ++i) outputs[i].data = malloc(outputs[i].bytes);
    require(!normopt_run(model, inputs, info->input_count, outputs, info->output_count), "run");
    for (const normopt_tensor* y = outputs; y < outputs + info->output_count; ++y) {
        fwrite(y->shape, 8, y->rank, stdout), fwrite(&y->bytes, 8, 1, stdout), fwrite(y->data, 1, y->bytes, stdout);
    }
    normopt_free(model);
    return 0;
}
