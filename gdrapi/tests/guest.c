// Living beside the program's own SIGSEGV handlers, its other signals and its cancelled threads.
#include "mapping.h"

#include <setjmp.h>
#include <sys/mman.h>

static volatile uint8_t *forbidden_page(void) {
    // cppcheck-suppress invalidFunctionArg ; an anonymous mapping has no descriptor
    void *page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

static volatile sig_atomic_t foreign_faults;
static void *volatile fault_address;
static sigjmp_buf recovery;

// cppcheck-suppress constParameter ; sigaction fixes the type
static void allow_the_page(int signal_number, siginfo_t *info, void *context) {
    CHECK(signal_number == SIGSEGV && context);
    foreign_faults++;
    fault_address = info->si_addr;
    OK(mprotect(info->si_addr, 1, PROT_READ | PROT_WRITE));
}

static void recover(int signal_number) {
    EQUAL(signal_number, SIGSEGV);
    foreign_faults++;
    siglongjmp(recovery, 1);
}

CASE(other_faults_reach_a_previous_siginfo_handler) {
    struct sigaction action = {.sa_sigaction = allow_the_page, .sa_flags = SA_SIGINFO};
    OK(sigaction(SIGSEGV, &action, NULL));
    struct mapping m = new_sliding_mapping();
    new_mapping(m.g, 16 * MIB); // a second one must not make the handler its own predecessor
    for (int round = 1; round <= 2; round++) {
        volatile uint8_t *page = forbidden_page();
        *page = 7;
        CHECK(*page == 7 && fault_address == page);
        store_in_every_page(&m);
        EQUAL(foreign_faults, round);
    }
}

static void store_and_recover(volatile uint8_t *address) {
    if (sigsetjmp(recovery, 1) == 0)
        *address = 7;
}

CASE(other_faults_reach_a_previous_plain_handler) {
    OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = recover}, NULL));
    struct mapping m = new_sliding_mapping();
    store_and_recover(forbidden_page());
    EQUAL(foreign_faults, 1);
    if (sigsetjmp(recovery, 1) == 0)
        raise(SIGSEGV);
    EQUAL(foreign_faults, 2);
    store_in_every_page(&m);
    EQUAL(foreign_faults, 2);
    OK(gdr_unmap(m.g, m.handle, m.bytes, m.size));
    store_and_recover(m.bytes);
    EQUAL(foreign_faults, 3);
    close_cleanly(m.g);
}

CASE(another_fault_kills_without_a_previous_handler) {
    new_sliding_mapping();
    die_storing_to(forbidden_page());
}

CASE(a_raised_sigsegv_kills) {
    new_sliding_mapping();
    expect_death_by(SIGSEGV);
    raise(SIGSEGV);
}

static struct sigaction below_first, below_second;
static volatile sig_atomic_t first_faults, second_faults;

static void count_and_chain(int signal_number, siginfo_t *info, void *context) {
    first_faults++;
    below_first.sa_sigaction(signal_number, info, context);
}

// Crash reporters pass a fault on like this: it comes again once they have returned.
// cppcheck-suppress constParameter ; sigaction fixes the type
static void count_and_step_down(int signal_number, siginfo_t *info, void *context) {
    CHECK(signal_number == SIGSEGV && info && context);
    second_faults++;
    OK(sigaction(SIGSEGV, &below_second, NULL));
}

static void install(void (*handler)(int, siginfo_t *, void *), struct sigaction *below) {
    const struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
    OK(sigaction(SIGSEGV, &action, below));
}

// Makes another sliding mapping, and checks that no handler of the program's sees its faults.
static void slide_unseen(const struct mapping *first) {
    struct mapping m = pin_and_map(first->g, first->device, first->size);
    const int seen = foreign_faults + first_faults + second_faults;
    *(volatile uint8_t *)m.bytes = 1;
    EQUAL(foreign_faults + first_faults + second_faults, seen);
    unmap_and_unpin(&m);
}

CASE(a_replaced_handler_is_installed_again) {
    struct mapping m = new_sliding_mapping();
    OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = SIG_DFL}, NULL));
    slide_unseen(&m);
    for (int round = 1; round <= 100; round++) {
        install(allow_the_page, NULL);
        slide_unseen(&m);
        *forbidden_page() = 7;
        EQUAL(foreign_faults, round);
    }
}

CASE(handlers_that_pass_faults_on_to_ours_each_see_one_once) {
    install(allow_the_page, NULL);
    struct mapping m = new_sliding_mapping();
    for (int round = 1; round <= 100; round++) {
        install(count_and_chain, &below_first);
        *forbidden_page() = 7;
        slide_unseen(&m);
        *forbidden_page() = 7;
        CHECK(first_faults == 2 * round && foreign_faults == 2 * round);
    }
    install(count_and_step_down, &below_second);
    slide_unseen(&m);
    *forbidden_page() = 7;
    CHECK(second_faults == 1 && first_faults == 201 && foreign_faults == 201);
}

CASE(a_fault_that_every_handler_passes_on_kills) {
    struct mapping m = new_sliding_mapping();
    install(count_and_chain, &below_first);
    slide_unseen(&m);
    die_storing_to(forbidden_page());
}

CASE(a_signal_that_the_program_blocks_later_waits_for_it) {
    if (!on_doubles())
        skip("the threads of the program's own CUDA context may take the signal");
    struct mapping m = new_sliding_mapping();
    check_mapping(&m);
    CHECK(thread_count() > 4);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    OK(pthread_sigmask(SIG_BLOCK, &signals, NULL));
    OK(kill(getpid(), SIGTERM));
    sleep_micros(20000);
    int taken;
    OK(sigwait(&signals, &taken));
    EQUAL(taken, SIGTERM);
}

static atomic_bool has_finished_its_calls;

// The cancellation is pending from the start. Nothing between the calls is a cancellation point.
static void *call_while_cancelled(void *argument) {
    const CUdeviceptr device = *(const CUdeviceptr *)argument;
    static uint8_t host[16 * MIB];
    OK(pthread_cancel(pthread_self()));
    gdr_t g = open_connection();
    struct mapping small = pin_and_map(g, device, MIB), large = pin_and_map(g, device, sizeof host);
    OK(gdr_copy_to_mapping(small.handle, small.bytes, host, small.size));
    OK(gdr_copy_to_mapping(large.handle, large.bytes, host, large.size));
    OK(gdr_copy_from_mapping(large.handle, host, large.bytes, 8));
    OK(gdr_copy_from_mapping(small.handle, large.bytes + 2 * MIB, small.bytes, 8));
    EQUAL(gdr_copy_to_mapping(small.handle, small.bytes, host, small.size + 1), EINVAL);
    unmap_and_unpin(&large);
    int major, minor;
    gdr_runtime_get_version(&major, &minor);
    OK(gdr_close(g));
    has_finished_its_calls = true;
    pthread_testcancel();
    return NULL;
}

CASE(a_cancellation_waits_until_each_call_has_returned) {
    OK(setenv("GDR_WINDOW_SLIDE", "1", 1));
    OK(setenv("GDR_WINDOW_BUDGET", "8M", 1));
    OK(setenv("GDRCOPY_ENABLE_LOGGING", "1", 1)); // printing is a cancellation point too
    CUdeviceptr device = device_alloc(16 * MIB);
    pthread_t thread;
    void *result;
    OK(pthread_create(&thread, NULL, call_while_cancelled, &device));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED && has_finished_its_calls);
    CHECK(strstr(take_stderr(), "gdr_copy_to_mapping"));
    struct mapping m = pin_and_map(open_connection(), device, 16 * MIB);
    check_mapping(&m);
}
