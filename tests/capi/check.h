// Assertions for the C and C++ test programs.
#ifndef CHECK_H
#define CHECK_H

#include <gdr_window.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

static inline void check_at(int holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, what, gdrw_last_error());
        exit(1);
    }
}

#define CHECK(condition) check_at(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == GDRW_OK)
// The call gives GDRW_ERROR_<code>, and its text has `words` in it.
#define FAILS(call, code, words)                                                                   \
    CHECK((call) == GDRW_ERROR_##code && strstr(gdrw_last_error(), words))

static inline gdrw_gpu *open_sim(uint64_t budget) {
    gdrw_gpu_options options;
    memset(&options, 0, sizeof options);
    options.sim = 1;
    options.budget = budget;
    options.threads = 2;
    gdrw_gpu *gpu = NULL;
    OK(gdrw_gpu_open(&options, sizeof options, &gpu));
    return gpu;
}

// The byte that tests keep at an offset. Its period is prime, so a misplaced page shows.
static inline uint8_t byte_at(uint64_t offset) {
    return (uint8_t)(1 + offset % 251);
}

#endif
