/* What happens at the moment when a knob is set. */
#include "cm.h"

static void remove_id(void *id) {
    id_remove_nic(id);
}

static void remove_region(void *region) {
    region_release(region);
    object_mark_removed(region);
}

static void remove_comp_channel(void *channel) {
    comp_channel_hang_up(channel);
    object_mark_removed(channel);
}

static void remove_nics(void) {
    objects_visit(KIND_QP, object_mark_removed);
    objects_visit(KIND_CQ, object_mark_removed);
    objects_visit(KIND_COMP_CHANNEL, remove_comp_channel);
    objects_visit(KIND_REGION, remove_region);
    objects_visit(KIND_DOMAIN, object_mark_removed);
    objects_visit(KIND_CONTEXT, object_mark_removed);
    objects_visit(KIND_ID, remove_id);
}

static void retry_work(void *qp) {
    work_run(qp);
}

static void knob_was_set(enum knob knob) {
    if (knob != KNOB_NIC_REMOVED && knob != KNOB_LINK_DOWN && knob != KNOB_IWARP &&
        knob != KNOB_EFA)
        return;
    HOLD(&fabric_lock);
    devices_set_transport();
    if (!nics_are_present())
        remove_nics();
    if (double_knob(KNOB_LINK_DOWN))
        objects_visit(KIND_QP, retry_work);
}

__attribute__((constructor)) static void watch_knobs(void) {
    devices_set_transport();
    double_watch_knobs(knob_was_set);
}
