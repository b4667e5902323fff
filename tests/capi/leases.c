// Contiguous leases, waits, requests and owned memory, from C on a simulated GPU.
#define _POSIX_C_SOURCE 200809L
#include "check.h"

#include <poll.h>
#include <pthread.h>

static int is_readable(int fd, int timeout_ms) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static void check_is_one_piece(const gdrw_lease *lease, uint64_t len) {
    void *view = NULL;
    uint64_t contiguous = 0, last = 0;
    OK(gdrw_lease_view(lease, 0, &view, &contiguous));
    CHECK(contiguous == len);
    memset(view, 7, len);
    OK(gdrw_lease_flush(lease));
    CHECK(gdrw_lease_load_u64(lease, len - 8, &last) == GDRW_OK && last == 0x0707070707070707);
}

static void a_contiguous_lease_is_one_pointer(const gdrw_buffer *buffer) {
    gdrw_lease *middle = NULL, *whole = NULL, *none = NULL;
    OK(gdrw_buffer_lease(buffer, 64 * KIB, 8, &middle));
    OK(gdrw_buffer_lease_contiguous(buffer, 8, 128 * KIB, &whole));
    check_is_one_piece(whole, 128 * KIB);
    FAILS(gdrw_buffer_try_lease_contiguous(buffer, MIB, 640 * KIB, &none), LEASED, "drop a lease");

    OK(gdrw_lease_wait_u32(middle, 4, 0x07070707, 0));
    OK(gdrw_lease_wait_u64(middle, 0, 0x0707070707070707, 0));
    FAILS(gdrw_lease_wait_u64(middle, 0, 0x07070707, 2), TIMED_OUT, "not 0x7070707,");
    gdrw_lease_drop(whole);
    gdrw_lease_drop(middle);
}

static void a_counter_may_pass_its_value_and_wrap(const gdrw_buffer *buffer) {
    gdrw_lease *lease = NULL;
    uint32_t narrow = 0;
    uint64_t wide = 0;
    OK(gdrw_buffer_lease(buffer, 0, 8, &lease));
    OK(gdrw_lease_store_u64(lease, 0, 3));
    CHECK(gdrw_lease_wait_at_least_u32(lease, 0, UINT32_MAX, 0, &narrow) == GDRW_OK && narrow == 3);
    CHECK(gdrw_lease_wait_at_least_u64(lease, 0, 2, 0, &wide) == GDRW_OK && wide == 3);
    FAILS(gdrw_lease_wait_at_least_u32(lease, 0, 4, 1, &narrow), TIMED_OUT, "is 0x3");
    FAILS(gdrw_lease_wait_at_least_u64(lease, 0, UINT32_MAX, 1, &wide), TIMED_OUT, "is 0x3");
    gdrw_lease_drop(lease);
}

static int calls_returned;

// The cancellation is pending from the start, and the wait sleeps, which is a cancellation point.
static void *wait_while_cancelled(void *lease) {
    pthread_cancel(pthread_self());
    calls_returned += gdrw_lease_store_u32(lease, 0, 0) == GDRW_OK;
    calls_returned += gdrw_lease_wait_u32(lease, 0, 1, 100) == GDRW_ERROR_TIMED_OUT;
    pthread_testcancel();
    return NULL;
}

static void a_cancellation_waits_until_the_call_has_returned(const gdrw_buffer *buffer) {
    gdrw_lease *lease = NULL;
    pthread_t thread;
    void *result = NULL;
    OK(gdrw_buffer_lease(buffer, 0, 8, &lease));
    CHECK(pthread_create(&thread, NULL, wait_while_cancelled, lease) == 0);
    CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && calls_returned == 2);
    gdrw_lease_drop(lease);
}

static void a_request_wakes_its_descriptor(const gdrw_buffer *buffer) {
    gdrw_lease *in_the_way = NULL, *lease = NULL;
    gdrw_lease_request *request = NULL;
    int fd = -1;
    OK(gdrw_buffer_lease(buffer, 0, 704 * KIB, &in_the_way));
    OK(gdrw_buffer_request_lease_contiguous(buffer, MIB, 128 * KIB, &request, &fd));
    CHECK(is_readable(fd, 0));
    CHECK(gdrw_lease_request_poll(request, &lease) == GDRW_OK && !lease && !is_readable(fd, 20));
    gdrw_lease_drop(in_the_way);
    while (!lease) {
        CHECK(is_readable(fd, 60000));
        OK(gdrw_lease_request_poll(request, &lease));
    }
    gdrw_lease_request_drop(request);
    check_is_one_piece(lease, 128 * KIB);
    gdrw_lease_drop(lease);

    OK(gdrw_buffer_request_lease(buffer, GIB, 1, &request, &fd));
    FAILS(gdrw_lease_request_poll(request, &lease), OUT_OF_BOUNDS, "cannot lease");
    gdrw_lease_request_drop(request);
}

static int register_piece(void *context, const gdrw_nic_piece *piece, uint64_t address,
                          uint64_t len, gdrw_registration *out) {
    (void)context, (void)piece, (void)address;
    out->rkey = (uint32_t)len;
    return 0;
}

static void deregister_piece(void *context, void *guard) {
    (void)context, (void)guard;
}

static void a_nic_request_outlives_its_range(const gdrw_buffer *buffer) {
    gdrw_registrar registrar = {NULL, register_piece, deregister_piece, 0, 0};
    gdrw_nic_range *range = NULL;
    gdrw_nic_lease_request *request = NULL;
    gdrw_nic_lease *lease = NULL;
    int fd = -1;
    uint32_t rkey = 0;
    OK(gdrw_buffer_register(buffer, 0, 100, &registrar, sizeof registrar, &range));
    OK(gdrw_nic_range_request_lease(range, 0, 100, &request, &fd));
    gdrw_nic_range_drop(range);
    CHECK(is_readable(fd, 0) && gdrw_nic_lease_request_poll(request, &lease) == GDRW_OK);
    CHECK(gdrw_nic_lease_rkey(lease, &rkey) == GDRW_OK && rkey == 100);
    gdrw_nic_lease_drop(lease);
    gdrw_nic_lease_request_drop(request);
}

// Frees the buffer that owns some adopted memory.
static void release(void *context) {
    gdrw_buffer **owner = context;
    gdrw_buffer_drop(*owner);
    *owner = NULL;
}

static void an_owner_is_released_with_the_last_handle(const gdrw_gpu *gpu) {
    gdrw_buffer *owner = NULL, *adopted = NULL, *clone = NULL;
    uint64_t address = 0;
    OK(gdrw_gpu_alloc(gpu, MIB, &owner));
    OK(gdrw_buffer_device_ptr(owner, &address));
    FAILS(gdrw_gpu_adopt_owned(gpu, address, GIB, release, &owner, &adopted), NOT_DEVICE_MEMORY,
          "cannot adopt");
    OK(gdrw_gpu_adopt_owned(gpu, address, MIB, release, &owner, &adopted));
    OK(gdrw_buffer_clone(adopted, &clone));
    gdrw_buffer_drop(adopted);
    CHECK(owner && gdrw_buffer_fill(clone, 0, 8, 1) == GDRW_OK);
    gdrw_buffer_drop(clone);
    CHECK(!owner);
}

int main(void) {
    gdrw_gpu *gpu = open_sim(MIB);
    gdrw_buffer *buffer = NULL;
    OK(gdrw_gpu_alloc(gpu, GIB, &buffer));
    a_contiguous_lease_is_one_pointer(buffer);
    a_counter_may_pass_its_value_and_wrap(buffer);
    a_cancellation_waits_until_the_call_has_returned(buffer);
    a_request_wakes_its_descriptor(buffer);
    a_nic_request_outlives_its_range(buffer);
    an_owner_is_released_with_the_last_handle(gpu);
    gdrw_buffer_drop(buffer);
    OK(gdrw_gpu_close(gpu));
    return 0;
}
