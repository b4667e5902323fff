/* Opening and closing, versions and attributes. */
#include "gdrapi.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

EXPORT gdr_t gdr_open(void) {
    HOLD(&tables_lock);
    if (INJECTED() || double_knob(KNOB_GDR_OPEN_FAILS))
        return 0;
    struct connection *connection = double_new(sizeof *connection);
    connection->opener = getpid();
#if GDRAPI_MINOR >= 6
    connection->dma_buf = double_knob(KNOB_GDR_DMA_BUF);
#endif
    double_add(COUNT_GDR_CONNECTIONS, 1);
    return handle_insert(&connections, connection);
}

EXPORT int gdr_close(gdr_t g) {
    EXCLUSIVE();
    TRY(INJECTED());
    struct connection *connection;
    TRY(find_connection(g, &connection));
    if (connection->pins > 0)
        double_violation("gdr_close with %ld pins left", connection->pins);
    unpin_all(connection);
    ranges_remove(&connections, g);
    free(connection);
    double_add(COUNT_GDR_CONNECTIONS, -1);
    return 0;
}

EXPORT void gdr_runtime_get_version(int *major, int *minor) {
    *major = 2;
    *minor = GDRAPI_MINOR;
}

EXPORT int gdr_driver_get_version(gdr_t g, int *major, int *minor) {
    HOLD(&tables_lock);
    TRY(INJECTED());
    struct connection *connection;
    TRY(find_connection(g, &connection));
    if (connection->dma_buf) {
        fputs("double: gdr_driver_get_version aborts in dma-buf mode\n", stderr);
        abort();
    }
    gdr_runtime_get_version(major, minor);
    return 0;
}

#if GDRAPI_MINOR >= 5
EXPORT int gdr_get_attribute(gdr_t g, int attribute, int *value) {
    enum { USE_PERSISTENT_MAPPING = 1, SUPPORT_PIN_FLAG_FORCE_PCIE = 2, USING_DMA_BUF_MMAP = 3 };
    HOLD(&tables_lock);
    TRY(INJECTED());
    struct connection *connection;
    TRY(find_connection(g, &connection));
    switch (attribute) {
    case USE_PERSISTENT_MAPPING:
        *value = is_persistent(connection);
        return 0;
    case SUPPORT_PIN_FLAG_FORCE_PCIE:
        *value = 0;
        return 0;
    case USING_DMA_BUF_MMAP:
        *value = connection->dma_buf;
        return 0;
    default:
        return EINVAL;
    }
}
#endif
