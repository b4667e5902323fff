/* Clients and their objects: allocating, duplicating and freeing them. */
#include "rm.h"

#include <stdlib.h>

#define FIRST_CHOSEN_HANDLE UINT32_C(0xcaf00000)

enum {
    CLASS_CLIENT = 0x41,
    CLASS_DEVICE = 0x80,
    CLASS_SUBDEVICE = 0x2080,
    CLASS_CONFIDENTIAL = 0xcb33
};

struct client {
    uint32_t handle;
    const struct file *control;
    pid_t process;
    struct ranges objects; /* by handle, with the client itself as the root */
};

static struct ranges clients;

rm_status client_find(const struct file *control, uint32_t handle, struct client **client) {
    *client = ranges_find(&clients, handle);
    bool is_ours = *client && (*client)->control == control && (*client)->process == getpid();
    return is_ours ? RM_OK : RM_INVALID_CLIENT;
}

rm_status object_find(const struct client *client, uint32_t handle, struct object **object) {
    *object = ranges_find(&client->objects, handle);
    return *object ? RM_OK : RM_NOT_FOUND;
}

static void object_insert(struct client *client, struct object object) {
    struct object *added = double_new(sizeof *added);
    *added = object;
    ranges_insert(&client->objects, object.handle, 1, added);
    if (object.memory) {
        object.memory->holds++;
        double_add(COUNT_RM_OBJECTS, 1);
    }
}

static rm_status object_add(struct client *client, uint32_t *handle, struct object object) {
    REQUIRE(*handle != client->handle, RM_INVALID_HANDLE);
    REQUIRE(!ranges_find(&client->objects, *handle), RM_DUPLICATE_NAME);
    if (*handle == 0)
        *handle = (uint32_t)ranges_first_gap(&client->objects, FIRST_CHOSEN_HANDLE, 1, 1);
    object.handle = *handle;
    object_insert(client, object);
    return RM_OK;
}

static struct object *first_child(const struct client *client, const struct object *parent) {
    for (size_t i = 0; i < client->objects.length; i++) {
        struct object *object = client->objects.items[i].owner;
        if (object->parent == parent)
            return object;
    }
    return NULL;
}

static void object_free(struct client *client, struct object *object) {
    if (object->memory) {
        maps_remove_all(object);
        memory_drop_hold(object->memory);
        double_add(COUNT_RM_OBJECTS, -1);
    } else {
        struct object *child;
        while ((child = first_child(client, object)))
            object_free(client, child);
    }
    ranges_remove(&client->objects, object->handle);
    free(object);
}

static uint32_t client_create(const struct file *control) {
    static uint32_t last_handle = LIBCUDA_CLIENT;
    struct client *client = double_new(sizeof *client);
    *client = (struct client){.handle = ++last_handle, .control = control, .process = getpid()};
    object_insert(client, (struct object){.kind = OBJECT_CLIENT, .handle = client->handle});
    ranges_insert(&clients, client->handle, 1, client);
    double_add(COUNT_RM_CLIENTS, 1);
    return client->handle;
}

static void client_free(struct client *client) {
    object_free(client, ranges_find(&client->objects, client->handle));
    ranges_remove(&clients, client->handle);
    free(client->objects.items);
    free(client);
    double_add(COUNT_RM_CLIENTS, -1);
}

void clients_free_all(const struct file *control) {
    for (size_t i = clients.length; i-- > 0;) {
        struct client *client = clients.items[i].owner;
        if (client->control == control && client->process == getpid())
            client_free(client);
    }
}

/* The parameters of both classes begin with the instance, and may be left out. */
static uint32_t instance_asked(const struct alloc_call *call) {
    return call->parameters ? *(const uint32_t *)call->parameters : 0;
}

static rm_status alloc_device(struct client *client, const struct object *parent,
                              struct alloc_call *call) {
    REQUIRE(parent->kind == OBJECT_CLIENT, RM_INVALID_PARENT);
    for (int gpu = 0; gpu < installed_gpus(); gpu++) {
        if (instance_of_gpu(gpu) != instance_asked(call))
            continue;
        REQUIRE(node_is_open(gpu), RM_INSUFFICIENT_PERMISSIONS);
        struct object device = {.kind = OBJECT_DEVICE, .parent = parent, .gpu = gpu};
        return object_add(client, &call->object, device);
    }
    return RM_INVALID_CLASS;
}

static rm_status alloc_subdevice(struct client *client, const struct object *parent,
                                 struct alloc_call *call) {
    REQUIRE(parent->kind == OBJECT_DEVICE, RM_INVALID_PARENT);
    REQUIRE(instance_asked(call) == 0, RM_INVALID_CLASS);
    struct object subdevice = {.kind = OBJECT_SUBDEVICE, .parent = parent, .gpu = parent->gpu};
    return object_add(client, &call->object, subdevice);
}

static rm_status alloc_confidential(struct client *client, const struct object *parent,
                                    struct alloc_call *call) {
    REQUIRE(rm_branch() >= 535, RM_INVALID_CLASS);
    REQUIRE(parent->kind == OBJECT_CLIENT, RM_INVALID_PARENT);
    struct object confidential = {.kind = OBJECT_CONFIDENTIAL, .parent = parent};
    return object_add(client, &call->object, confidential);
}

rm_status rm_alloc(const struct file *control, struct alloc_call *call) {
    if (call->class_id == CLASS_CLIENT) {
        call->object = client_create(control);
        return RM_OK;
    }
    struct client *client;
    struct object *parent;
    TRY(client_find(control, call->client, &client));
    TRY(object_find(client, call->parent, &parent));
    if (call->class_id == CLASS_DEVICE)
        return alloc_device(client, parent, call);
    if (call->class_id == CLASS_SUBDEVICE)
        return alloc_subdevice(client, parent, call);
    if (call->class_id == CLASS_CONFIDENTIAL)
        return alloc_confidential(client, parent, call);
    return RM_INVALID_CLASS;
}

rm_status rm_free(const struct file *control, const struct free_call *call) {
    struct client *client;
    struct object *object;
    TRY(client_find(control, call->client, &client));
    TRY(object_find(client, call->object, &object));
    if (object->kind == OBJECT_CLIENT)
        client_free(client);
    else
        object_free(client, object);
    return RM_OK;
}

/* A copy of a memory object needs the same kind of parent as the original has. */
static rm_status copy_memory(struct client *client, uint32_t parent_handle, uint32_t *handle,
                             struct memory *memory, enum object_kind parent_kind) {
    struct object *parent;
    TRY(object_find(client, parent_handle, &parent));
    REQUIRE(parent->kind == parent_kind, RM_INVALID_PARENT);
    struct object copy = {
        .kind = OBJECT_MEMORY, .parent = parent, .gpu = memory->gpu, .memory = memory};
    return object_add(client, handle, copy);
}

rm_status object_import(struct client *client, uint32_t parent, uint32_t *handle,
                        struct memory *memory) {
    bool subdevice = double_knob(KNOB_RM_SUBDEVICE_PARENT);
    return copy_memory(client, parent, handle, memory,
                       subdevice ? OBJECT_SUBDEVICE : OBJECT_DEVICE);
}

rm_status rm_dup(const struct file *control, struct dup_call *call) {
    struct client *client;
    TRY(client_find(control, call->client, &client));
    if (call->source_client == LIBCUDA_CLIENT) {
        struct memory *memory = libcuda_object_memory(call->source_object);
        if (!memory)
            return RM_NOT_FOUND;
        REQUIRE(!is_forked_after_init(), RM_INSUFFICIENT_PERMISSIONS);
        return object_import(client, call->parent, &call->object, memory);
    }
    const struct client *owner = ranges_find(&clients, call->source_client);
    if (!owner)
        return RM_INVALID_CLIENT;
    struct object *source;
    TRY(object_find(owner, call->source_object, &source));
    REQUIRE(source->kind == OBJECT_MEMORY, RM_INVALID_ARGUMENT);
    REQUIRE(owner->process == getpid(), RM_INSUFFICIENT_PERMISSIONS);
    return copy_memory(client, call->parent, &call->object, source->memory, source->parent->kind);
}
