/* The life and the options of the connection manager's identifiers. */
#include "cm.h"

struct id *id_new(void) {
    struct id *id = object_new(KIND_ID, sizeof *id);
    id->public.ps = RDMA_PS_TCP;
    id->public.qp_type = IBV_QPT_RC;
    id->nic = NO_NIC;
    list_init(&id->delayed);
    return id;
}

void id_destroy(struct id *id) {
    addresses_release(id);
    connection_abandon(id);
    /* The identifier of a request that was never read has no channel. */
    if (id->public.channel) {
        events_discard(id);
        event_channel_add_user(id->public.channel, -1);
    }
    object_free(id);
}

int enter_id(const char *function, const struct rdma_cm_id *id) {
    TRY(enter(function, id, KIND_ID));
    return ((const struct id *)id)->state == ID_REMOVED ? ENXIO : 0;
}

void id_remove_nic(struct id *id) {
    if (id->nic == NO_NIC || id->state == ID_REMOVED)
        return;
    addresses_release(id);
    list_remove(&id->in_delayed);
    id->state = ID_REMOVED;
    id->peer = NULL;
    id->iwarp_qp = NULL;
    event_post(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, NULL);
}

static int check_acknowledged(const char *function, const struct id *id) {
    if (id->unacknowledged == 0)
        return 0;
    double_violation("%s would hang on %ld unacknowledged events", function, id->unacknowledged);
    return EBUSY;
}

EXPORT int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **created,
                          void *context, enum rdma_port_space space) {
    HOLD(&fabric_lock);
    TRY_OR_FAIL(enter(__func__, channel, KIND_EVENT_CHANNEL));
    REQUIRE_OR_FAIL(space == RDMA_PS_TCP, EINVAL);
    struct id *id = id_new();
    id->public.channel = channel;
    id->public.context = context;
    event_channel_add_user(channel, 1);
    *created = &id->public;
    return 0;
}

EXPORT int rdma_destroy_id(struct rdma_cm_id *public) {
    HOLD(&fabric_lock);
    TRY_OR_FAIL(enter(__func__, public, KIND_ID));
    TRY_OR_FAIL(check_acknowledged(__func__, (struct id *)public));
    id_destroy((struct id *)public);
    return 0;
}

EXPORT int rdma_migrate_id(struct rdma_cm_id *public, struct rdma_event_channel *channel) {
    HOLD(&fabric_lock);
    TRY_OR_FAIL(enter_id(__func__, public));
    TRY_OR_FAIL(object_check(__func__, channel, KIND_EVENT_CHANNEL));
    TRY_OR_FAIL(check_acknowledged(__func__, (struct id *)public));
    events_move((struct id *)public, channel);
    return 0;
}

EXPORT int rdma_set_option(struct rdma_cm_id *public, int level, int option, void *value,
                           size_t length) {
    HOLD(&fabric_lock);
    TRY_OR_FAIL(enter_id(__func__, public));
    REQUIRE_OR_FAIL(level == RDMA_OPTION_ID && option >= RDMA_OPTION_ID_TOS &&
                        option <= RDMA_OPTION_ID_ACK_TIMEOUT,
                    ENOSYS);
    bool is_byte = option == RDMA_OPTION_ID_TOS || option == RDMA_OPTION_ID_ACK_TIMEOUT;
    REQUIRE_OR_FAIL(length == (is_byte ? 1 : sizeof(int)), EINVAL);
    if (option == RDMA_OPTION_ID_TOS)
        ((struct id *)public)->type_of_service = *(const uint8_t *)value;
    return 0;
}
