// Stands for a camera or an FPGA. It knows nothing of gdr-window, and writes to one fixed address.
//
//     cc sensor.c -lrdmacm -libverbs -o sensor && ./sensor 192.0.2.1 7471
#define _DEFAULT_SOURCE
#include "protocol.h"

#include <endian.h>

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s IP PORT\n", argv[0]);
        return 2;
    }
    static uint8_t frame[FRAME_LEN];
    struct rdma_cm_id *id = open_endpoint(argv + 1, 0);
    struct ibv_mr *region = rdma_reg_msgs(id, frame, sizeof frame);
    require(region != NULL, "registering the frame");
    for (int slot = 0; slot < SLOTS; slot++)
        expect_message(id);

    struct ring_keys ring;
    require(!rdma_connect(id, NULL), "rdma_connect");
    require(id->event->param.conn.private_data_len >= sizeof ring, "reading the staging ring's keys");
    memcpy(&ring, id->event->param.conn.private_data, sizeof ring);

    for (uint64_t n = 0; n < FRAMES; n++) {
        for (uint64_t at = 0; at < FRAME_LEN; at++)
            frame[at] = pixel(n, at);
        if (n >= SLOTS)
            await_message(id);
        uint64_t slot = be64toh(ring.address) + n % SLOTS * FRAME_LEN;
        require(!rdma_post_write(id, NULL, frame, FRAME_LEN, region, 0, slot, (uint32_t)be64toh(ring.rkey)),
                "posting a write");
        send_message(id);
    }
    for (int slot = 0; slot < SLOTS; slot++)
        await_message(id);

    // The receiver disconnects first. Our NIC may not have acknowledged its last message yet, and
    // would never do so if our queue pair stopped now.
    struct rdma_cm_event *event;
    require(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED,
            "waiting for the disconnection");
    rdma_ack_cm_event(event);
    rdma_dereg_mr(region);
    rdma_destroy_ep(id);
    return 0;
}
