#include "support.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

enum { SKIPPED = 77 };

void fail_at(const char *file, int line, const char *what) {
    dprintf(STDERR_FILENO, "%s:%d: failed: %s\n", file, line, what);
    _exit(1);
}

void check_equal_at(const char *file, int line, const char *what, long long got, long long wanted) {
    if (got != wanted) {
        dprintf(STDERR_FILENO, "%s:%d: %s is %lld, not %lld\n", file, line, what, got, wanted);
        _exit(1);
    }
}

static struct test_case {
    const char *name;
    void (*body)(void);
} cases[128];
static size_t case_count;

// What a case tells the runner, in memory that they share.
static struct outcome {
    volatile int expected_signal;
    char skip_reason[80];
} *outcome;

// The file that is each case's stderr.
static int captured;

void add_case(const char *name, void (*body)(void)) {
    CHECK(case_count < LENGTH(cases));
    cases[case_count++] = (struct test_case){name, body};
}

void skip(const char *reason) {
    snprintf(outcome->skip_reason, sizeof outcome->skip_reason, "%s", reason);
    _exit(SKIPPED);
}

void expect_death_by(int signal_number) {
    outcome->expected_signal = signal_number;
}

const char *take_stderr(void) {
    static char text[16 * KIB];
    ssize_t length = pread(captured, text, sizeof text - 1, 0);
    CHECK(length >= 0);
    text[length] = '\0';
    OK(ftruncate(captured, 0));
    return text;
}

int in_child(void (*body)(const void *), const void *argument) {
    fflush(stdout);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(on_doubles() ? 30 : 60);
        body(argument);
        exit(0);
    }
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static void start_case(const void *argument) {
    const struct test_case *test = argument;
    EQUAL(dup2(captured, STDERR_FILENO), STDERR_FILENO);
    test->body();
}

static bool is_selected(const char *name, int argc, char **argv) {
    for (int i = 1; i < argc; i++)
        if (strstr(name, argv[i]))
            return true;
    return argc == 1;
}

int run_cases(int argc, char **argv) {
    // cppcheck-suppress invalidFunctionArg ; an anonymous mapping has no descriptor
    outcome = mmap(NULL, sizeof *outcome, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    captured = memfd_create("stderr", 0);
    CHECK(outcome != MAP_FAILED && captured >= 0);
    OK(fcntl(captured, F_SETFL, O_APPEND));
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    unsetenv("GDR_WINDOW_BUDGET");
    unsetenv("GDR_WINDOW_SLIDE");
    unsetenv("GDRCOPY_ENABLE_LOGGING");

    int passed = 0, skipped = 0, failed = 0;
    for (const struct test_case *test = cases; test < cases + case_count; test++) {
        if (!is_selected(test->name, argc, argv))
            continue;
        outcome->expected_signal = 0;
        int status = in_child(start_case, test);
        const char *printed = take_stderr();
        if (status == SKIPPED) {
            skipped++;
            printf("skipped %s: %s\n", test->name, outcome->skip_reason);
        } else if (status == -outcome->expected_signal && !*printed) {
            passed++;
            printf("ok      %s\n", test->name);
        } else {
            failed++;
            const char *how = status < 0 ? strsignal(-status) : status ? "failed" : "returned";
            printf("FAILED  %s: %s\n%s", test->name, how, printed);
        }
    }
    printf("%d passed, %d skipped, %d failed\n", passed, skipped, failed);
    return failed > 0 || passed + skipped == 0;
}

struct thread {
    pthread_t id;
    size_t index;
    void (*body)(size_t, void *);
    void *shared;
    pthread_barrier_t *start;
};

static void *start_thread(void *argument) {
    const struct thread *thread = argument;
    pthread_barrier_wait(thread->start);
    thread->body(thread->index, thread->shared);
    store_fence();
    return NULL;
}

void on_threads(size_t count, void (*body)(size_t, void *), void *shared) {
    pthread_barrier_t start;
    OK(pthread_barrier_init(&start, NULL, (unsigned)count));
    struct thread *threads = calloc(count, sizeof *threads);
    CHECK(threads);
    for (size_t i = 0; i < count; i++) {
        threads[i] = (struct thread){.index = i, .body = body, .shared = shared, .start = &start};
        OK(pthread_create(&threads[i].id, NULL, start_thread, &threads[i]));
    }
    for (size_t i = 0; i < count; i++)
        OK(pthread_join(threads[i].id, NULL));
    free(threads);
    OK(pthread_barrier_destroy(&start));
}

size_t thread_count(void) {
    glob_t tasks;
    OK(glob("/proc/self/task/*", 0, NULL, &tasks));
    size_t count = tasks.gl_pathc;
    globfree(&tasks);
    return count;
}

void sleep_micros(long micros) {
    nanosleep(&(struct timespec){.tv_nsec = 1000 * micros}, NULL);
}

double now(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static sigjmp_buf after_fault;

static void leave_fault(int signal_number) {
    siglongjmp(after_fault, signal_number);
}

bool load_faults(const void *address) {
    struct sigaction previous;
    OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = leave_fault}, &previous));
    volatile bool faulted = true;
    if (sigsetjmp(after_fault, 1) == 0) {
        (void)*(const volatile uint8_t *)address;
        faulted = false;
    }
    OK(sigaction(SIGSEGV, &previous, NULL));
    return faulted;
}

bool has_fault_handler(void) {
    struct sigaction current;
    OK(sigaction(SIGSEGV, NULL, &current));
    return current.sa_handler != SIG_DFL;
}

void store_fence(void) {
#if defined(__x86_64__)
    __asm__ volatile("sfence" ::: "memory");
#elif defined(__aarch64__)
    __asm__ volatile("dsb st" ::: "memory");
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

struct resident {
    size_t count;
    struct {
        uintptr_t start, end;
    } parts[4096];
};

// Neighbouring slots merge into one line. If they do so during a reading, the kernel lists the
// older ones a second time, so each line counts only from where the last one ended.
static void find_resident(const void *start, size_t size, struct resident *resident) {
    const char *file = on_doubles() ? " /memfd:" : " /dev/nvidia";
    const uintptr_t last = (uintptr_t)start + size;
    uintptr_t first = (uintptr_t)start;
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    resident->count = 0;
    char line[4352];
    while (fgets(line, sizeof line, maps)) {
        uintptr_t from, to;
        EQUAL(sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &from, &to), 2);
        from = from > first ? from : first;
        to = to < last ? to : last;
        if (from >= to || !strstr(line, file))
            continue;
        CHECK(resident->count < LENGTH(resident->parts));
        resident->parts[resident->count].start = from;
        resident->parts[resident->count++].end = to;
        first = to;
    }
    fclose(maps);
}

// Reading /proc/self/maps is not atomic, so one reading can show both an evicted slot and the one
// that replaced it. What two readings have in common was all there between them.
size_t resident_bytes(const void *start, size_t size) {
    struct resident first, second;
    find_resident(start, size, &first);
    find_resident(start, size, &second);
    size_t total = 0;
    for (size_t i = 0, j = 0; i < first.count && j < second.count;) {
        uintptr_t a = first.parts[i].start, b = second.parts[j].start, from = a > b ? a : b;
        uintptr_t to = first.parts[i].end <= second.parts[j].end ? first.parts[i++].end
                                                                 : second.parts[j++].end;
        total += to > from ? to - from : 0;
    }
    return total;
}

static int (*double_set)(const char *name, long value);
static long (*double_count)(const char *name);

__attribute__((constructor)) static void find_doubles(void) {
    *(void **)&double_set = dlsym(RTLD_DEFAULT, "double_set");
    *(void **)&double_count = dlsym(RTLD_DEFAULT, "double_count");
}

bool on_doubles(void) {
    return double_count != NULL;
}

void set_knob(const char *name, long value) {
    if (!on_doubles())
        skip("it needs the doubles' knobs");
    OK(double_set(name, value));
}

long counter(const char *name) {
    if (!on_doubles())
        skip("it needs the doubles' counters");
    long value = double_count(name);
    CHECK(value >= 0);
    return value;
}

// All calls less the kernel driver's. It counts again if another thread made a call meanwhile.
long cuda_calls(void) {
    static const char *const others[] = {
        "calls.rm_open",  "calls.rm_version", "calls.rm_card_info", "calls.rm_alloc",
        "calls.rm_free",  "calls.rm_control", "calls.rm_dup",       "calls.rm_map",
        "calls.rm_unmap", "calls.rm_mmap",
    };
    for (;;) {
        long all = counter("calls.any"), cuda = all;
        for (size_t i = 0; i < LENGTH(others); i++)
            cuda -= counter(others[i]);
        if (counter("calls.any") == all)
            return cuda;
    }
}

CUcontext use_gpu(int ordinal) {
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, ordinal));
    OK(cuCtxSetCurrent(context));
    return context;
}

CUdeviceptr device_alloc(size_t size) {
    CUcontext context;
    if (cuCtxGetCurrent(&context) != 0 || !context)
        use_gpu(0);
    CUdeviceptr address;
    OK(cuMemAlloc(&address, size < 2 * MIB ? 2 * MIB : size)); // smaller ones share pages
    EQUAL(address % PAGE, 0);
    OK(cuMemsetD8(address, 0, size));
    OK(cuCtxSynchronize());
    return address;
}

void fill(uint8_t *bytes, size_t size, size_t seed) {
    for (size_t i = 0; i < size; i++)
        bytes[i] = byte_at(i, seed);
}

uint8_t *new_pattern(size_t size, size_t seed) {
    uint8_t *bytes = malloc(size);
    CHECK(bytes);
    fill(bytes, size < PATTERN_PERIOD ? size : PATTERN_PERIOD, seed);
    for (size_t done = PATTERN_PERIOD; done < size; done *= 2)
        memcpy(bytes + done, bytes, done < size - done ? done : size - done);
    return bytes;
}

size_t wrong_bytes(const uint8_t *bytes, size_t size, size_t seed) {
    // Bytes that repeat with the pattern's period are all right if their first period is.
    const bool repeats =
        size > PATTERN_PERIOD && !memcmp(bytes, bytes + PATTERN_PERIOD, size - PATTERN_PERIOD);
    if (repeats && wrong_bytes(bytes, PATTERN_PERIOD, seed) == 0)
        return 0;
    size_t wrong = 0;
    for (size_t i = 0; i < size; i++)
        wrong += bytes[i] != byte_at(i, seed);
    return wrong;
}

void fill_device(CUdeviceptr address, size_t size, size_t seed) {
    uint8_t *bytes = new_pattern(size, seed);
    OK(cuMemcpyHtoD(address, bytes, size));
    OK(cuCtxSynchronize());
    free(bytes);
}

uint8_t *read_device(CUdeviceptr address, size_t size) {
    uint8_t *bytes = malloc(size);
    CHECK(bytes);
    store_fence();
    OK(cuMemcpyDtoH(bytes, address, size));
    return bytes;
}

size_t wrong_device_bytes(CUdeviceptr address, size_t size, size_t seed) {
    uint8_t *bytes = read_device(address, size);
    size_t wrong = wrong_bytes(bytes, size, seed);
    free(bytes);
    return wrong;
}
