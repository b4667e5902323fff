/* The map and unmap calls, and the mmap that turns a map into a window. */
#include "rm.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    ACCESS_MASK = 3,
    ACCESS_READ_ONLY = 1,
    REFUSED_FLAGS = 1 << 4 | 1 << 14 | 1 << 22,
    PRIVILEGED_FLAG = 1 << 8,
    REPLY_MASK = 3 << 15 | 7 << 23,
    REPLY_WRITE_COMBINED_BAR1 = 2 << 15 | 2 << 23
};

/* By an ID that is never reused, which is how a node remembers its map. */
static struct ranges maps;

static struct map *map_with_token(const struct object *object, uint64_t token) {
    for (size_t i = 0; i < maps.length; i++) {
        struct map *map = maps.items[i].owner;
        if (map->object == object && map->space->token == token)
            return map;
    }
    return NULL;
}

static const struct map *map_add(const struct object *object, struct view view) {
    struct space *space = aperture_take(view);
    struct map *map = map_with_token(object, space->token);
    if (!map) {
        map = double_new(sizeof *map);
        *map = (struct map){.id = handle_insert(&maps, map), .object = object, .space = space};
    }
    map->calls++;
    double_add(COUNT_RM_MAPS, 1);
    return map;
}

/* Undoes some of the calls that made a map, and removes the map with the last. */
static void map_undo(struct map *map, long calls, const char *how) {
    map->calls -= calls;
    windows_check_unmapped(map, how);
    for (long i = 0; i < calls; i++)
        aperture_give_back(map->space);
    double_add(COUNT_RM_MAPS, -calls);
    if (map->calls == 0) {
        ranges_remove(&maps, map->id);
        free(map);
    }
}

void maps_remove_all(const struct object *object) {
    for (size_t i = maps.length; i-- > 0;) {
        struct map *map = maps.items[i].owner;
        if (map->object == object)
            map_undo(map, map->calls, "freed");
    }
}

static rm_status find_memory(const struct file *control, uint32_t client_handle,
                             uint32_t device_handle, uint32_t handle, struct object **object) {
    struct client *client;
    struct object *device;
    TRY(client_find(control, client_handle, &client));
    TRY(object_find(client, handle, object));
    TRY(object_find(client, device_handle, &device));
    REQUIRE(device->kind == OBJECT_DEVICE || device->kind == OBJECT_SUBDEVICE, RM_INVALID_PARENT);
    REQUIRE((*object)->kind == OBJECT_MEMORY, RM_NOT_SUPPORTED);
    return device->gpu == (*object)->gpu ? RM_OK : RM_INVALID_ARGUMENT;
}

rm_status rm_map(const struct file *control, struct map_call *call) {
    struct object *object;
    TRY(find_memory(control, call->client, call->device, call->memory, &object));
    struct view view = {object->memory, call->offset, call->length, call->flags & ACCESS_MASK};
    REQUIRE(view.access != ACCESS_MASK && !(call->flags & REFUSED_FLAGS), RM_INVALID_FLAGS);
    REQUIRE(!(call->flags & PRIVILEGED_FLAG), RM_INSUFFICIENT_PERMISSIONS);
    REQUIRE(view.offset < view.memory->size, RM_INVALID_BASE);
    REQUIRE(view.length > 0 && view.length <= view.memory->size - view.offset, RM_INVALID_LIMIT);
    /* System memory is not behind any GPU's node. */
    REQUIRE(!view.memory->in_system_memory, RM_INVALID_ARGUMENT);
    if (!aperture_has_room(view)) {
        double_add(COUNT_RM_REFUSED_MAPS, 1);
        return RM_NO_MEMORY;
    }
    struct file *node = file_of(call->fd);
    if (!node || node->kind != FILE_NODE || node->gpu != object->gpu)
        return RM_INVALID_ARGUMENT;
    REQUIRE(node->map_id == 0, RM_IN_USE);

    const struct map *map = map_add(object, view);
    node->map_id = map->id;
    call->token = map->space->token;
    call->flags = (call->flags & ~(uint32_t)REPLY_MASK) | REPLY_WRITE_COMBINED_BAR1;
    return RM_OK;
}

rm_status rm_unmap(const struct file *control, const struct unmap_call *call) {
    struct object *object;
    TRY(find_memory(control, call->client, call->device, call->memory, &object));
    struct map *map = map_with_token(object, call->token);
    if (!map)
        return RM_NOT_FOUND;
    map_undo(map, 1, "unmapped");
    return RM_OK;
}

/* The real driver allows each of these mistakes, and they then lose or misdirect writes. */
static int refuse(const char *mistake) {
    double_violation("mmap of a GPU's node %s", mistake);
    return EINVAL;
}

int rm_mmap(const struct file *file, void **address, size_t length, int protection, int flags,
            off_t offset) {
    TRY(double_call("rm_mmap", EIO));
    REQUIRE(file->map_id != 0 && offset == 0 && length > 0, EINVAL);
    struct map *map = ranges_find(&maps, file->map_id);
    if (!map)
        return refuse("after its map has gone");
    struct view view = map->space->view;
    uint64_t first = round_down(view.offset, host_page());
    uint64_t size = round_up(view.offset + view.length, host_page()) - first;
    REQUIRE(round_up(length, host_page()) == size, ENXIO);
    if (!(flags & MAP_SHARED))
        return refuse("is not shared");
    if (view.access == ACCESS_READ_ONLY && (protection & PROT_WRITE))
        return refuse("is writable, but its map is read-only");

    uint64_t position = view.memory->fd_offset + first;
    if (double_knob(KNOB_RM_WRONG_PAGE))
        position += GPU_PAGE;
    *address = system_mmap(*address, size, protection, flags, memory_fd, (off_t)position);
    REQUIRE(*address != MAP_FAILED, errno);
    window_add(map, *address, size);
    return 0;
}
