/* Runs the `.normopt` files that `normopt convert --format native` writes. Link with -lnormopt.
 *
 * Any thread may call any function, and several may run one model at once. A process may load a model and then fork.
 * No function throws, aborts or prints. docs/c.md has an example.
 */
#ifndef NORMOPT_H
#define NORMOPT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct normopt_model normopt_model;

/* After any but NORMOPT_OK, normopt_last_error() says what happened and what to do. */
typedef enum normopt_status {
    NORMOPT_OK = 0,
    NORMOPT_BAD_ARGUMENT = 1, /* a null pointer, a wrong count or dtype, or a buffer that cannot serve */
    NORMOPT_CANNOT_OPEN = 2,  /* the file is missing, or may not be read */
    NORMOPT_BAD_FILE = 3,     /* it is damaged, of another kind, or newer than this library */
    NORMOPT_REFUSED = 4,      /* the model does not take this shape */
    NORMOPT_DECLINED = 5,     /* nor these values, such as a NaN in an int8 layer */
    NORMOPT_OUT_OF_MEMORY = 6
} normopt_status;

/* 0 is none, so that a dtype cannot be forgotten. A bool is a byte that holds 0 or 1. */
typedef enum normopt_dtype {
    NORMOPT_FLOAT32 = 1,
    NORMOPT_UINT8 = 2,
    NORMOPT_INT8 = 3,
    NORMOPT_FLOAT16 = 5,
    NORMOPT_BOOL = 6,
    NORMOPT_INT16 = 7,
    NORMOPT_INT32 = 8,
    NORMOPT_INT64 = 9,
    NORMOPT_FLOAT64 = 10,
    NORMOPT_COMPLEX64 = 11,
    NORMOPT_COMPLEX128 = 12
} normopt_dtype;

#define NORMOPT_MAX_RANK 16

/* A dense, row-major array in the caller's memory. */
typedef struct normopt_tensor {
    void* data;   /* aligned to its dtype */
    size_t bytes; /* how many there are at `data`, which may be more than the shape needs */
    normopt_dtype dtype;
    int rank;
    int64_t shape[NORMOPT_MAX_RANK];
} normopt_tensor;

/* What the model takes or returns in one place. */
typedef struct normopt_spec {
    const char* name;
    normopt_dtype dtype;
    int rank;
    int64_t shape[NORMOPT_MAX_RANK];    /* -1 for a size that is open */
    const char* axes[NORMOPT_MAX_RANK]; /* an open size's name, or "?" if it follows from the inputs'; otherwise "" */
} normopt_spec;

/* All text is UTF-8. Later versions may add members at the end. */
typedef struct normopt_info {
    int input_count, output_count, label_count;
    const normopt_spec *inputs, *outputs;
    const char* const* labels;   /* the names of the classes, if the file has them */
    const char* interface_json;  /* also has the preprocessing, and how the outputs nest in the original's result */
    const char* instruction_set; /* of the kernels in use */
    int threads;
} normopt_info;

/* `path` is the file, or a bundle's folder that holds it. A run uses `threads` threads; 0 means one for each core that
 * this process may use. `*model` is null after a failure. The file is not needed afterwards. */
normopt_status normopt_load(const char* path, int threads, normopt_model** model);

/* Likewise from a file's bytes, which are not needed afterwards either. */
normopt_status normopt_load_memory(const void* data, size_t bytes, int threads, normopt_model** model);

/* The result lives as long as the model. It is null for a null model. */
const normopt_info* normopt_describe(const normopt_model* model);

/* Sets each output's dtype, rank, shape and bytes for inputs of these dtypes and shapes. It reads and sets no `data`:
 * before a run, give each output one with room for its new `bytes`. */
normopt_status normopt_output_shapes(const normopt_model* model, const normopt_tensor* inputs, int input_count,
                                     normopt_tensor* outputs, int output_count);

/* Writes each output to its `data`, which has room for `bytes`, and sets its dtype, rank and shape. The inputs are not
 * written, and no output may overlap another tensor. After a failure, the outputs hold no result. */
normopt_status normopt_run(const normopt_model* model, const normopt_tensor* inputs, int input_count,
                           normopt_tensor* outputs, int output_count);

/* No run of this model may be under way. A null model is ignored. */
void normopt_free(normopt_model* model);

/* Why the last call that failed on this thread did so, or "". It stays until the next failure on this thread. */
const char* normopt_last_error(void);

/* For normopt's Python package alone. It is null unless `stamp` is that of the very source of this library. */
const void* normopt_internals(const char* stamp);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
