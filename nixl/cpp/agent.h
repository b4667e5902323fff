// The functions of ../src/calls.rs. None of them throws, and each logs its own failure.
#pragma once

#include <cstddef>

#include "interface.h"

namespace gdrw {

// Rust's `agent::Agent`.
struct Agent;

// Bytes that are lent for one call.
struct Bytes {
    const char *start;
    size_t len;
};

// Takes two strings from Rust, and says whether there was memory for them.
using Sink = bool (*)(void *context, Bytes first, Bytes second) noexcept;

extern "C" {
Status gdrw_nixl_list_parameters(Sink, void *context);
// `parameters` has a name and then a value for each.
Status gdrw_nixl_new(Bytes name, const Bytes *parameters, size_t count, Agent **);
Status gdrw_nixl_free(Agent *);
Status gdrw_nixl_metadata(const Agent *, Sink, void *context);
Status gdrw_nixl_register(const Agent *, MemoryKind, uint64_t address, uint64_t len, RegionId *);
Status gdrw_nixl_deregister(const Agent *, RegionId);
Status gdrw_nixl_region_name(const Agent *, RegionId, Sink, void *context);
Status gdrw_nixl_load_region(const Agent *, Bytes name, uint64_t address, RegionId *);
Status gdrw_nixl_load_own_region(const Agent *, RegionId, RegionId *);
Status gdrw_nixl_unload_region(const Agent *, RegionId);
Status gdrw_nixl_add_remote(const Agent *, Bytes name, Bytes metadata);
Status gdrw_nixl_remove_remote(const Agent *, Bytes name);
Status gdrw_nixl_connect(const Agent *, Bytes name);
Status gdrw_nixl_prepare(const Agent *, Bytes name, bool is_read, const Descriptor *local,
                         size_t local_count, const Descriptor *remote, size_t remote_count,
                         Transfer **);
// `message` may be null.
Status gdrw_nixl_post(const Agent *, Transfer *, const Bytes *message);
Status gdrw_nixl_check(const Transfer *);
Status gdrw_nixl_release(Transfer *);
Status gdrw_nixl_notify(const Agent *, Bytes name, Bytes message);
Status gdrw_nixl_take_notifications(const Agent *, Sink, void *context);
}

} // namespace gdrw
