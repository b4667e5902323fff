/* Control calls. Each is valid on one kind of object, with exactly its branch's size. */
#include "rm.h"

#include <string.h>

enum {
    GET_ID_INFO = 0x205,
    GET_EXPORT_OBJECT_INFO = 0x3d08,
    IMPORT_OBJECTS = 0x3d0c,
    GET_SURFACE_INFO = 0x410110,
    GPU_GET_INFO = 0x20800101,
    FB_GET_INFO = 0x20801303
};
/* Too large for an enumerator. */
#define GET_CONFIDENTIAL_CAPABILITIES UINT32_C(0xcb330101)

struct id_info {
    uint32_t gpu_id, flags, device_instance, subdevice_instance, sli_status, board_id, gpu_instance;
    int numa_node;
};
_Static_assert(sizeof(struct id_info) == 32, "NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS");

/* The layout up to branch 535. */
struct old_export_info {
    int fd;
    uint32_t device_instance;
    uint16_t objects;
    uint8_t metadata[64];
};
_Static_assert(sizeof(struct old_export_info) == 76, "GET_EXPORT_OBJECT_INFO up to 535");

struct export_info {
    int fd;
    uint32_t device_instance, mig_instance;
    uint16_t objects;
    uint8_t metadata[64];
};
_Static_assert(sizeof(struct export_info) == 80, "GET_EXPORT_OBJECT_INFO from 545");

struct import {
    int fd;
    uint32_t parent, handles[128];
    uint8_t kinds[128];
    uint16_t count, first;
};
_Static_assert(sizeof(struct import) == 652, "NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS");

struct entry {
    uint32_t index, data;
};

/* Also NV2080_CTRL_GPU_GET_INFO_PARAMS. */
struct info_list {
    uint32_t count;
    struct entry *entries;
};
_Static_assert(sizeof(struct info_list) == 16, "NV0041_CTRL_GET_SURFACE_INFO_PARAMS");

struct fb_info {
    uint32_t count;
    struct entry entries[]; /* as many as `fb_info_entries` says */
};

struct confidential_capabilities {
    uint8_t cpu, gpus, environment, enabled, developer_tools;
    uint8_t multi_gpu; /* from branch 550 */
};
_Static_assert(sizeof(struct confidential_capabilities) == 6, "SYSTEM_GET_CAPABILITIES from 550");

static rm_status get_id_info(struct id_info *info) {
    for (int gpu = 0; gpu < installed_gpus(); gpu++) {
        if (id_of_gpu(gpu) != info->gpu_id)
            continue;
        *info = (struct id_info){
            .gpu_id = id_of_gpu(gpu),
            .device_instance = instance_of_gpu(gpu),
            .gpu_instance = (uint32_t)gpu,
            .numa_node = -1,
        };
        return RM_OK;
    }
    return RM_INVALID_ARGUMENT;
}

static rm_status exported_memory(int fd, struct memory **memory) {
    const struct file *file = file_of(fd);
    if (!file || file->kind != FILE_EXPORT)
        return RM_INVALID_PARAMETER;
    *memory = file->memory;
    return RM_OK;
}

static rm_status get_export_info(void *parameters) {
    int fd = *(const int *)parameters;
    struct memory *memory;
    TRY(exported_memory(fd, &memory));
    uint32_t instance = instance_of_gpu(memory->gpu);
    if (rm_branch() < 545)
        *(struct old_export_info *)parameters = (struct old_export_info){fd, instance, 1, {0}};
    else
        *(struct export_info *)parameters = (struct export_info){fd, instance, UINT32_MAX, 1, {0}};
    return RM_OK;
}

/* An exported descriptor has one object. */
static rm_status import_objects(struct client *client, struct import *import) {
    enum { KIND_VIDEO = 1, KIND_SYSTEM = 2 };
    struct memory *memory;
    TRY(exported_memory(import->fd, &memory));
    REQUIRE(import->count <= LENGTH(import->handles), RM_INVALID_PARAMETER);
    REQUIRE(import->first + import->count <= 1, RM_OUT_OF_RANGE);
    if (import->count == 0)
        return RM_OK;
    TRY(object_import(client, import->parent, &import->handles[0], memory));
    import->kinds[0] = memory->in_system_memory ? KIND_SYSTEM : KIND_VIDEO;
    return RM_OK;
}

static rm_status get_surface_info(const struct memory *memory, const struct info_list *info) {
    enum { ATTRIBUTES = 1, SIZE_IN_4_KIB = 7, ADDRESS_SPACE = 9 };
    enum { COMPRESSED = 2 };
    enum { SPACE_SYSTEM = 1, SPACE_VIDEO = 2 };
    REQUIRE(info->count == 0 || info->entries, RM_INVALID_ARGUMENT);
    for (uint32_t i = 0; i < info->count; i++) {
        struct entry *entry = &info->entries[i];
        if (entry->index == ATTRIBUTES)
            entry->data = memory->compressed ? COMPRESSED : 0;
        else if (entry->index == SIZE_IN_4_KIB)
            entry->data = (uint32_t)(memory->size / (4 * KIB));
        else if (entry->index == ADDRESS_SPACE)
            entry->data = memory->in_system_memory ? SPACE_SYSTEM : SPACE_VIDEO;
        else
            return RM_INVALID_ARGUMENT;
    }
    return RM_OK;
}

static rm_status get_gpu_info(int gpu, const struct info_list *info) {
    enum { MIG_MODE = 0x2a, MIG_DISABLED = 2 };
    REQUIRE(info->count > 0 && info->entries, RM_INVALID_ARGUMENT);
    long mode = ((unsigned long)double_knob(KNOB_MIG_GPUS) >> gpu & 1) ? double_knob(KNOB_MIG) : 0;
    for (uint32_t i = 0; i < info->count; i++) {
        REQUIRE(info->entries[i].index == MIG_MODE, RM_INVALID_ARGUMENT);
        info->entries[i].data = mode ? (uint32_t)mode : MIG_DISABLED;
    }
    return RM_OK;
}

static size_t confidential_capabilities_size(void) {
    return rm_branch() >= 550 ? sizeof(struct confidential_capabilities)
                              : offsetof(struct confidential_capabilities, multi_gpu);
}

static rm_status get_confidential_capabilities(void *parameters) {
    struct confidential_capabilities reply = {.enabled = double_knob(KNOB_CONFIDENTIAL) != 0};
    memcpy(parameters, &reply, confidential_capabilities_size());
    return RM_OK;
}

static size_t fb_info_entries(void) {
    long branch = rm_branch();
    return branch >= 580 ? 128 : branch >= 560 ? 57 : branch >= 545 ? 55 : 54;
}

static rm_status get_fb_info(int gpu, struct fb_info *info) {
    enum { BAR1_KIB = 0x05, BAR1_FREE_KIB = 0x1d, BAR1_LARGEST_RUN_KIB = 0x1f };
    REQUIRE(info->count > 0 && info->count <= fb_info_entries(), RM_INVALID_ARGUMENT);
    struct aperture_figures figures = aperture_figures(gpu);
    for (uint32_t i = 0; i < info->count; i++) {
        struct entry *entry = &info->entries[i];
        if (entry->index == BAR1_KIB)
            entry->data = (uint32_t)(figures.total / KIB);
        else if (entry->index == BAR1_FREE_KIB)
            entry->data = (uint32_t)(figures.free / KIB);
        else if (entry->index == BAR1_LARGEST_RUN_KIB)
            entry->data = (uint32_t)(figures.largest_run / KIB);
        else
            return RM_INVALID_ARGUMENT;
    }
    return RM_OK;
}

static rm_status check(const struct control_call *call, const struct object *object,
                       enum object_kind kind, size_t size) {
    REQUIRE(object->kind == kind, RM_NOT_SUPPORTED);
    REQUIRE(call->parameters, RM_INVALID_ARGUMENT);
    return call->size == size ? RM_OK : RM_INVALID_STRUCT;
}

rm_status rm_control(const struct file *control, const struct control_call *call) {
    struct client *client;
    struct object *object;
    TRY(client_find(control, call->client, &client));
    TRY(object_find(client, call->object, &object));
    switch (call->command) {
    case GET_ID_INFO:
        TRY(check(call, object, OBJECT_CLIENT, sizeof(struct id_info)));
        return get_id_info(call->parameters);
    case GET_EXPORT_OBJECT_INFO:
        TRY(check(call, object, OBJECT_CLIENT,
                  rm_branch() < 545 ? sizeof(struct old_export_info) : sizeof(struct export_info)));
        return get_export_info(call->parameters);
    case IMPORT_OBJECTS:
        TRY(check(call, object, OBJECT_CLIENT, sizeof(struct import)));
        return import_objects(client, call->parameters);
    case GET_SURFACE_INFO:
        TRY(check(call, object, OBJECT_MEMORY, sizeof(struct info_list)));
        return get_surface_info(object->memory, call->parameters);
    case GPU_GET_INFO:
        TRY(check(call, object, OBJECT_SUBDEVICE, sizeof(struct info_list)));
        return get_gpu_info(object->gpu, call->parameters);
    case GET_CONFIDENTIAL_CAPABILITIES:
        TRY(check(call, object, OBJECT_CONFIDENTIAL, confidential_capabilities_size()));
        return get_confidential_capabilities(call->parameters);
    case FB_GET_INFO:
        TRY(check(call, object, OBJECT_SUBDEVICE,
                  sizeof(struct fb_info) + fb_info_entries() * sizeof(struct entry)));
        return get_fb_info(object->gpu, call->parameters);
    default:
        return RM_NOT_SUPPORTED;
    }
}
