/* Completion queues, and the channels that announce their completions. */
#include "fabric.h"

#include <stdlib.h>
#include <unistd.h>

#define MAX_COMPLETIONS ((1 << 22) - 1)

struct comp_channel {
    struct ibv_comp_channel public;
    struct link announced; /* the queues that have unread events */
};

struct cq {
    struct ibv_cq public;
    struct completion *ring;
    size_t size, first, length;
    enum { UNARMED, ARMED_FOR_SOLICITED, ARMED } arming;
    long users, unread, unacknowledged;
    struct link in_announced;
};

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    HOLD(&fabric_lock);
    TRY_OR_NULL(enter_kernel(__func__, context, KIND_CONTEXT));
    int fd;
    TRY_OR_NULL(readiness_open(&fd));
    struct comp_channel *channel = object_new(KIND_COMP_CHANNEL, sizeof *channel);
    channel->public = (struct ibv_comp_channel){.context = context, .fd = fd};
    list_init(&channel->announced);
    context_of(context)->users++;
    return &channel->public;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    HOLD(&fabric_lock);
    TRY(enter(__func__, channel, KIND_COMP_CHANNEL));
    REQUIRE(channel->refcnt == 0, EBUSY);
    close(channel->fd);
    context_of(channel->context)->users--;
    object_free(channel);
    return 0;
}

void comp_channel_hang_up(struct ibv_comp_channel *channel) {
    readiness_add(channel->fd, UINT32_MAX);
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                                    struct ibv_comp_channel *channel, int vector) {
    HOLD(&fabric_lock);
    TRY_OR_NULL(enter_kernel(__func__, context, KIND_CONTEXT));
    REQUIRE_OR_NULL(size > 0 && size <= MAX_COMPLETIONS, EINVAL);
    REQUIRE_OR_NULL(vector >= 0 && vector < context->num_comp_vectors, EINVAL);
    if (channel) {
        TRY_OR_NULL(object_check(__func__, channel, KIND_COMP_CHANNEL));
        REQUIRE_OR_NULL(channel->context == context, EINVAL);
        channel->refcnt++;
    }
    struct cq *cq = object_new(KIND_CQ, sizeof *cq);
    cq->public = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = size};
    cq->size = (size_t)size;
    cq->ring = double_new(cq->size * sizeof *cq->ring);
    context_of(context)->users++;
    return &cq->public;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *public) {
    HOLD(&fabric_lock);
    TRY(enter_kernel(__func__, public, KIND_CQ));
    struct cq *cq = (struct cq *)public;
    REQUIRE(cq->users == 0, EBUSY);
    if (cq->unacknowledged > 0)
        double_violation("ibv_destroy_cq would hang on %ld unacknowledged events",
                         cq->unacknowledged);
    if (public->channel) {
        for (; cq->unread > 0; cq->unread--)
            readiness_take(public->channel->fd);
        list_remove(&cq->in_announced);
        public->channel->refcnt--;
    }
    context_of(public->context)->users--;
    free(cq->ring);
    object_free(cq);
    return 0;
}

void cq_add_user(struct ibv_cq *cq, long delta) {
    ((struct cq *)cq)->users += delta;
}

static struct completion *nth(const struct cq *cq, size_t index) {
    return &cq->ring[(cq->first + index) % cq->size];
}

static void announce(struct cq *cq) {
    struct comp_channel *channel = (struct comp_channel *)cq->public.channel;
    cq->arming = UNARMED;
    if (!channel)
        return;
    if (cq->unread++ == 0)
        list_append(&channel->announced, &cq->in_announced, cq);
    readiness_add(channel->public.fd, 1);
}

void cq_push(struct ibv_cq *public, struct completion completion, bool solicited) {
    struct cq *cq = (struct cq *)public;
    if (cq->length == cq->size) {
        double_violation("a completion queue of %zu entries overruns", cq->size);
        return;
    }
    *nth(cq, cq->length++) = completion;
    bool is_urgent = solicited || completion.public.status != IBV_WC_SUCCESS;
    if (cq->arming == ARMED || (cq->arming == ARMED_FOR_SOLICITED && is_urgent))
        announce(cq);
}

void cq_forget(struct ibv_cq *public, const struct work_queue *queue) {
    struct cq *cq = (struct cq *)public;
    size_t kept = 0;
    for (size_t i = 0; i < cq->length; i++)
        if (nth(cq, i)->queue != queue)
            *nth(cq, kept++) = *nth(cq, i);
    cq->length = kept;
}

int cq_poll(struct ibv_cq *public, int most, struct ibv_wc *completions) {
    HOLD(&fabric_lock);
    TRY_OR_RETURN(enter("ibv_poll_cq", public, KIND_CQ), -tried);
    struct cq *cq = (struct cq *)public;
    int count = 0;
    for (; count < most && cq->length > 0; count++) {
        const struct completion *oldest = nth(cq, 0);
        completions[count] = oldest->public;
        oldest->queue->taken -= oldest->retires;
        cq->first++;
        cq->length--;
    }
    return count;
}

int cq_request_notification(struct ibv_cq *public, int solicited_only) {
    HOLD(&fabric_lock);
    TRY(enter("ibv_req_notify_cq", public, KIND_CQ));
    struct cq *cq = (struct cq *)public;
    if (cq->arming != ARMED)
        cq->arming = solicited_only ? ARMED_FOR_SOLICITED : ARMED;
    return 0;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *public, struct ibv_cq **announced,
                            void **cq_context) {
    HOLD(&fabric_lock);
    TRY_OR_FAIL(enter_kernel(__func__, public, KIND_COMP_CHANNEL));
    const struct comp_channel *channel = (struct comp_channel *)public;
    struct cq *cq;
    while (!(cq = list_next(&channel->announced))) {
        TRY_OR_FAIL(readiness_wait(public->fd));
        TRY_OR_FAIL(object_check(__func__, public, KIND_COMP_CHANNEL));
        REQUIRE_OR_FAIL(!object_is_removed(public), EIO);
    }
    readiness_take(public->fd);
    if (--cq->unread == 0)
        list_remove(&cq->in_announced);
    cq->unacknowledged++;
    *announced = &cq->public;
    *cq_context = cq->public.cq_context;
    return 0;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *public, unsigned count) {
    HOLD(&fabric_lock);
    double_call(__func__, 0);
    if (object_check(__func__, public, KIND_CQ) != 0)
        return;
    struct cq *cq = (struct cq *)public;
    if (count > cq->unacknowledged)
        double_violation("ibv_ack_cq_events of %u events, where %ld are unacknowledged", count,
                         cq->unacknowledged);
    else
        cq->unacknowledged -= count;
}
