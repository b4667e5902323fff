// All that the receiver and the sensor agree on.
//
// The receiver accepts the connection with a `struct ring_keys` as its private data. The sensor writes
// frame n into slot n % SLOTS, and then sends an empty message. The receiver answers with an empty
// message once it has emptied that slot, and disconnects after the last frame.
#ifndef PROTOCOL_H
#define PROTOCOL_H

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FRAME_LEN = 256 << 10, SLOTS = 4, FRAMES = 64 };

// Both numbers are in network byte order.
struct ring_keys {
    uint64_t address, rkey;
};

static inline uint8_t pixel(uint64_t frame, uint64_t at) {
    return (uint8_t)((frame * FRAME_LEN + at) % 251);
}

static inline void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s failed (errno: %s)\n", what, strerror(errno));
        exit(1);
    }
}

// Makes an endpoint for the arguments IP and PORT, with room for the work of every slot.
static inline struct rdma_cm_id *open_endpoint(char *const *ip_and_port, int flags) {
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *found;
    struct ibv_qp_init_attr queues = {
        .cap = {.max_send_wr = 2 * SLOTS, .max_recv_wr = SLOTS, .max_send_sge = 1, .max_recv_sge = 1}};
    struct rdma_cm_id *id;
    require(!rdma_getaddrinfo(ip_and_port[0], ip_and_port[1], &hints, &found), "rdma_getaddrinfo");
    require(!rdma_create_ep(&id, found, NULL, &queues), "rdma_create_ep");
    rdma_freeaddrinfo(found);
    return id;
}

static inline void expect_message(struct rdma_cm_id *id) {
    require(!rdma_post_recvv(id, NULL, NULL, 0), "posting a receive");
}

// A real program would also watch the connection manager's events, to hear of a peer that has died.
static inline void await_message(struct rdma_cm_id *id) {
    struct ibv_wc done;
    require(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS, "a receive");
    expect_message(id);
}

// Returns once the peer's NIC has the message, and so every earlier write too.
static inline void send_message(struct rdma_cm_id *id) {
    struct ibv_wc done;
    require(!rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED), "posting a send");
    require(rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS, "a send");
}

#endif
