/* The parts of the libgdrapi double, as they see each other. GDRAPI_MINOR is 3 or 6. */
#ifndef GDRAPI_H
#define GDRAPI_H

#include "../common/ranges.h"

#include <errno.h>
#include <sys/types.h>

#ifndef GDRAPI_MINOR
#define GDRAPI_MINOR 6
#endif

/* A pointer to the caller, and a plain number here. */
typedef uint64_t gdr_t;

typedef struct {
    unsigned long h;
} gdr_mh_t;

struct connection {
    pid_t opener;
    bool dma_buf;
    long pins;
    uint64_t next_number; /* the module's running count of pinned host pages */
};

struct handle {
    struct connection *connection;
    struct pin *pin;
    uint64_t number; /* the module's handle, of which the library keeps the low 32 bits */
    uint64_t page;
    bool aligned;
    int fd; /* in dma-buf mode; otherwise -1 */
    char *mapping;
    size_t mapped_size;
    bool unmap_failed;
};

#define TRY(expression)                                                                            \
    do {                                                                                           \
        int tried = (expression);                                                                  \
        if (tried != 0)                                                                            \
            return tried;                                                                          \
    } while (0)

#define REQUIRE(condition, code) TRY((condition) ? 0 : (code))

/* entry.c */

/* Guards the double's own tables, so that it stays sound while it counts violations. */
extern pthread_mutex_t tables_lock;
extern struct ranges connections, handles;

const char *exclusive_begin(const char *function);
void exclusive_end(const char *const *function);

/* Opens a call that the real library cannot run beside another such call. */
#define EXCLUSIVE()                                                                                \
    const char *exclusive __attribute__((cleanup(exclusive_end), unused)) =                        \
        exclusive_begin(__func__);                                                                 \
    HOLD(&tables_lock)

#define INJECTED() double_call(__func__, EIO)

int find_connection(gdr_t g, struct connection **connection);
int find_handle(gdr_mh_t mh, struct handle **handle);
/* As `find_handle`, and checks that the handle is one of `g`. */
int find_handle_of(gdr_t g, gdr_mh_t mh, struct handle **handle);

/* pin.c */

void unpin_all(const struct connection *connection);
/* The pin that the module acts on when the library names this one. */
struct handle *module_lookup(struct handle *handle);
/* Whether pins outlive a free of their memory. */
bool is_persistent(const struct connection *connection);
/* Whether the driver took the pin back. It does so only without persistent mappings. */
bool is_revoked(const struct handle *handle);

/* map.c */

void remove_mapping(struct handle *handle);

#endif
