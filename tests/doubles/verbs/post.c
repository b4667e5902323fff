/* Checks work requests, and puts them in their queues. */
#include "fabric.h"

#include <string.h>

#define MAX_MESSAGE GIB

static int only_sge(const struct ibv_sge *list, int count, struct ibv_sge *sge) {
    REQUIRE(count == 0 || count == 1, EINVAL);
    *sge = count == 1 ? *list : (struct ibv_sge){0};
    return 0;
}

static void append(struct work_queue *queue, struct request request) {
    queue->requests[(queue->first + queue->waiting++) % queue->depth] = request;
    queue->taken++;
}

static int append_send(struct qp *qp, const struct ibv_send_wr *wr) {
    REQUIRE(qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR, EINVAL);
    REQUIRE(wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_RDMA_WRITE, EINVAL);
    REQUIRE(qp->sends.taken < qp->sends.depth, ENOMEM);
    struct request request = {
        .id = wr->wr_id,
        .opcode = wr->opcode == IBV_WR_SEND ? IBV_WC_SEND : IBV_WC_RDMA_WRITE,
        .signaled = qp->signals_all || (wr->send_flags & IBV_SEND_SIGNALED),
        .solicited = wr->send_flags & IBV_SEND_SOLICITED,
    };
    TRY(only_sge(wr->sg_list, wr->num_sge, &request.local));
    uint32_t length = request.local.length;
    REQUIRE(length <= MAX_MESSAGE, EINVAL);
    if (wr->opcode == IBV_WR_RDMA_WRITE)
        request.remote = (struct ibv_sge){wr->wr.rdma.remote_addr, length, wr->wr.rdma.rkey};
    if ((wr->send_flags & IBV_SEND_INLINE) && length > 0) {
        REQUIRE(length <= qp->max_inline, ENOMEM);
        request.inline_data = double_new(length);
        memcpy(request.inline_data, (const void *)(uintptr_t)request.local.addr, length);
    }
    append(&qp->sends, request);
    return 0;
}

static int append_receive(struct qp *qp, const struct ibv_recv_wr *wr) {
    REQUIRE(qp->state != IBV_QPS_RESET, EINVAL);
    REQUIRE(qp->receives.taken < qp->receives.depth, ENOMEM);
    struct request request = {.id = wr->wr_id, .opcode = IBV_WC_RECV, .signaled = true};
    TRY(only_sge(wr->sg_list, wr->num_sge, &request.local));
    struct span span;
    if (region_resolve(qp->public.pd, LOCAL_KEY, request.local, IBV_ACCESS_RELAXED_ORDERING, &span))
        double_add(COUNT_NIC_RELAXED_RECEIVES, span.region != NULL);
    append(&qp->receives, request);
    return 0;
}

/* Posting does not go through the kernel, so a removed NIC takes requests and never runs them. */
static void ring_doorbell(struct qp *qp) {
    if (object_is_removed(qp))
        return;
    if (qp->state == IBV_QPS_ERR)
        work_flush(qp);
    work_run(qp);
    work_wake_peer(qp);
}

int post_send(struct ibv_qp *public, struct ibv_send_wr *list, struct ibv_send_wr **bad) {
    HOLD(&fabric_lock);
    int error = enter("ibv_post_send", public, KIND_QP);
    if (!error) {
        while (list && !(error = append_send((struct qp *)public, list)))
            list = list->next;
        ring_doorbell((struct qp *)public);
    }
    if (error)
        *bad = list;
    return error;
}

int post_receive(struct ibv_qp *public, struct ibv_recv_wr *list, struct ibv_recv_wr **bad) {
    HOLD(&fabric_lock);
    int error = enter("ibv_post_recv", public, KIND_QP);
    if (!error) {
        while (list && !(error = append_receive((struct qp *)public, list)))
            list = list->next;
        ring_doorbell((struct qp *)public);
    }
    if (error)
        *bad = list;
    return error;
}
