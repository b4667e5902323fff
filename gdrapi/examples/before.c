// Writes a buffer and then a flag, with gdrcopy's API. after.c is the same program on ours.
#include <cuda.h>
#include <gdrapi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) ((call) ? (fprintf(stderr, "failed: %s\n", #call), exit(1)) : (void)0)

enum { FLAG = 0, DATA = 64, SIZE = 1 << 20 };
static char data[SIZE - DATA] = "hello";

int main(void) {
    CUcontext context;
    CUdeviceptr memory;
    CHECK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    CHECK(cuMemAlloc(&memory, SIZE + GPU_PAGE_SIZE)); // with room to align it
    CUdeviceptr start = (memory + GPU_PAGE_OFFSET) & GPU_PAGE_MASK;

    gdr_t g = gdr_open();
    gdr_mh_t pin;
    void *mapping;
    CHECK(!g);
    CHECK(gdr_pin_buffer(g, start, SIZE, 0, 0, &pin)); // all of it must fit BAR1
    CHECK(gdr_map(g, pin, &mapping, SIZE));

    char *bytes = mapping;
    uint32_t ready = 1;
    CHECK(gdr_copy_to_mapping(pin, bytes + DATA, data, sizeof data));
    atomic_thread_fence(memory_order_seq_cst);
    (void)*(volatile char *)(bytes + DATA); // a read makes the data land before the flag
    CHECK(gdr_copy_to_mapping(pin, bytes + FLAG, &ready, sizeof ready));

    CHECK(gdr_unmap(g, pin, mapping, SIZE));
    CHECK(gdr_unpin_buffer(g, pin));
    CHECK(gdr_close(g));

    uint32_t seen[32];
    CHECK(cuMemcpyDtoH(seen, start, sizeof seen) || cuMemFree(memory));
    printf("flag %u, data %s\n", seen[FLAG], (char *)seen + DATA);
}
