// Usage: sliding MIB THREADS
// Writes one mapping that is larger than the budget in several ways, with a new pattern each time.
// A kernel checks every word after each pass, and a thread checks the budget throughout.
// GDR_WINDOW_BUDGET is a whole number with K, M or G, and defaults to 220M.
#include "mapping.h"

// The pattern repeats after a prime number of words, so that one host buffer serves every copy.
#define PERIOD 4194301
#define MULTIPLIER 0x9E3779B97F4A7C15
#define TEXT(macro) QUOTE(macro)
#define QUOTE(tokens) #tokens

static uint64_t word_at(size_t index, uint64_t seed) {
    return index % PERIOD * MULTIPLIER + seed;
}

// Adds to `*wrong` the number of words that differ from `word_at`.
static const char kernel_text[] =
    ".version 6.0\n"
    ".target sm_50\n"
    ".address_size 64\n"
    ".visible .entry count_wrong(.param .u64 p_words, .param .u64 p_count, .param .u64 p_seed,\n"
    "                            .param .u64 p_wrong) {\n"
    "    .reg .pred %done, %right;\n"
    "    .reg .u32 %block, %blocks, %width, %thread;\n"
    "    .reg .u64 %words, %count, %seed, %wrong, %index, %stride, %at, %got, %wanted, %total;\n"
    "    ld.param.u64 %words, [p_words];\n"
    "    ld.param.u64 %count, [p_count];\n"
    "    ld.param.u64 %seed, [p_seed];\n"
    "    ld.param.u64 %wrong, [p_wrong];\n"
    "    mov.u32 %block, %ctaid.x;\n"
    "    mov.u32 %blocks, %nctaid.x;\n"
    "    mov.u32 %width, %ntid.x;\n"
    "    mov.u32 %thread, %tid.x;\n"
    "    cvt.u64.u32 %index, %thread;\n"
    "    mad.wide.u32 %index, %block, %width, %index;\n"
    "    mul.wide.u32 %stride, %blocks, %width;\n"
    "    mov.u64 %total, 0;\n"
    "NEXT:\n"
    "    setp.ge.u64 %done, %index, %count;\n"
    "    @%done bra DONE;\n"
    "    mad.lo.u64 %at, %index, 8, %words;\n"
    "    ld.volatile.global.u64 %got, [%at];\n"
    "    rem.u64 %wanted, %index, " TEXT(PERIOD) ";\n"
    "    mad.lo.u64 %wanted, %wanted, " TEXT(MULTIPLIER) ", %seed;\n"
    "    setp.eq.u64 %right, %got, %wanted;\n"
    "    @!%right add.u64 %total, %total, 1;\n"
    "    add.u64 %index, %index, %stride;\n"
    "    bra NEXT;\n"
    "DONE:\n"
    "    red.global.add.u64 [%wrong], %total;\n"
    "    ret;\n"
    "}\n";

static struct mapping mapping;
static size_t word_count;
static void *kernel; // null where kernels cannot run
static CUdeviceptr kernel_result;

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static void load_kernel(void) {
    void *module;
    CUresult result = cuModuleLoadData(&module, kernel_text);
    if (result == CUDA_ERROR_NOT_SUPPORTED) {
        puts("kernels cannot run here, so the words are checked through cuMemcpyDtoH");
        return;
    }
    OK(result);
    OK(cuModuleGetFunction(&kernel, module, "count_wrong"));
    kernel_result = device_alloc(sizeof(uint64_t));
    puts("a kernel checks the words");
}

static uint64_t wrong_words(uint64_t seed) {
    uint64_t wrong = 0;
    if (kernel) {
        void *parameters[] = {&mapping.device, &word_count, &seed, &kernel_result};
        OK(cuMemsetD8(kernel_result, 0, sizeof wrong));
        OK(cuLaunchKernel(kernel, 1024, 1, 1, 256, 1, 1, 0, NULL, parameters, NULL));
        OK(cuMemcpyDtoH(&wrong, kernel_result, sizeof wrong));
        return wrong;
    }
    for (size_t first = 0; first < word_count; first += PERIOD) {
        size_t count = smaller(PERIOD, word_count - first);
        uint64_t *words = (uint64_t *)read_device(mapping.device + 8 * first, 8 * count);
        for (size_t i = 0; i < count; i++)
            wrong += words[i] != word_at(i, seed);
        free(words);
    }
    return wrong;
}

struct pass {
    size_t threads;
    uint64_t seed;
    const uint64_t *pattern; // one period of it
};

// The first word of a thread's part. The parts do not start on pages.
static size_t part_start(const struct pass *pass, size_t index) {
    return word_count * index / pass->threads;
}

static void copy_part(size_t index, void *shared) {
    const struct pass *pass = shared;
    for (size_t at = part_start(pass, index), end = part_start(pass, index + 1); at < end;) {
        size_t count = smaller(PERIOD - at % PERIOD, end - at);
        const uint64_t *source = pass->pattern + at % PERIOD;
        OK(gdr_copy_to_mapping(mapping.handle, mapping.bytes + 8 * at, source, 8 * count));
        at += count;
    }
}

static void read_part(size_t index, void *shared) {
    const struct pass *pass = shared;
    uint64_t *words = malloc(8 * PERIOD);
    CHECK(words);
    for (size_t at = part_start(pass, index), end = part_start(pass, index + 1); at < end;) {
        size_t count = smaller(PERIOD - at % PERIOD, end - at);
        OK(gdr_copy_from_mapping(mapping.handle, words, mapping.bytes + 8 * at, 8 * count));
        OK(memcmp(words, pass->pattern + at % PERIOD, 8 * count));
        at += count;
    }
    free(words);
}

static void store_words(size_t first, size_t end, uint64_t seed) {
    volatile uint64_t *words = (uint64_t *)mapping.bytes;
    for (size_t i = first; i < end; i++)
        words[i] = word_at(i, seed);
}

static void store_part(size_t index, void *shared) {
    const struct pass *pass = shared;
    store_words(part_start(pass, index), part_start(pass, index + 1), pass->seed);
}

enum { BLOCK_WORDS = 5000 };

static void store_part_backwards(size_t index, void *shared) {
    const struct pass *pass = shared;
    for (size_t first = part_start(pass, index), end = part_start(pass, index + 1); end > first;) {
        size_t count = smaller(BLOCK_WORDS, end - first);
        store_words(end - count, end, pass->seed);
        end -= count;
    }
}

// The threads take blocks in turn, so they share slots, and some are evicted under a slower thread.
static void store_interleaved(size_t index, void *shared) {
    const struct pass *pass = shared;
    for (size_t at = index * BLOCK_WORDS; at < word_count; at += pass->threads * BLOCK_WORDS)
        store_words(at, smaller(at + BLOCK_WORDS, word_count), pass->seed);
}

static atomic_bool sampling = true;
static atomic_size_t peak_resident;

// A slot that goes and comes back between the readings still counts, so a figure must be reached in
// three samples running.
static void *watch_budget(void *unused) {
    size_t recent[3] = {0};
    for (size_t i = 0; sampling; i++) {
        recent[i % 3] = resident_bytes(mapping.bytes, mapping.size);
        size_t sustained = smaller(recent[0], smaller(recent[1], recent[2]));
        if (sustained > peak_resident)
            peak_resident = sustained;
        sleep_micros(5000);
    }
    return unused;
}

static size_t peak_at_rest;

// Returns the number of wrong words afterwards.
static uint64_t run_pass(const char *name, void (*body)(size_t, void *), size_t threads,
                         uint64_t seed) {
    static uint64_t pattern[PERIOD];
    for (size_t i = 0; i < PERIOD; i++)
        pattern[i] = word_at(i, seed);
    double start = now();
    on_threads(threads, body, &(struct pass){threads, seed, pattern});
    double rate = (double)mapping.size / (now() - start) / 1e9;
    size_t resident = resident_bytes(mapping.bytes, mapping.size);
    if (resident > peak_at_rest)
        peak_at_rest = resident;
    unsigned long long wrong = wrong_words(seed);
    printf("%-28s %3zu threads %7.2f GB/s  %llu wrong words\n", name, threads, rate, wrong);
    return wrong;
}

static size_t parse_budget(const char *text) {
    char *unit;
    size_t number = strtoul(text, &unit, 10);
    size_t scale = *unit == 'K' ? KIB : *unit == 'M' ? MIB : *unit == 'G' ? GIB : 0;
    return number * scale;
}

int main(int argc, char **argv) {
    OK(setenv("GDR_WINDOW_SLIDE", "1", 1));
    OK(setenv("GDR_WINDOW_BUDGET", "220M", 0));
    const size_t budget = parse_budget(getenv("GDR_WINDOW_BUDGET"));
    const size_t size = argc == 3 ? strtoul(argv[1], NULL, 10) * MIB : 0;
    const size_t threads = argc == 3 ? strtoul(argv[2], NULL, 10) : 0;
    if (budget == 0 || size == 0 || threads == 0) {
        fprintf(stderr, "usage: [GDR_WINDOW_BUDGET=220M] %s MIB THREADS\n", argv[0]);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    alarm(on_doubles() ? 120 : 540);

    mapping = new_mapping(open_connection(), size);
    word_count = size / 8;
    load_kernel();
    pthread_t watcher;
    OK(pthread_create(&watcher, NULL, watch_budget, NULL));
    uint64_t wrong = run_pass("copy calls", copy_part, 1, 1);
    wrong += run_pass("copy calls", copy_part, threads, 2);
    wrong += run_pass("raw stores", store_part, threads, 3);
    wrong += run_pass("raw stores, backwards", store_part_backwards, threads, 4);
    wrong += run_pass("raw stores, interleaved", store_interleaved, threads, 5);
    wrong += run_pass("reading calls, and memcmp", read_part, threads, 5);
    sampling = false;
    OK(pthread_join(watcher, NULL));

    printf("budget %zu KiB; most seen mapped: %zu KiB while sliding, %zu KiB between passes\n",
           budget / KIB, peak_resident / KIB, peak_at_rest / KIB);
    EQUAL(wrong, 0);
    EQUAL(wrong_words(6), word_count); // the check itself sees every word
    CHECK(peak_resident + peak_at_rest > 0);
    CHECK(peak_resident <= budget && peak_at_rest <= budget);
    if (on_doubles())
        CHECK(counter("rm_peak_mapped_bytes") <= (long)budget);
    unmap_and_unpin(&mapping);
    close_cleanly(mapping.g);
    OK(cuMemFree(mapping.device));
    puts("passed");
    return 0;
}
