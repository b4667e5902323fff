// Two endpoints, each of which sleeps only in poll. Usage: endpoint HOST verbs|tcp.
#define _POSIX_C_SOURCE 200809L
#include "network.h"

#include <poll.h>

enum { LEN = 300 * KIB };

static uint8_t sample[LEN], found[LEN];

static void await_news(gdrw_endpoint *endpoint) {
    struct pollfd watched = {.events = POLLIN};
    OK(gdrw_endpoint_fd(endpoint, &watched.fd));
    CHECK(poll(&watched, 1, PATIENCE_MS) == 1);
    OK(gdrw_endpoint_reset_fd(endpoint));
}

// Submits a plan and drops it, and returns the request's outcome.
static gdrw_status run(gdrw_endpoint *endpoint, gdrw_peer *peer, gdrw_plan *plan) {
    gdrw_request *request = NULL;
    OK(gdrw_peer_submit(peer, plan, &request));
    gdrw_plan_drop(plan);
    for (int is_done = 0; !is_done;) {
        await_news(endpoint);
        OK(gdrw_request_is_done(request, &is_done));
    }
    OK(gdrw_request_cancel(request));
    gdrw_status status = gdrw_request_wait(request, 0);
    gdrw_request_drop(request);
    return status;
}

static gdrw_plan *whole(gdrw_status (*make)(gdrw_plan **), const char *name, gdrw_array local) {
    gdrw_plan *plan = NULL;
    OK(make(&plan));
    OK(gdrw_plan_whole(plan, name, &local));
    return plan;
}

static void count_name(void *count, const char *name, size_t name_len, uint64_t len, int writable) {
    CHECK(!strcmp(name, "kv") && name_len == 2 && len == LEN && !writable);
    ++*(int *)count;
}

int main(int argc, char **argv) {
    take_arguments(argc, argv);
    for (uint64_t at = 0; at < LEN; at++)
        sample[at] = byte_at(at);
    gdrw_rdma_options options = usual_options();
    gdrw_gpu *gpu = open_sim(4 * MIB);
    gdrw_buffer *cache = NULL;
    gdrw_stream_mark *mark = NULL;
    OK(gdrw_gpu_alloc(gpu, LEN, &cache));
    OK(gdrw_buffer_write_at(cache, 0, sample, LEN));
    OK(gdrw_gpu_mark(gpu, NULL, &mark));
    gdrw_array on_gpu = {.buffer = cache}, on_host = {.host = found, .host_len = LEN};

    gdrw_endpoint *server = NULL, *client = NULL;
    gdrw_peer *peer = NULL;
    gdrw_connection_info info;
    char ticket[GDRW_TICKET_SIZE];
    OK(gdrw_endpoint_new(any_port, &options, sizeof options, &server));
    OK(gdrw_endpoint_new(NULL, &options, sizeof options, &client));
    OK(gdrw_endpoint_expose(server, "kv", &on_gpu, 0, mark));
    FAILS(gdrw_endpoint_expose(server, "\xff", &on_gpu, 0, NULL), INVALID, "UTF-8");
    FAILS(gdrw_endpoint_ticket(server, NULL, ticket, 64), INVALID, "GDRW_TICKET_SIZE");
    FAILS(gdrw_endpoint_ticket(client, "node7", ticket, sizeof ticket), INVALID, "not listen");
    OK(gdrw_endpoint_ticket(server, NULL, ticket, sizeof ticket));
    OK(gdrw_endpoint_connect(client, ticket, &peer));
    OK(gdrw_endpoint_address(server, address, sizeof address));
    CHECK(gdrw_peer_info(peer, &info, sizeof info) == GDRW_OK && !strcmp(info.peer, address));
    check_transport(&info);
    int names = 0;
    CHECK(gdrw_peer_names(peer, count_name, &names) == GDRW_OK && names == 1);

    FAILS(run(client, peer, whole(gdrw_plan_read, "none", on_host)), NOT_EXPOSED, "\"none\"");
    FAILS(run(client, peer, whole(gdrw_plan_write, "kv", on_host)), READ_ONLY, "read-only");
    FAILS(run(client, peer, whole(gdrw_plan_read, "kv", (gdrw_array){0})), SIZE_MISMATCH, "0 bytes");
    gdrw_plan *plan = whole(gdrw_plan_read, "kv", on_host);
    OK(gdrw_plan_rows(plan, "kv", &on_host, &(gdrw_request_row){0, LEN, 1}, 1));
    FAILS(run(client, peer, plan), OUT_OF_BOUNDS, "row 0");

    gdrw_notification *notification = NULL;
    await_news(server);
    CHECK(gdrw_endpoint_next_notification(server, 0, &notification) == GDRW_OK && !notification);
    plan = whole(gdrw_plan_read, "kv", on_host);
    OK(gdrw_plan_rows(plan, "kv", &on_host, &(gdrw_request_row){0, 1000, 10}, 1));
    OK(gdrw_plan_notify(plan, "request 7", 9));
    OK(gdrw_plan_after(plan, mark));
    OK(run(client, peer, plan));
    CHECK(!memcmp(found, sample + 1000, 10) && !memcmp(found + 10, sample + 10, LEN - 10));

    // The server writes back to whoever has notified it.
    const void *message = NULL;
    size_t len = 0;
    gdrw_peer *back = NULL;
    await_news(server);
    OK(gdrw_endpoint_next_notification(server, 0, &notification));
    OK(gdrw_notification_message(notification, &message, &len));
    CHECK(len == 9 && !memcmp(message, "request 7", 9));
    OK(gdrw_notification_peer(notification, &back));
    gdrw_notification_drop(notification);
    OK(gdrw_endpoint_expose(client, "inbox", &on_host, 1, NULL));
    OK(run(server, back, whole(gdrw_plan_write, "inbox", on_gpu)));
    OK(gdrw_endpoint_withdraw(client, "inbox"));
    CHECK(!memcmp(found, sample, LEN));

    gdrw_counters counters;
    CHECK(gdrw_peer_counters(peer, &counters, sizeof counters) == GDRW_OK);
    CHECK(counters.bytes_received == 2 * LEN && counters.failures == 4);
    CHECK(gdrw_endpoint_counters(server, &counters, sizeof counters) == GDRW_OK);
    CHECK(counters.bytes_sent == 2 * LEN);
    int is_connected = 1;
    OK(gdrw_peer_disconnect(peer));
    CHECK(gdrw_peer_is_connected(peer, &is_connected) == GDRW_OK && !is_connected);
    OK(gdrw_endpoint_stop(server));
    FAILS(gdrw_endpoint_next_notification(server, PATIENCE_MS, &notification), ENDED, "closed");
    gdrw_endpoint_drop(server);
    gdrw_endpoint_drop(client);
    gdrw_peer_drop(peer);
    gdrw_peer_drop(back);
    gdrw_stream_mark_drop(mark);
    gdrw_buffer_drop(cache);
    OK(gdrw_gpu_close(gpu));
    return 0;
}
