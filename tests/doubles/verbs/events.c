/* The connection manager's event channels. */
#include "cm.h"

#include <unistd.h>

struct event_channel {
    struct rdma_event_channel public;
    struct link unread;
    long users;
};

struct event {
    struct rdma_cm_event public;
    struct id *owner; /* a request is an event of its listener */
    struct message message;
    struct link link;
};

static struct event_channel *channel_of(const struct id *id) {
    return (struct event_channel *)id->public.channel;
}

EXPORT struct rdma_event_channel *rdma_create_event_channel(void) {
    HOLD(&fabric_lock);
    TRY_OR_NULL(double_call(__func__, EIO));
    /* librdmacm looks for NICs only until it has found one. */
    static bool has_found_nics;
    has_found_nics = has_found_nics || nics_are_present();
    REQUIRE_OR_NULL(has_found_nics, ENODEV);
    int fd;
    TRY_OR_NULL(readiness_open(&fd));
    struct event_channel *channel = object_new(KIND_EVENT_CHANNEL, sizeof *channel);
    channel->public.fd = fd;
    list_init(&channel->unread);
    return &channel->public;
}

EXPORT void rdma_destroy_event_channel(struct rdma_event_channel *public) {
    HOLD(&fabric_lock);
    double_call(__func__, 0);
    if (object_check(__func__, public, KIND_EVENT_CHANNEL) != 0)
        return;
    long users = ((struct event_channel *)public)->users;
    if (users > 0) {
        double_violation("rdma_destroy_event_channel with %ld identifiers left", users);
        return;
    }
    close(public->fd);
    object_free(public);
}

void event_channel_add_user(struct rdma_event_channel *channel, long delta) {
    ((struct event_channel *)channel)->users += delta;
}

static void enqueue(struct event_channel *channel, struct event *event) {
    list_append(&channel->unread, &event->link, event);
    readiness_add(channel->public.fd, 1);
}

static void dequeue(const struct event_channel *channel, struct event *event) {
    list_remove(&event->link);
    readiness_take(channel->public.fd);
}

static struct event *event_new(struct id *owner, enum rdma_cm_event_type type,
                               const struct message *message) {
    struct event *event = object_new(KIND_EVENT, sizeof *event);
    event->owner = owner;
    event->public.id = &owner->public;
    event->public.event = type;
    if (message) {
        event->message = *message;
        struct rdma_conn_param *parameters = &event->public.param.conn;
        *parameters = message->parameters;
        parameters->private_data = parameters->private_data_len ? event->message.data : NULL;
        /* The reads that one side may start are those that the other must answer. */
        parameters->initiator_depth = message->parameters.responder_resources;
        parameters->responder_resources = message->parameters.initiator_depth;
    }
    enqueue(channel_of(owner), event);
    return event;
}

void event_post(struct id *id, enum rdma_cm_event_type type, int status,
                const struct message *message) {
    if (!id->is_unaccepted)
        event_new(id, type, message)->public.status = status;
}

void event_post_request(struct id *listener, struct id *passive, const struct message *message) {
    struct event *event = event_new(listener, RDMA_CM_EVENT_CONNECT_REQUEST, message);
    event->public.id = &passive->public;
    event->public.listen_id = &listener->public;
}

void events_move(struct id *id, struct rdma_event_channel *channel) {
    struct event_channel *old = channel_of(id), *new = (struct event_channel *)channel;
    if (old == new)
        return;
    for (struct event *event = list_next(&old->unread), *next; event; event = next) {
        next = list_next(&event->link);
        if (event->owner == id) {
            dequeue(old, event);
            enqueue(new, event);
        }
    }
    old->users--;
    new->users++;
    id->public.channel = channel;
}

void events_discard(struct id *id) {
    const struct event_channel *channel = channel_of(id);
    for (struct event *event = list_next(&channel->unread), *next; event; event = next) {
        next = list_next(&event->link);
        if (event->owner != id)
            continue;
        dequeue(channel, event);
        if (event->public.listen_id)
            id_destroy((struct id *)event->public.id);
        object_free(event);
    }
}

/* A passive identifier joins the channel that its listener has when the request is read. */
static void hand_over_request(struct id *listener, struct id *passive) {
    passive->public.channel = listener->public.channel;
    passive->public.context = listener->public.context;
    channel_of(listener)->users++;
    addresses_publish(passive);
    listener->backlog++;
    connection_retry_delayed(listener);
}

EXPORT int rdma_get_cm_event(struct rdma_event_channel *public, struct rdma_cm_event **read) {
    HOLD(&fabric_lock);
    TRY_OR_FAIL(enter(__func__, public, KIND_EVENT_CHANNEL));
    const struct event_channel *channel = (struct event_channel *)public;
    struct event *event;
    while (!(event = list_next(&channel->unread))) {
        TRY_OR_FAIL(readiness_wait(public->fd));
        TRY_OR_FAIL(object_check(__func__, public, KIND_EVENT_CHANNEL));
    }
    dequeue(channel, event);
    event->owner->unacknowledged++;
    if (event->public.event == RDMA_CM_EVENT_CONNECT_REQUEST)
        hand_over_request(event->owner, (struct id *)event->public.id);
    if (event->public.event == RDMA_CM_EVENT_ADDR_RESOLVED)
        addresses_publish(event->owner);
    *read = &event->public;
    return 0;
}

EXPORT int rdma_ack_cm_event(struct rdma_cm_event *public) {
    HOLD(&fabric_lock);
    double_call(__func__, 0);
    TRY_OR_FAIL(object_check(__func__, public, KIND_EVENT));
    struct event *event = (struct event *)public;
    event->owner->unacknowledged--;
    /* The private data goes with the event, so a caller that reads it later finds other bytes. */
    for (size_t i = 0; i < sizeof event->message.data; i++)
        event->message.data[i] ^= UINT8_MAX;
    object_free(event);
    return 0;
}
