/* Programs that make life hard for a library. Usage: c_host TASK FILE. The file takes and returns float32[batch, 4096].
 */
#define _GNU_SOURCE
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "normopt.h"

#define REQUIRE(fact) ((fact) ? (void)0 : (fprintf(stderr, "%s: %s\n", #fact, normopt_last_error()), exit(1)))

enum { kBatch = 64, kWidth = 4096 };
static float x[kBatch][kWidth], expected[kBatch][kWidth];
static normopt_model* model;

/* The allocation with this number fails. Other threads' are not counted. */
static __thread long allocations, failing = -1;
void* __libc_malloc(size_t bytes);
void* malloc(size_t bytes) { return allocations++ == failing ? NULL : __libc_malloc(bytes); }

static normopt_status run(int batch, float (*y)[kWidth]) {
    const normopt_tensor input = {x, sizeof x, NORMOPT_FLOAT32, 2, {batch, kWidth}};
    normopt_tensor output = {.data = y, .bytes = sizeof x};
    return normopt_run(model, &input, 1, &output, 1);
}

static void* run_every_batch(void* unused) {
    float (*y)[kWidth] = malloc(sizeof x);
    for (int batch = 1; batch <= kBatch; ++batch) {
        REQUIRE(run(batch, y) == NORMOPT_OK && !memcmp(y, expected, batch * sizeof *x));
    }
    free(y);
    return unused;
}

static void* load_once_cancelled(void* path) {
    pthread_cancel(pthread_self());
    REQUIRE(normopt_load(path, 2, &model) == NORMOPT_OK);
    pthread_testcancel();
    return NULL;
}

int main(int argc, char** argv) {
    REQUIRE(argc == 3);
    const char* task = argv[1];
    for (int i = 0; i < kBatch * kWidth; ++i) x[i / kWidth][i % kWidth] = i % 977 - 488.5f;
    x[0][0] = 1e-40f, x[0][1] = INFINITY, x[0][2] = 3e38f;
    pthread_t threads[4];
    void* ending;
    pthread_create(threads, NULL, load_once_cancelled, argv[2]);
    pthread_join(*threads, &ending);
    REQUIRE(ending == PTHREAD_CANCELED && run(kBatch, expected) == NORMOPT_OK);

    if (!strcmp(task, "arithmetic")) {
        fesetround(FE_UPWARD);
        feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO);
        run_every_batch(NULL);
        REQUIRE(fegetround() == FE_UPWARD);
    } else if (!strcmp(task, "fork")) {
        for (int i = 0; i < 4; ++i) pthread_create(threads + i, NULL, run_every_batch, NULL);
        for (int i = 0, status; i < 8; ++i) {
            if (!fork()) alarm(120), run_every_batch(NULL), _exit(0);
            REQUIRE(wait(&status) > 0 && status == 0);
        }
        for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
    } else if (!strcmp(task, "allocations")) {
        static float y[kBatch][kWidth];
        do {
            normopt_free(model);
            allocations = 0, ++failing;
            normopt_status status = normopt_load(argv[2], 2, &model);
            if (status == NORMOPT_OK) status = run(kBatch, y);
            REQUIRE(status == NORMOPT_OK ? !memcmp(y, expected, sizeof y) : status == NORMOPT_OUT_OF_MEMORY);
        } while (allocations > failing);
        REQUIRE(failing > 100);
    } else {
        struct rlimit before, none;
        getrlimit(RLIMIT_AS, &before);
        none = before, none.rlim_cur = 0;
        setrlimit(RLIMIT_AS, &none);
        normopt_model* another;
        REQUIRE(normopt_load(argv[2], 2, &another) == NORMOPT_OUT_OF_MEMORY && !another);
        REQUIRE(strstr(normopt_last_error(), "not enough memory"));
        setrlimit(RLIMIT_AS, &before);
        run_every_batch(NULL);
    }
    normopt_free(model);
    return 0;
}
