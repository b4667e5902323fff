// Writes a buffer and then a flag, with gdr-window's API. before.c is the same program on gdrcopy's.
#include <cuda.h>
#include <gdr_window.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) ((call) ? (fprintf(stderr, "failed: %s\n", #call), exit(1)) : (void)0)

enum { FLAG = 0, DATA = 64, SIZE = 1 << 20 };
static char data[SIZE - DATA] = "hello";

int main(void) {
    CUcontext context;
    CUdeviceptr memory;
    CHECK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    CHECK(cuMemAlloc(&memory, SIZE));

    gdrw_gpu *gpu;
    gdrw_buffer *buffer;
    gdrw_lease *flag;
    CHECK(gdrw_gpu_open(NULL, 0, &gpu));
    CHECK(gdrw_gpu_adopt_raw(gpu, memory, SIZE, &buffer)); // any size and alignment
    CHECK(gdrw_buffer_lease(buffer, FLAG, 4, &flag));      // only the flag must stay mapped

    CHECK(gdrw_buffer_write_at(buffer, DATA, data, sizeof data));
    CHECK(gdrw_lease_publish_u32(flag, 0, 1)); // the data lands before the flag

    gdrw_lease_drop(flag);
    gdrw_buffer_drop(buffer);
    CHECK(gdrw_gpu_close(gpu));

    uint32_t seen[32];
    CHECK(cuMemcpyDtoH(seen, memory, sizeof seen) || cuMemFree(memory));
    printf("flag %u, data %s\n", seen[FLAG], (char *)seen + DATA);
}
