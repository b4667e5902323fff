/* The entry of every ioctl: its size, injected failures and its status. The two ioctls that need no
 * client are here too. */
#include "rm.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define NVIDIA_VENDOR 0x10de
#define RTX_A4000 0x24b0

/* Only the query is modelled. A comparison always fails, as it does for another version. */
static int version(struct version_call *call) {
    TRY(double_call("rm_version", EIO));
    REQUIRE(call->command == '2', EINVAL);
    call->reply = 1;
    if (rm_branch() > 525)
        snprintf(call->text, sizeof call->text, "%ld.54.03", rm_branch());
    return 0;
}

/* The list is in reverse, so that a place in it is not a CUDA ordinal. */
static int card_info(struct card *cards, size_t count) {
    TRY(double_call("rm_card_info", EIO));
    int gpus = installed_gpus();
    REQUIRE(count >= (size_t)gpus, EINVAL);
    memset(cards, 0, count * sizeof *cards);
    for (int gpu = 0; gpu < gpus; gpu++) {
        struct card *card = &cards[gpus - 1 - gpu];
        card->valid = 1;
        card->bus = (uint8_t)(FIRST_PCI_BUS + gpu);
        card->vendor_id = NVIDIA_VENDOR;
        card->device_id = RTX_A4000;
        card->gpu_id = id_of_gpu(gpu);
        card->bar1_address = aperture_address(gpu);
        card->bar1_size = aperture_figures(gpu).total;
        card->minor = minor_of_gpu(gpu);
    }
    return 0;
}

/* The status of a call: an injected failure, or else the result of the function of that name. */
#define STATUS_OF(function, call)                                                                  \
    ((injected = double_call(#function, RM_INVALID_STATE)) ? injected : function(file, call))

/* Handles an ioctl whose parameters have a fixed size and a `status`. */
#define HANDLE(function, type)                                                                     \
    do {                                                                                           \
        REQUIRE(size == sizeof(type), EINVAL);                                                     \
        ((type *)parameters)->status = STATUS_OF(function, parameters);                            \
    } while (0)

int escape(const struct file *file, unsigned number, size_t size, void *parameters) {
    REQUIRE(parameters, EFAULT);
    REQUIRE(file->kind == FILE_CONTROL, EINVAL);
    rm_status injected;
    switch (number) {
    case ESCAPE_VERSION:
        return size == sizeof(struct version_call) ? version(parameters) : EINVAL;
    case ESCAPE_CARD_INFO:
        return card_info(parameters, size / sizeof(struct card));
    case ESCAPE_ALLOC: {
        struct alloc_call *call = parameters;
        REQUIRE(size == sizeof *call, EINVAL);
        *(rm_branch() <= 530 ? &call->old_status : &call->status) = STATUS_OF(rm_alloc, call);
        return 0;
    }
    case ESCAPE_FREE:
        HANDLE(rm_free, struct free_call);
        return 0;
    case ESCAPE_CONTROL:
        HANDLE(rm_control, struct control_call);
        return 0;
    case ESCAPE_DUP:
        HANDLE(rm_dup, struct dup_call);
        return 0;
    case ESCAPE_MAP:
        HANDLE(rm_map, struct map_call);
        return 0;
    case ESCAPE_UNMAP:
        HANDLE(rm_unmap, struct unmap_call);
        return 0;
    default:
        return EINVAL;
    }
}
