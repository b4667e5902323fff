// Assertions, the runner of cases, and access to the GPU or its doubles. None of it calls libgdrapi.
#ifndef SUPPORT_H
#define SUPPORT_H

#include "cuda.h"

#include <errno.h>
#include <gdrapi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define PAGE GPU_PAGE_SIZE
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

// Assertions

_Noreturn void fail_at(const char *file, int line, const char *what);
void check_equal_at(const char *file, int line, const char *what, long long got, long long wanted);

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define EQUAL(got, wanted)                                                                         \
    check_equal_at(__FILE__, __LINE__, #got, (long long)(got), (long long)(wanted))
#define OK(call) check_equal_at(__FILE__, __LINE__, #call, (call), 0)

// Cases

void add_case(const char *name, void (*body)(void));

// Defines a case. Each runs in a process of its own, which starts with no CUDA, no connection and
// no budget, sliding or logging in its environment. It fails if it leaves anything on stderr.
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }           \
    static void name(void)

// Runs the cases whose names contain one of the arguments, or all. Returns an exit status.
int run_cases(int argc, char **argv);
_Noreturn void skip(const char *reason);
// From here on the case passes only if this signal kills it.
void expect_death_by(int signal_number);
// Returns what the case has printed to stderr since the last call.
const char *take_stderr(void);

// Processes and threads

// Runs `body` in a forked child. Returns its exit status, or minus the signal that killed it.
int in_child(void (*body)(const void *), const void *argument);
// Runs `body` on `count` threads at once, and waits for them.
void on_threads(size_t count, void (*body)(size_t index, void *shared), void *shared);
size_t thread_count(void);
void sleep_micros(long micros);
// The seconds of a monotonic clock.
double now(void);
// Whether a load raises SIGSEGV. It replaces the handler meanwhile, so nothing slides.
bool load_faults(const void *address);
bool has_fault_handler(void);
// Drains this CPU's write-combining buffers.
void store_fence(void);

// How much of an address range has GPU memory behind it, by /proc/self/maps.
size_t resident_bytes(const void *start, size_t size);

// The doubles

bool on_doubles(void);
// These skip the case on a real GPU.
void set_knob(const char *name, long value);
long counter(const char *name);
long cuda_calls(void);

// Checks a counter, except on a real GPU.
#define COUNTER_IS(name, wanted) (on_doubles() ? EQUAL(counter(name), wanted) : (void)0)

// The GPU

// Initialises CUDA and makes the GPU's primary context current.
CUcontext use_gpu(int ordinal);
// Zeroed cuMemAlloc memory that starts on a page, on the current context's GPU or else the first.
CUdeviceptr device_alloc(size_t size);

// Patterns. Their period is prime, so a misplaced page shows, and two seeds differ in every byte.

enum { PATTERN_PERIOD = 251 };

static inline uint8_t byte_at(size_t offset, size_t seed) {
    return (uint8_t)(1 + (offset + seed) % PATTERN_PERIOD);
}

void fill(uint8_t *bytes, size_t size, size_t seed);
uint8_t *new_pattern(size_t size, size_t seed);
size_t wrong_bytes(const uint8_t *bytes, size_t size, size_t seed);
// These go through CUDA's copies.
void fill_device(CUdeviceptr address, size_t size, size_t seed);
uint8_t *read_device(CUdeviceptr address, size_t size);
size_t wrong_device_bytes(CUdeviceptr address, size_t size, size_t seed);

#endif
