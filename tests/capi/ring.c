// The fixed ring on a simulated GPU. A plain memcpy plays the NIC.
#include "check.h"

enum { RING_LEN = 256 * KIB, LAPS = 5, KEY = 9 };

typedef struct {
    uint8_t *memory;
    int is_in_gpu, live;
} Nic;

static int register_ring(void *context, const gdrw_nic_piece *piece, uint64_t address, uint64_t len,
                         gdrw_registration *out) {
    Nic *nic = context;
    CHECK(len == RING_LEN && !nic->live && nic->is_in_gpu == (piece != NULL));
    nic->memory = (uint8_t *)(uintptr_t)address;
    nic->live++;
    // This NIC counts its addresses from the start of each registration.
    out->address = 0;
    out->rkey = KEY;
    return 0;
}

static void deregister_ring(void *context, void *guard) {
    (void)guard;
    ((Nic *)context)->live--;
}

static void laps_go_in_and_out(int is_in_gpu) {
    gdrw_gpu *gpu = open_sim(MIB);
    gdrw_buffer *buffer = NULL;
    gdrw_ring *ring = NULL;
    gdrw_ring_keys keys;
    Nic nic = {.is_in_gpu = is_in_gpu};
    gdrw_registrar registrar = {&nic, register_ring, deregister_ring, 0, 0};
    OK(gdrw_gpu_alloc(gpu, GIB, &buffer));
    OK((is_in_gpu ? gdrw_ring_in_gpu : gdrw_ring_in_host)(gpu, RING_LEN, &registrar,
                                                          sizeof registrar, &ring));
    OK(gdrw_ring_get_keys(ring, &keys, sizeof keys));
    CHECK(keys.address == 0 && keys.len == RING_LEN && keys.rkey == KEY && nic.memory);

    for (uint64_t at = 0; at < LAPS * RING_LEN; at += RING_LEN) {
        for (uint64_t i = 0; i < RING_LEN; i++)
            nic.memory[i] = byte_at(at + i);
        OK(gdrw_ring_unload(ring, 0, buffer, at, RING_LEN));
    }
    OK(gdrw_ring_load(ring, 1, buffer, RING_LEN + 77, RING_LEN - 1));
    for (uint64_t i = 1; i < RING_LEN; i++)
        CHECK(nic.memory[i] == byte_at(RING_LEN + 76 + i));
    FAILS(gdrw_ring_unload(ring, 1, buffer, 0, RING_LEN), OUT_OF_BOUNDS, "offset");

    gdrw_ring_drop(ring);
    CHECK(!nic.live);
    gdrw_buffer_drop(buffer);
    OK(gdrw_gpu_close(gpu));
}

int main(void) {
    laps_go_in_and_out(1);
    laps_go_in_and_out(0);
    return 0;
}
