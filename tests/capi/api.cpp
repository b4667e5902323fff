// The C interface from C++: smart pointers, threads, and nulls passed to every function.
#include "check.h"

#include <algorithm>
#include <memory>
#include <thread>
#include <type_traits>
#include <vector>

namespace {

template <class T> using Handle = std::unique_ptr<T, void (*)(T *)>;

// Calls a function whose last argument receives a handle.
template <class T, class Make, class... Args>
Handle<T> make(void (*drop)(T *), Make call, Args... args) {
    T *handle = nullptr;
    OK(call(args..., &handle));
    return {handle, drop};
}

// Fills a range in place, through the addresses of its leases.
void fill_by_leases(const gdrw_buffer *buffer, uint64_t start, uint64_t len) {
    auto pieces = make(gdrw_leases_drop, gdrw_buffer_leases, buffer, start, len);
    while (auto lease = make(gdrw_lease_drop, gdrw_leases_next, pieces.get())) {
        uint64_t offset = 0, length = 0, contiguous = 0;
        void *view = nullptr;
        OK(gdrw_lease_offset(lease.get(), &offset));
        OK(gdrw_lease_len(lease.get(), &length));
        CHECK(gdrw_lease_view(lease.get(), 0, &view, &contiguous) == GDRW_OK &&
              contiguous == length);
        std::generate_n(static_cast<uint8_t *>(view), length, [&] { return byte_at(offset++); });
        OK(gdrw_lease_flush(lease.get()));
    }
}

void threads_share_a_buffer_but_not_their_errors(const gdrw_gpu *gpu) {
    const uint64_t share = MIB + 1;
    auto buffer = make(gdrw_buffer_drop, gdrw_gpu_alloc, gpu, 3 * share);
    std::vector<std::thread> threads;
    for (uint64_t start = 0; start < 3 * share; start += share) {
        threads.emplace_back([&, start] {
            fill_by_leases(buffer.get(), start, share);
            FAILS(gdrw_buffer_fill(buffer.get(), start, 4 * share, 0), OUT_OF_BOUNDS,
                  "cannot fill");
        });
    }
    for (auto &thread : threads)
        thread.join();
    CHECK(!*gdrw_last_error());

    std::vector<uint8_t> found(3 * share);
    OK(gdrw_buffer_read_via(buffer.get(), GDRW_ROUTE_ENGINE, 0, found.data(), found.size()));
    uint64_t offset = 0;
    CHECK(std::all_of(found.begin(), found.end(),
                      [&](uint8_t byte) { return byte == byte_at(offset++); }));
}

// Somewhere for a result to go, or null if the argument is a handle or a number.
template <class T> T only_results() {
    using Target = std::remove_pointer_t<T>;
    if constexpr (std::is_pointer_v<T> && std::is_scalar_v<Target> && !std::is_const_v<Target>) {
        static Target result;
        return &result;
    }
    return T{};
}

bool is_refusal(gdrw_status status) {
    return status == GDRW_ERROR_INVALID && strstr(gdrw_last_error(), "null pointer");
}

template <class... Args> void refuses_null(gdrw_status (*call)(Args...)) {
    CHECK(is_refusal(call(Args{}...)));
    // These need no handle and no string, and the first would open a real GPU.
    if constexpr (!std::is_same_v<decltype(call), decltype(&gdrw_gpu_open)> &&
                  !std::is_same_v<decltype(call), decltype(&gdrw_canceller_new)> &&
                  !std::is_same_v<decltype(call), decltype(&gdrw_endpoint_new)> &&
                  !std::is_same_v<decltype(call), decltype(&gdrw_plan_read)> &&
                  !std::is_same_v<decltype(call), decltype(&gdrw_frame_ring_in_host)>)
        CHECK(is_refusal(call(only_results<Args>()...)));
}

// The others have no code to give, and must only return.
template <class Result, class... Args> void refuses_null(Result (*call)(Args...)) {
    call(Args{}...);
}

} // namespace

int main() {
    gdrw_gpu *gpu = open_sim(MIB);
    threads_share_a_buffer_but_not_their_errors(gpu);
    OK(gdrw_gpu_close(gpu));

    // The build defines this as `EACH(name)` for every function in the header.
#define EACH(name) refuses_null(name);
    FUNCTIONS
    return 0;
}
