// Sliding mode: which mappings slide, and raw accesses to them.
#include "mapping.h"

#include <fcntl.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void check_peak_is_within(size_t budget) {
    if (on_doubles())
        CHECK(counter("rm_peak_mapped_bytes") <= (long)budget);
}

CASE(no_handler_is_installed_without_sliding) {
    struct mapping m = new_mapping(open_with_budget("8M"), 8 * MIB);
    check_mapping(&m);
    EQUAL(try_pin(m.g, device_alloc(16 * MIB), 16 * MIB), ENOMEM);
    CHECK(!has_fault_handler());
}

CASE(a_mapping_past_the_budget_slides) {
    struct mapping m = new_sliding_mapping();
    CHECK(has_fault_handler());
    check_mapping(&m);
    gdr_info_t info;
    OK(gdr_get_info(m.g, m.handle, &info));
    CHECK(info.va == m.device && info.mapped_size == m.size && info.mapped);
    CHECK(resident_bytes(m.bytes, m.size) <= 8 * MIB);

    OK(gdr_unmap(m.g, m.handle, m.bytes, m.size));
    COUNTER_IS("rm_mapped_bytes", 0);
    m.bytes = map(m.g, m.handle, m.size);
    check_mapping(&m);
    check_peak_is_within(8 * MIB);
    close_cleanly(m.g);
}

static void check_resident_limit(const char *budget, size_t budget_bytes, size_t limit) {
    gdr_t g = open_sliding(budget);
    struct mapping resident = new_mapping(g, limit);
    CHECK(!has_fault_handler());
    struct mapping next = new_mapping(g, 2 * MIB);
    CHECK(has_fault_handler());
    struct mapping large = new_mapping(g, budget_bytes);
    store_in_every_page(&next);
    store_in_every_page(&large);
    EQUAL(resident_bytes(resident.bytes, resident.size), resident.size);
    check_peak_is_within(budget_bytes);
    close_cleanly(g);
}

CASE(resident_mappings_leave_16_mib) {
    check_resident_limit("40M", 40 * MIB, 24 * MIB);
}

CASE(resident_mappings_leave_half_of_a_small_budget) {
    check_resident_limit("16M", 16 * MIB, 8 * MIB);
}

CASE(a_mapping_that_fits_displaces_sliding_slots) {
    struct mapping sliding = new_mapping(open_sliding("16M"), 32 * MIB);
    store_in_every_page(&sliding);
    struct mapping resident = new_mapping(sliding.g, 8 * MIB);
    EQUAL(resident_bytes(resident.bytes, resident.size), resident.size);
    check_mapping(&sliding);
    EQUAL(resident_bytes(resident.bytes, resident.size), resident.size);
    check_peak_is_within(16 * MIB);
    close_cleanly(sliding.g);
}

enum { THREADS = 16 };

// A budget of eight pages. Those of a large BAR1, which a real GPU may have, are 2 MiB.
static size_t tiny_budget(void) {
    return on_doubles() ? 512 * KIB : 16 * MIB;
}

// Raw loads are slow on a real GPU, so there it is only twice the budget.
static struct mapping new_crowded_mapping(void) {
    if (on_doubles())
        return new_mapping(open_sliding("512K"), 8 * tiny_budget());
    return new_mapping(open_sliding("16M"), 2 * tiny_budget());
}

static void finish_crowded_mapping(const struct mapping *m) {
    check_peak_is_within(tiny_budget());
    close_cleanly(m->g);
}

static void store_own_part(size_t index, void *shared) {
    const struct mapping *m = shared;
    const size_t size = m->size / THREADS, start = index * size;
    for (size_t seed = 3; seed-- > 0;)
        fill(m->bytes + start, size, start + seed);
}

CASE(many_threads_store_under_a_tiny_budget) {
    struct mapping m = new_crowded_mapping();
    on_threads(THREADS, store_own_part, &m);
    EQUAL(wrong_device_bytes(m.device, m.size, 0), 0);
    finish_crowded_mapping(&m);
}

enum { SPOTS = 64, ROUNDS = 4 };

// Each thread has a counter in each spot. A lost store leaves one of them short.
static void count_in_every_spot(size_t index, void *shared) {
    const struct mapping *m = shared;
    for (size_t step = 0; step < ROUNDS * SPOTS; step++) {
        size_t spot = (step * (2 * index + 1) + index) % SPOTS; // an odd stride visits them all
        volatile uint64_t *counters = (uint64_t *)(m->bytes + spot * (m->size / SPOTS));
        errno = (int)(1000 + step);
        atomic_signal_fence(memory_order_seq_cst);
        counters[index] = counters[index] + 1;
        atomic_signal_fence(memory_order_seq_cst);
        EQUAL(errno, 1000 + step);
        store_fence();
    }
}

static void check_counts(const struct mapping *m) {
    uint8_t *bytes = read_device(m->device, m->size);
    for (size_t spot = 0; spot < SPOTS; spot++)
        for (size_t index = 0; index < THREADS; index++)
            EQUAL(((uint64_t *)(bytes + spot * (m->size / SPOTS)))[index], ROUNDS);
    free(bytes);
}

CASE(evictions_lose_no_store_and_keep_errno) {
    struct mapping m = new_crowded_mapping();
    on_threads(THREADS, count_in_every_spot, &m);
    check_counts(&m);
    finish_crowded_mapping(&m);
}

CASE(a_large_bar1_slides_by_its_own_pages) {
    set_knob("bar1_bytes", 64 * GIB);
    struct mapping m = new_sliding_mapping();
    on_threads(THREADS, count_in_every_spot, &m);
    check_counts(&m);
    check_peak_is_within(8 * MIB);
    close_cleanly(m.g);
}

typedef uint64_t unaligned_word __attribute__((aligned(1), may_alias));

// One instruction needs the pages on both sides of a boundary at once.
static void straddle_own_boundaries(size_t index, void *shared) {
    const struct mapping *m = shared;
    for (size_t page = 1 + index; page < m->size / PAGE; page += THREADS) {
        const size_t offset = page * PAGE - 1 - page % 7;
        volatile unaligned_word *word = (unaligned_word *)(m->bytes + offset);
        uint8_t host[3000];
        const size_t around = page * PAGE - sizeof host / 2;
        uint64_t wanted;
        fill((uint8_t *)&wanted, sizeof wanted, offset);
        EQUAL(*word, wanted);
        *word = ~wanted;
        store_fence();
        EQUAL(*word, ~wanted);
        *word = wanted;
        store_fence();
        memcpy(host, m->bytes + around, sizeof host);
        EQUAL(wrong_bytes(host, sizeof host, around), 0);
        fill(host, sizeof host, around + 1);
        memcpy(m->bytes + around, host, sizeof host);
    }
}

CASE(accesses_may_straddle_slots) {
    struct mapping m = new_crowded_mapping();
    fill_device(m.device, m.size, 0);
    on_threads(THREADS, straddle_own_boundaries, &m);
    uint8_t *bytes = read_device(m.device, m.size);
    for (size_t around = PAGE - 1500; around < m.size - PAGE; around += PAGE)
        EQUAL(wrong_bytes(bytes + around, 3000, around + 1), 0);
    free(bytes);
    finish_crowded_mapping(&m);
}

struct transfer {
    struct mapping from, to;
    enum method { MEMCPY, COPY_TO_MAPPING, COPY_FROM_MAPPING } method;
};

// The parts are at the same unaligned offsets, so both sides cross a boundary at once.
static void transfer_own_part(size_t index, void *shared) {
    const struct transfer *transfer = shared;
    const size_t part = transfer->to.size / THREADS;
    const size_t start = index == 0 ? 0 : index * part - 3;
    const size_t size = (index + 1) * part - (index + 1 == THREADS ? 0 : 3) - start;
    uint8_t *to = transfer->to.bytes + start;
    const uint8_t *from = transfer->from.bytes + start;
    if (transfer->method == MEMCPY)
        memcpy(to, from, size);
    else if (transfer->method == COPY_TO_MAPPING)
        OK(gdr_copy_to_mapping(transfer->to.handle, to, from, size));
    else
        OK(gdr_copy_from_mapping(transfer->from.handle, to, from, size));
}

static void check_transfer(enum method method) {
    struct mapping from = new_crowded_mapping(), to = new_mapping(from.g, from.size);
    fill_device(from.device, from.size, 4);
    on_threads(THREADS, transfer_own_part, &(struct transfer){from, to, method});
    EQUAL(wrong_device_bytes(to.device, to.size, 4), 0);

    // One large call, which the library may share among its own threads.
    fill_device(from.device, from.size, 5);
    if (method == COPY_TO_MAPPING)
        OK(gdr_copy_to_mapping(to.handle, to.bytes, from.bytes + 1, to.size - 1));
    else if (method == COPY_FROM_MAPPING)
        OK(gdr_copy_from_mapping(from.handle, to.bytes, from.bytes + 1, to.size - 1));
    else
        memcpy(to.bytes, from.bytes + 1, to.size - 1);
    EQUAL(wrong_device_bytes(to.device, to.size - 1, 6), 0);
    finish_crowded_mapping(&to);
}

CASE(memcpy_works_between_sliding_mappings) {
    check_transfer(MEMCPY);
}

// Each thread needs two slots at once, and the 18 MiB that are left hold too few for all of them.
CASE(many_threads_copy_between_sliding_mappings_beside_resident_ones) {
    struct mapping resident = new_mapping(open_sliding("188M"), 170 * MIB);
    struct mapping from = new_mapping(resident.g, 64 * MIB), to = new_mapping(resident.g, 64 * MIB);
    fill_device(from.device, from.size, 4);
    const long maps_before = on_doubles() ? counter("calls.rm_map") : 0;
    on_threads(THREADS, transfer_own_part, &(struct transfer){from, to, MEMCPY});
    if (on_doubles())
        CHECK(counter("calls.rm_map") - maps_before < 1000);
    EQUAL(wrong_device_bytes(to.device, to.size, 4), 0);
    check_peak_is_within(188 * MIB);
}

CASE(a_copy_may_read_from_another_sliding_mapping) {
    check_transfer(COPY_TO_MAPPING);
}

CASE(a_copy_may_write_to_another_sliding_mapping) {
    check_transfer(COPY_FROM_MAPPING);
}

enum { SIGNALS = 4 * SPOTS };
static struct mapping signalled;
static atomic_size_t signals_handled;

static void count_in_next_spot(int signal_number) {
    (void)signal_number;
    size_t spot = signals_handled * 27 % SPOTS;
    volatile uint64_t *word = (uint64_t *)(signalled.bytes + spot * (signalled.size / SPOTS));
    *word = *word + 1;
    store_fence();
    signals_handled++;
}

static void *send_signals(void *target) {
    for (size_t sent = 0; sent < SIGNALS; sent++) {
        OK(pthread_kill(*(pthread_t *)target, SIGUSR1));
        while (signals_handled == sent)
            sleep_micros(50);
    }
    return NULL;
}

// Repeats `work` on one sliding mapping, while a handler on the same thread counts in another.
static void check_handler_interrupting(void (*work)(const struct mapping *)) {
    signalled = new_crowded_mapping();
    struct mapping other = new_mapping(signalled.g, signalled.size);
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_in_next_spot}, NULL));
    pthread_t self = pthread_self(), sender;
    OK(pthread_create(&sender, NULL, send_signals, &self));
    while (signals_handled < SIGNALS)
        work(&other);
    OK(pthread_join(sender, NULL));

    uint8_t *bytes = read_device(signalled.device, signalled.size);
    for (size_t spot = 0; spot < SPOTS; spot++)
        EQUAL(*(uint64_t *)(bytes + spot * (signalled.size / SPOTS)), SIGNALS / SPOTS);
    free(bytes);
    finish_crowded_mapping(&signalled);
}

static void allocate_and_free(const struct mapping *m) {
    (void)m;
    void *volatile block = malloc(5000);
    CHECK(block);
    free(block);
}

CASE(a_signal_handler_may_interrupt_stores) {
    check_handler_interrupting(store_in_every_page);
}

CASE(a_signal_handler_may_interrupt_malloc) {
    check_handler_interrupting(allocate_and_free);
}

CASE(a_jump_into_a_sliding_mapping_kills) {
    struct mapping m = new_sliding_mapping();
    void (*function)(void);
    memcpy(&function, &m.bytes, sizeof function);
    expect_death_by(SIGSEGV);
    function();
}

CASE(a_store_after_unmap_kills) {
    struct mapping m = new_sliding_mapping();
    store_in_every_page(&m);
    OK(gdr_unmap(m.g, m.handle, m.bytes, m.size));
    die_storing_to(m.bytes + m.size - 1);
}

// On one CPU, the thread that faulted often runs on before the one that served it has finished.
CASE(unmap_takes_effect_at_once_after_faults) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    OK(sched_setaffinity(0, sizeof one, &one));
    struct mapping m = new_mapping(open_sliding("8M"), 16 * MIB);
    for (int round = 0; round < 50; round++) {
        uint8_t *last = m.bytes + m.size - 1;
        store_in_every_page(&m);
        OK(gdr_unmap(m.g, m.handle, m.bytes, m.size));
        CHECK(load_faults(last));
        COUNTER_IS("rm_mapped_bytes", 0);
        m.bytes = map(m.g, m.handle, m.size);
    }
}

CASE(a_store_after_unpin_kills) {
    struct mapping m = new_sliding_mapping();
    OK(gdr_unpin_buffer(m.g, m.handle));
    die_storing_to(m.bytes);
}

CASE(a_store_after_close_kills) {
    struct mapping m = new_sliding_mapping();
    store_in_every_page(&m);
    close_cleanly(m.g);
    die_storing_to(m.bytes);
}

CASE(a_system_call_refuses_an_absent_page) {
    struct mapping m = new_sliding_mapping();
    uint8_t *absent = m.bytes + m.size / 2;
    int ends[2];
    OK(pipe(ends));
    EQUAL(resident_bytes(absent, PAGE), 0);
    EQUAL(write(ends[1], absent, 8), -1);
    EQUAL(errno, EFAULT);
    check_mapping(&m);
}

// The kernel refuses this command to a process that has never registered for it.
static bool has_used_membarrier(void) {
    return syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
}

CASE(an_eviction_interrupts_the_other_cpus_by_membarrier) {
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0, 0) <= 0)
        skip("this kernel has no membarrier");
    struct mapping m = new_sliding_mapping();
    CHECK(!has_used_membarrier());
    store_in_every_page(&m);
    CHECK(has_used_membarrier());
}

static void limit_descriptors(rlim_t most) {
    struct rlimit limit;
    OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = most;
    OK(setrlimit(RLIMIT_NOFILE, &limit));
}

CASE(raw_accesses_need_no_spare_descriptor) {
    struct mapping m = new_crowded_mapping();
    limit_descriptors(256);
    while (open("/dev/null", O_RDONLY) >= 0) {
    }
    EQUAL(errno, EMFILE);
    on_threads(THREADS, count_in_every_spot, &m);
    check_counts(&m);
}

static void store_under_a_limit_of_no_descriptors(const void *unused) {
    (void)unused;
    struct mapping m = new_sliding_mapping();
    limit_descriptors(0);
    alarm(20); // an access waits 30 s for room in BAR1
    store_in_every_page(&m);
}

CASE(a_raw_access_that_can_get_no_descriptor_faults_and_says_why) {
    EQUAL(in_child(store_under_a_limit_of_no_descriptors, NULL), -SIGSEGV);
    CHECK(strstr(take_stderr(), "ulimit -n"));
}

static atomic_bool is_storing = true;

static void store_or_remap(size_t index, void *shared) {
    const struct mapping *m = shared;
    if (index == 0) {
        for (int round = 0; round < 5; round++)
            store_in_every_page(m);
        is_storing = false;
    }
    while (is_storing) {
        struct mapping other = pin_and_map(m->g, m->device, m->size);
        EQUAL(*(volatile uint8_t *)(other.bytes + 1), 0);
        unmap_and_unpin(&other);
    }
}

CASE(faults_are_served_while_other_threads_map_and_unmap) {
    struct mapping m = new_crowded_mapping();
    on_threads(4, store_or_remap, &m);
    uint8_t *bytes = read_device(m.device, m.size);
    for (size_t offset = 0; offset < m.size; offset += PAGE)
        EQUAL(bytes[offset], 1);
    free(bytes);
    finish_crowded_mapping(&m);
}
