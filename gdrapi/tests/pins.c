// What can be pinned, the budget, and the life of a mapping.
#include "mapping.h"

static void check_memory(gdr_t g, CUdeviceptr device, size_t size) {
    struct mapping m = pin_and_map(g, device, size);
    check_mapping(&m);
    unmap_and_unpin(&m);
}

static CUdeviceptr page_above(CUdeviceptr address) {
    return (address + GPU_PAGE_OFFSET) & GPU_PAGE_MASK;
}

// Maps 2 MiB of new cuMemCreate memory at a reserved address.
static void map_segment(CUdeviceptr at, int handle_type) {
    const CUmemLocation gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes = handle_type,
                                            .location = gpu};
    const CUmemAccessDesc access = {gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    OK(cuMemCreate(&handle, 2 * MIB, &properties, 0));
    OK(cuMemMap(at, 2 * MIB, 0, handle, 0));
    OK(cuMemRelease(handle));
    OK(cuMemSetAccess(at, 2 * MIB, &access, 1));
}

// Reserves 8 MiB, and maps a separate 2 MiB in each of its first `segments`.
static CUdeviceptr create_segments(size_t segments, int handle_type) {
    use_gpu(0);
    CUdeviceptr start;
    OK(cuMemAddressReserve(&start, 8 * MIB, 0, 0, 0));
    for (size_t i = 0; i < segments; i++)
        map_segment(start + i * 2 * MIB, handle_type);
    return start;
}

CASE(plain_memory_maps) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(6 * MIB);
    check_memory(g, device, 6 * MIB);
    check_memory(g, device + 3 * PAGE, PAGE);
    check_memory(g, device + 2 * MIB - PAGE, 2 * PAGE + 100);
    close_cleanly(g);
}

CASE(pool_memory_maps) {
    gdr_t g = open_connection();
    use_gpu(0);
    CUdeviceptr small, large;
    OK(cuMemAllocAsync(&small, 2 * PAGE + 1000, NULL));
    OK(cuMemAllocAsync(&large, 40 * MIB, NULL)); // more than one of the pool's 32 MiB objects
    OK(cuCtxSynchronize());
    check_memory(g, page_above(large), 40 * MIB - PAGE);
    check_memory(g, page_above(small), PAGE);
    close_cleanly(g);
}

CASE(exportable_segments_map) {
    gdr_t g = open_connection();
    CUdeviceptr device = create_segments(3, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    check_memory(g, device + PAGE, 6 * MIB - PAGE);
    close_cleanly(g);
}

CASE(segments_with_no_handle_type_map) {
    gdr_t g = open_connection();
    check_memory(g, create_segments(3, CU_MEM_HANDLE_TYPE_NONE) + PAGE, 6 * MIB - PAGE);
    close_cleanly(g);
}

// UCX rounds each allocation out to pages, which then take in its neighbours and the gaps.
CASE(pages_may_hold_neighbours_and_gaps) {
    enum { COUNT = 12, SIZE = 20000 };
    gdr_t g = open_connection();
    use_gpu(0);
    CUdeviceptr blocks[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        OK(cuMemAlloc(&blocks[i], SIZE));
    for (size_t i = 0; i < COUNT; i += 3) // among them the first, so that a page starts with a gap
        OK(cuMemFree(blocks[i]));

    for (size_t i = 0; i < COUNT; i++) {
        if (i % 3 == 0)
            continue;
        CUdeviceptr first = blocks[i] & GPU_PAGE_MASK;
        struct mapping m = pin_and_map(g, first, page_above(blocks[i] + SIZE) - first);
        uint8_t host[SIZE];
        fill(host, SIZE, i);
        OK(gdr_copy_to_mapping(m.handle, m.bytes + (blocks[i] - first), host, SIZE));
    }
    for (size_t i = 0; i < COUNT; i++)
        if (i % 3 != 0)
            EQUAL(wrong_device_bytes(blocks[i], SIZE, i), 0);
    close_cleanly(g);
}

CASE(overlapping_pins_are_independent) {
    struct mapping first = new_mapping(open_connection(), 4 * PAGE);
    struct mapping same = pin_and_map(first.g, first.device, 4 * PAGE);
    struct mapping later = pin_and_map(first.g, first.device + 2 * PAGE, 4 * PAGE);
    check_mapping(&first);
    unmap_and_unpin(&first);
    check_mapping(&same);
    unmap_and_unpin(&same);
    check_mapping(&later);
    close_cleanly(later.g);
}

// The default budget of an RTX A4000 holds two of these if each is charged.
CASE(pins_of_the_same_memory_are_charged_once) {
    gdr_t connections[] = {open_with_budget("188M"), open_connection()};
    CUdeviceptr device = device_alloc(64 * MIB);
    struct mapping mappings[4];
    for (size_t i = 0; i < LENGTH(mappings); i++)
        mappings[i] = pin_and_map(connections[i % 2], device, 64 * MIB);
    COUNTER_IS("rm_mapped_bytes", 64 * MIB);
    for (size_t i = 0; i < LENGTH(mappings); i++) {
        mappings[i].bytes[i * 20 * MIB] = 7;
        uint8_t *landed = read_device(device + i * 20 * MIB, 1);
        EQUAL(*landed, 7);
        free(landed);
        unmap_and_unpin(&mappings[i]);
    }
    CHECK(load_faults(mappings[0].bytes) && load_faults(mappings[3].bytes));
    OK(gdr_close(connections[1]));
    close_cleanly(connections[0]);
}

// `device` has 6 MiB, which is all of the budget.
static void check_partial_overlaps(gdr_t g, CUdeviceptr device) {
    struct mapping late = pin_and_map(g, device + 2 * MIB + PAGE, 4 * MIB - PAGE);
    struct mapping early = pin_and_map(g, device, 4 * MIB);
    struct mapping whole = pin_and_map(g, device, 6 * MIB);
    check_mapping(&late);
    unmap_and_unpin(&late);
    check_mapping(&whole);
    unmap_and_unpin(&whole);
    check_mapping(&early);
    unmap_and_unpin(&early);
    COUNTER_IS("rm_mapped_bytes", 0);
}

CASE(pins_that_overlap_in_part_are_charged_once) {
    gdr_t g = open_with_budget("6M");
    check_partial_overlaps(g, device_alloc(6 * MIB));
    check_partial_overlaps(g, create_segments(3, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    check_partial_overlaps(g, create_segments(3, CU_MEM_HANDLE_TYPE_NONE));
    close_cleanly(g);
}

CASE(neighbours_in_one_page_are_charged_once) {
    gdr_t g = open_connection();
    use_gpu(0);
    CUdeviceptr first, second;
    OK(cuMemAlloc(&first, 1000));
    OK(cuMemAlloc(&second, 1000));
    EQUAL(first & GPU_PAGE_MASK, second & GPU_PAGE_MASK);
    struct mapping of_first = pin_and_map(g, first & GPU_PAGE_MASK, PAGE);
    OK(cuMemFree(first));
    EQUAL(pin_and_map(g, second & GPU_PAGE_MASK, PAGE).bytes, of_first.bytes);
    COUNTER_IS("rm_mapped_bytes", PAGE);
}

CASE(a_small_pin_keeps_little_of_a_large_one_that_it_overlapped) {
    struct mapping large = new_mapping(open_with_budget("64M"), 64 * MIB);
    struct mapping small = pin_and_map(large.g, large.device + 9 * MIB, PAGE);
    unmap_and_unpin(&large);
    new_mapping(large.g, 60 * MIB);
    check_mapping(&small);
}

CASE(a_pin_shares_nothing_with_the_memory_that_was_at_its_address) {
    gdr_t g = open_connection();
    for (int type = 0; type <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR; type++) {
        CUdeviceptr device = create_segments(2, type);
        fill_device(device, 4 * MIB, 9);
        struct mapping both = pin_and_map(g, device, 4 * MIB);
        struct mapping second = pin_and_map(g, device + 2 * MIB, PAGE);
        unmap_and_unpin(&both); // its slot stays, under the other pin
        OK(cuMemUnmap(device, 2 * MIB));
        map_segment(device, type);
        struct mapping fresh = pin_and_map(g, device, 2 * MIB);
        check_mapping(&fresh);
        EQUAL(wrong_bytes(second.bytes, 100, 2 * MIB + 9), 0);
    }
    close_cleanly(g);
}

static CUcontext current_context(void) {
    CUcontext context;
    OK(cuCtxGetCurrent(&context));
    return context;
}

static void write_own_page(size_t index, void *shared) {
    const struct mapping *whole = shared;
    uint8_t *host = new_pattern(PAGE, index * PAGE);
    for (int round = 0; round < 20; round++) {
        struct mapping m = pin_and_map(whole->g, whole->device + index * PAGE, PAGE);
        CHECK(!current_context());
        OK(gdr_copy_to_mapping(m.handle, m.bytes, host, PAGE));
        unmap_and_unpin(&m);
        CHECK(!current_context());
    }
    free(host);
}

CASE(threads_with_no_context_pin_at_once) {
    struct mapping whole = {.g = open_connection(), .device = device_alloc(8 * PAGE)};
    on_threads(8, write_own_page, &whole);
    EQUAL(wrong_device_bytes(whole.device, 8 * PAGE, 0), 0);
    close_cleanly(whole.g);
}

CASE(one_connection_serves_every_gpu) {
    if (on_doubles())
        set_knob("gpus", 3);
    gdr_t g = open_with_budget("4M");
    CUcontext first = use_gpu(0);
    int count;
    OK(cuDeviceGetCount(&count));
    if (count < 2)
        skip("it needs two GPUs");
    CUdeviceptr near = device_alloc(4 * MIB);
    use_gpu(count - 1);
    CUdeviceptr far = device_alloc(4 * MIB);

    OK(cuCtxSetCurrent(first));
    struct mapping on_last = pin_and_map(g, far, 4 * MIB);
    CHECK(current_context() == first);
    struct mapping on_first = pin_and_map(g, near, 4 * MIB); // each GPU has the whole budget
    check_mapping(&on_first);
    use_gpu(count - 1);
    check_mapping(&on_last);
    COUNTER_IS("total_retains.1", 0);
    close_cleanly(g);
}

CASE(only_device_memory_pins) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(4 * MIB), freed = device_alloc(4 * MIB), managed;
    void *locked, *pageable = aligned_alloc(PAGE, PAGE);
    OK(cuMemAllocManaged(&managed, 4 * MIB, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemHostAlloc(&locked, 4 * MIB, 0));
    check_memory(g, freed, PAGE);
    OK(cuMemFree(freed));
    EQUAL(try_pin(g, freed, PAGE), EINVAL);
    EQUAL(try_pin(g, 0, PAGE), EINVAL);
    EQUAL(try_pin(g, (uintptr_t)pageable, PAGE), EINVAL);
    EQUAL(try_pin(g, page_above((uintptr_t)locked), PAGE), EINVAL);
    EQUAL(try_pin(g, page_above(managed), PAGE), EINVAL);
    EQUAL(try_pin(g, device, 0), EINVAL);
    free(pageable);
    close_cleanly(g);
}

CASE(nothing_pins_before_cuda_is_initialised) {
    gdr_t g = open_connection();
    EQUAL(try_pin(g, 1 * GIB, PAGE), EINVAL);
    check_memory(g, device_alloc(PAGE), PAGE);
}

CASE(a_range_past_the_memory_is_refused) {
    gdr_t g = open_connection();
    CUdeviceptr segment = create_segments(1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CUdeviceptr plain = device_alloc(4 * MIB);
    EQUAL(try_pin(g, segment, 2 * MIB + 1), EINVAL);
    EQUAL(try_pin(g, segment + 2 * MIB, PAGE), EINVAL);
    if (on_doubles()) // on a real GPU, memory of CUDA's own may follow
        EQUAL(try_pin(g, plain, 4 * MIB + 1), EINVAL);
    EQUAL(try_pin(g, plain, 1024 * GIB), EINVAL);
    EQUAL(try_pin(g, plain, SIZE_MAX), EINVAL);
    EQUAL(try_pin(g, plain, SIZE_MAX - plain), EINVAL);
    EQUAL(try_pin(g, UINT64_MAX, 1), EINVAL);
    close_cleanly(g);
}

CASE(unknown_pin_flags_are_refused_and_tokens_ignored) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(PAGE);
    gdr_mh_t handle;
    EQUAL(gdr_pin_buffer_v2(g, device, PAGE, 1u << 31, &handle), EINVAL);
    OK(gdr_pin_buffer_v2(g, device, PAGE, GDR_PIN_FLAG_DEFAULT, &handle));
    check_mapping(&(struct mapping){g, handle, device, map(g, handle, PAGE), PAGE});
    OK(gdr_pin_buffer(g, device, PAGE, 0x123456789, 77, &handle));
    check_mapping(&(struct mapping){g, handle, device, map(g, handle, PAGE), PAGE});
}

CASE(an_unaligned_pin_does_not_map) {
    gdr_t g = open_connection();
    gdr_mh_t handle = pin(g, device_alloc(MIB) + 4096, PAGE);
    void *bytes;
    EQUAL(gdr_map(g, handle, &bytes, PAGE), EINVAL);
    OK(gdr_unpin_buffer(g, handle));
    close_cleanly(g);
}

CASE(pins_may_take_exactly_the_budget) {
    gdr_t g = open_with_budget("8M"), other = open_connection();
    CUdeviceptr device = device_alloc(16 * MIB);
    EQUAL(try_pin(g, device, 8 * MIB + 1), ENOMEM);
    check_memory(g, device, 8 * MIB);

    gdr_mh_t first = pin(g, device, 6 * MIB);
    pin(g, device + 6 * MIB, 2 * MIB);
    EQUAL(try_pin(g, device + 8 * MIB, 1), ENOMEM);
    EQUAL(try_pin(other, device + 8 * MIB, 1), ENOMEM);
    OK(gdr_unpin_buffer(g, first));
    check_memory(other, device + 8 * MIB, 6 * MIB);
    COUNTER_IS("rm_peak_mapped_bytes", 8 * MIB);
    OK(gdr_close(other));
    close_cleanly(g);
}

CASE(the_default_budget_of_a_small_bar1_is_188_mib) {
    set_knob("bar1_bytes", 256 * MIB);
    gdr_t g = open_connection();
    use_gpu(0);
    CUdeviceptr device;
    OK(cuMemAlloc(&device, 256 * MIB));
    EQUAL(try_pin(g, device, 188 * MIB + 1), ENOMEM);
    struct mapping m = pin_and_map(g, device, 188 * MIB);
    EQUAL(resident_bytes(m.bytes, m.size), m.size);
    EQUAL(try_pin(g, device + 188 * MIB, 1), ENOMEM);
    close_cleanly(g);
}

CASE(a_bar1_that_others_have_filled_gives_enomem) {
    set_knob("tenant_bytes", 0);
    gdr_t g = open_with_budget("64M");
    struct mapping m = new_mapping(g, MIB);
    CUdeviceptr device = device_alloc(32 * MIB);
    set_knob("tenant_bytes", 240 * MIB);
    EQUAL(try_pin(g, device, 32 * MIB), ENOMEM);
    check_mapping(&m);
    close_cleanly(g);
}

CASE(a_pin_succeeds_once_others_have_given_bar1_back) {
    set_knob("tenant_bytes", 0);
    gdr_t g = open_with_budget("64M");
    new_mapping(g, MIB);
    CUdeviceptr device = device_alloc(32 * MIB);
    set_knob("tenant_bytes", 240 * MIB);
    EQUAL(try_pin(g, device, 32 * MIB), ENOMEM);
    set_knob("tenant_bytes", 0);
    pin(g, device, 32 * MIB);
    close_cleanly(g);
}

CASE(unmap_gives_the_space_back_and_map_takes_it_again) {
    struct mapping m = new_mapping(open_with_budget("4M"), 4 * MIB);
    CUdeviceptr other = device_alloc(4 * MIB);
    OK(gdr_unmap(m.g, m.handle, m.bytes, m.size));
    COUNTER_IS("rm_mapped_bytes", 0);
    gdr_mh_t in_the_way = pin(m.g, other, 4 * MIB);
    void *bytes;
    EQUAL(gdr_map(m.g, m.handle, &bytes, m.size), ENOMEM);
    OK(gdr_unpin_buffer(m.g, in_the_way));
    m.bytes = map(m.g, m.handle, m.size);
    check_mapping(&m);
    EQUAL(try_pin(m.g, other, PAGE), ENOMEM);
    close_cleanly(m.g);
}

CASE(bad_maps_and_unmaps_are_refused) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(MIB);
    gdr_mh_t handle = pin(g, device, 2 * PAGE);
    void *bytes = NULL;
    EQUAL(gdr_unmap(g, handle, bytes, PAGE), EINVAL);
    EQUAL(gdr_map(g, handle, &bytes, 0), EINVAL);
    EQUAL(gdr_map(g, handle, &bytes, 2 * PAGE + 1), EINVAL);
    EQUAL(gdr_map(g, handle, &bytes, SIZE_MAX), EINVAL);
    EQUAL(gdr_map_v2(g, handle, &bytes, PAGE, 4), EINVAL);
    EQUAL(gdr_map_v2(g, handle, &bytes, PAGE, -1), EINVAL);

    struct mapping shorter = {g, handle, device, map(g, handle, 100), 100};
    EQUAL(gdr_map(g, handle, &bytes, PAGE), EAGAIN);
    check_mapping(&shorter);
    OK(gdr_unmap(g, handle, shorter.bytes, shorter.size));
    EQUAL(gdr_unmap(g, handle, shorter.bytes, shorter.size), EINVAL);
}

CASE(only_the_platforms_cache_type_can_be_required) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    gdr_info_t info;
    OK(gdr_get_info(m.g, m.handle, &info));
    OK(gdr_unmap(m.g, m.handle, m.bytes, PAGE));
    for (int flag = GDR_MAP_FLAG_DEFAULT; flag <= GDR_MAP_FLAG_REQ_DEVICE_MAPPING; flag++) {
        bool possible = flag == GDR_MAP_FLAG_DEFAULT || flag == (int)info.mapping_type;
        void *bytes = NULL;
        EQUAL(gdr_map_v2(m.g, m.handle, &bytes, PAGE, flag), possible ? 0 : EOPNOTSUPP);
        EQUAL(gdr_unmap(m.g, m.handle, bytes, PAGE), possible ? 0 : EINVAL);
    }
}

CASE(unmap_trusts_the_handle) {
    gdr_t g = open_connection();
    struct mapping a = new_mapping(g, PAGE), b = new_mapping(g, PAGE), c = new_mapping(g, PAGE);
    OK(gdr_unmap(g, a.handle, b.bytes, PAGE));
    CHECK(load_faults(a.bytes));
    OK(gdr_unmap(g, c.handle, NULL, 0));
    CHECK(load_faults(c.bytes));
    check_mapping(&b);
}

CASE(unpin_and_close_undo_what_is_left) {
    gdr_t g = open_with_budget("8M"), other = open_connection();
    struct mapping a = new_mapping(g, 2 * MIB), b = new_mapping(g, 2 * MIB);
    struct mapping kept = new_mapping(other, 2 * MIB);
    pin(g, device_alloc(2 * MIB), 2 * MIB);
    CHECK(!load_faults(a.bytes) && !load_faults(b.bytes));
    OK(gdr_unpin_buffer(g, a.handle));
    CHECK(load_faults(a.bytes) && load_faults(a.bytes + a.size - 1));
    OK(gdr_close(g));
    CHECK(load_faults(b.bytes) && load_faults(b.bytes + b.size - 1));
    COUNTER_IS("rm_mapped_bytes", 2 * MIB);
    check_mapping(&kept);
    check_memory(other, device_alloc(6 * MIB), 6 * MIB);
    close_cleanly(other);
}

// Frees the mapping's memory, and checks that it is still there and apart from its successor.
static void check_outlives_free(struct mapping m) {
    fill_device(m.device, m.size, 5);
    // The library keeps some scratch memory of its own from the first pin on.
    const size_t scratch = on_doubles() ? (size_t)counter("device_bytes") - m.size : 0;
    CHECK(scratch <= 2 * MIB);
    OK(cuMemFree(m.device));
    COUNTER_IS("device_bytes", scratch + m.size);
    CUdeviceptr successor = device_alloc(m.size); // as a rule at the same address
    struct mapping fresh = pin_and_map(m.g, successor, PAGE);
    check_mapping(&fresh);
    fill_device(successor, m.size, 6);

    uint8_t *host = new_pattern(m.size, 0);
    OK(gdr_copy_from_mapping(m.handle, host, m.bytes, m.size));
    EQUAL(wrong_bytes(host, m.size, 5), 0);
    OK(gdr_copy_to_mapping(m.handle, m.bytes + 1, host, m.size - 1));
    EQUAL(m.bytes[1], byte_at(0, 5));
    EQUAL(wrong_device_bytes(successor, m.size, 6), 0);
    int flag = -1;
    OK(gdr_get_callback_flag(m.g, m.handle, &flag));
    EQUAL(flag, 0);

    unmap_and_unpin(&m);
    COUNTER_IS("device_bytes", scratch + m.size);
    unmap_and_unpin(&fresh);
    OK(cuMemFree(successor));
    COUNTER_IS("device_bytes", scratch);
    free(host);
}

CASE(a_mapping_outlives_free) {
    check_outlives_free(new_mapping(open_connection(), 4 * MIB));
}

CASE(a_sliding_mapping_outlives_free) {
    check_outlives_free(new_mapping(open_sliding("8M"), 16 * MIB));
}

CASE(a_pin_maps_after_free) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(4 * MIB);
    fill_device(device, 4 * MIB, 7);
    gdr_mh_t handle = pin(g, device, 4 * MIB);
    OK(cuMemFree(device));
    device_alloc(4 * MIB);
    for (int round = 0; round < 2; round++) {
        uint8_t *bytes = map(g, handle, 4 * MIB);
        EQUAL(wrong_bytes(bytes, 100, 7), 0);
        OK(gdr_unmap(g, handle, bytes, 4 * MIB));
    }
    close_cleanly(g);
}
