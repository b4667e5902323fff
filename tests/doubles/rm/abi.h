/* The ioctls and statuses of RM. The parameters of control calls are in controls.c. */
#ifndef RM_ABI_H
#define RM_ABI_H

#include <stdint.h>

/* RM leaves these in the parameters of an ioctl that has itself succeeded. */
typedef int rm_status;
enum {
    RM_OK = 0,
    RM_DUPLICATE_NAME = 0x19,
    RM_INSUFFICIENT_PERMISSIONS = 0x1b,
    RM_INVALID_ARGUMENT = 0x1f,
    RM_INVALID_BASE = 0x20,
    RM_INVALID_CLASS = 0x22,
    RM_INVALID_CLIENT = 0x23,
    RM_INVALID_FLAGS = 0x29,
    RM_INVALID_LIMIT = 0x2e,
    RM_INVALID_HANDLE = 0x33,
    RM_INVALID_PARENT = 0x36,
    RM_INVALID_STRUCT = 0x3a,
    RM_INVALID_PARAMETER = 0x3b,
    RM_INVALID_STATE = 0x40,
    RM_NO_MEMORY = 0x51,
    RM_NOT_SUPPORTED = 0x56,
    RM_NOT_FOUND = 0x57,
    RM_OUT_OF_RANGE = 0x5b,
    RM_IN_USE = 0x63
};

#define ESCAPE_TYPE 'F'
enum {
    ESCAPE_FREE = 0x29,
    ESCAPE_CONTROL = 0x2a,
    ESCAPE_ALLOC = 0x2b,
    ESCAPE_DUP = 0x34,
    ESCAPE_MAP = 0x4e,
    ESCAPE_UNMAP = 0x4f,
    ESCAPE_CARD_INFO = 0xc8,
    ESCAPE_VERSION = 0xd2
};

struct version_call {
    uint32_t command, reply;
    char text[64];
};
_Static_assert(sizeof(struct version_call) == 72, "nv_ioctl_rm_api_version_t");

struct card {
    uint8_t valid;
    uint32_t domain;
    uint8_t bus, slot, function;
    uint16_t vendor_id, device_id;
    uint32_t gpu_id;
    uint16_t interrupt_line;
    uint64_t bar0_address, bar0_size, bar1_address, bar1_size;
    uint32_t minor;
    char name[10];
};
_Static_assert(sizeof(struct card) == 72, "nv_ioctl_card_info_t");

struct alloc_call {
    uint32_t client, parent, object, class_id;
    const void *parameters;
    rm_status old_status; /* up to branch 530; later it is a size that RM does not read */
    rm_status status;
};
_Static_assert(sizeof(struct alloc_call) == 32, "NVOS21_PARAMETERS");

struct free_call {
    uint32_t client, parent, object;
    rm_status status;
};
_Static_assert(sizeof(struct free_call) == 16, "NVOS00_PARAMETERS");

struct control_call {
    uint32_t client, object, command, flags;
    void *parameters;
    uint32_t size;
    rm_status status;
};
_Static_assert(sizeof(struct control_call) == 32, "NVOS54_PARAMETERS");

struct dup_call {
    uint32_t client, parent, object, source_client, source_object, flags;
    rm_status status;
};
_Static_assert(sizeof(struct dup_call) == 28, "NVOS55_PARAMETERS");

struct map_call {
    uint32_t client, device, memory;
    uint64_t offset, length, token;
    rm_status status;
    uint32_t flags;
    int fd;
};
_Static_assert(sizeof(struct map_call) == 56, "nv_ioctl_nvos33_parameters_with_fd");

struct unmap_call {
    uint32_t client, device, memory;
    uint64_t token;
    rm_status status;
    uint32_t flags;
};
_Static_assert(sizeof(struct unmap_call) == 32, "NVOS34_PARAMETERS");

#endif
