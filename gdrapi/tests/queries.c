// Opening, versions, attributes, pin descriptions and logging.
#include "mapping.h"

// The symbol that programs built before 2.4 call.
int get_info_v1(gdr_t g, gdr_mh_t handle, void *info) __asm__("gdr_get_info");

static int attribute(gdr_t g, gdr_attr_t which) {
    int value = -1;
    OK(gdr_get_attribute(g, which, &value));
    return value;
}

// NCCL sets GDR_PIN_FLAG_FORCE_PCIE from version 2.5 on, and stops if that pin fails.
static void check_version(int wanted) {
    int major = 0, minor = 0;
    gdr_runtime_get_version(&major, &minor);
    EQUAL(major << MAJOR_VERSION_SHIFT | minor, wanted);
    gdr_t g = open_connection();
    major = minor = 0;
    OK(gdr_driver_get_version(g, &major, &minor));
    EQUAL(major << MAJOR_VERSION_SHIFT | minor, wanted);

    const bool can_force_pcie = wanted >= 0x20005;
    EQUAL(attribute(g, GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE), can_force_pcie);
    CUdeviceptr device = device_alloc(PAGE);
    gdr_mh_t handle;
    EQUAL(gdr_pin_buffer_v2(g, device, PAGE, GDR_PIN_FLAG_FORCE_PCIE, &handle),
          can_force_pcie ? 0 : EINVAL);
    if (!can_force_pcie)
        handle = pin(g, device, PAGE);
    check_mapping(&(struct mapping){g, handle, device, map(g, handle, PAGE), PAGE});
}

CASE(over_pcie_the_version_is_2_6_and_pcie_can_be_forced) {
#ifdef __aarch64__
    skip("an Arm CPU may have a coherent link to its GPUs");
#endif
    check_version(GDR_API_VERSION);
}

CASE(over_a_coherent_link_the_version_is_2_4) {
    set_knob("bar1_bytes", 0);
    check_version(0x20004);
}

CASE(mappings_are_persistent_and_use_no_dma_buf) {
    gdr_t g = open_connection();
    EQUAL(attribute(g, GDR_ATTR_USE_PERSISTENT_MAPPING), 1);
    EQUAL(attribute(g, GDR_ATTR_USING_DMA_BUF_MMAP), 0);
    int value;
    EQUAL(gdr_get_attribute(g, 0, &value), EINVAL);
    EQUAL(gdr_get_attribute(g, GDR_ATTR_MAX, &value), EINVAL);
    EQUAL(gdr_get_attribute(g, -1, &value), EINVAL);
}

CASE(each_mapping_type_has_its_own_name) {
    const char *names[GDR_MAPPING_TYPE_MAX] = {NULL};
    for (int type = 0; type < GDR_MAPPING_TYPE_MAX; type++) {
        OK(gdr_get_mapping_type_string(type, &names[type]));
        CHECK(names[type] && *names[type]);
        for (int other = 0; other < type; other++)
            CHECK(strcmp(names[type], names[other]) != 0);
    }
    EQUAL(gdr_get_mapping_type_string(GDR_MAPPING_TYPE_MAX, names), EINVAL);
}

CASE(info_describes_whole_pages) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(MIB);
    gdr_info_t info;
    OK(gdr_get_info(g, pin(g, device + 2 * PAGE - 1, 2), &info));
    EQUAL(info.va, device + PAGE);
    EQUAL(info.mapped_size, 2 * PAGE);
    EQUAL(info.page_size, 65536);
    OK(gdr_get_info(g, pin(g, device + 5 * PAGE, 1), &info));
    EQUAL(info.va, device + 5 * PAGE);
    EQUAL(info.mapped_size, PAGE);
}

static void check_is_mapped(gdr_t g, gdr_mh_t handle, bool mapped) {
    gdr_info_t info;
    memset(&info, mapped ? 0 : 0xff, sizeof info);
    OK(gdr_get_info(g, handle, &info));
    EQUAL(info.mapped, mapped);
    EQUAL(info.mapping_type != GDR_MAPPING_TYPE_NONE, mapped);
    EQUAL(info.wc_mapping, info.mapping_type == GDR_MAPPING_TYPE_WC);
#ifdef __x86_64__
    EQUAL(info.wc_mapping, mapped);
#endif
}

CASE(info_follows_map_and_unmap) {
    gdr_t g = open_connection();
    gdr_mh_t handle = pin(g, device_alloc(PAGE), PAGE);
    check_is_mapped(g, handle, false);
    uint8_t *bytes = map(g, handle, PAGE);
    check_is_mapped(g, handle, true);
    OK(gdr_unmap(g, handle, bytes, PAGE));
    check_is_mapped(g, handle, false);
}

CASE(info_fills_40_or_48_bytes) {
    struct mapping m = new_mapping(open_connection(), 3 * PAGE);
    union {
        gdr_info_v2_t info;
        uint8_t bytes[64];
    } v1, v2;
    fill(v1.bytes, sizeof v1.bytes, 0);
    fill(v2.bytes, sizeof v2.bytes, 0);
    OK(get_info_v1(m.g, m.handle, &v1));
    OK(gdr_get_info_v2(m.g, m.handle, &v2.info));
    EQUAL(wrong_bytes(v1.bytes + 40, 24, 40), 0);
    EQUAL(wrong_bytes(v2.bytes + 48, 16, 48), 0);
    EQUAL(v1.info.va, m.device);
    EQUAL(v1.info.mapped_size, m.size);
    EQUAL(v1.info.page_size, PAGE);
    EQUAL(v1.info.mapped, 1);
    EQUAL(v1.info.wc_mapping, v2.info.wc_mapping);
    CHECK(v2.info.mapping_type < GDR_MAPPING_TYPE_MAX);
}

CASE(null_outputs_are_refused) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(PAGE);
    gdr_mh_t handle = pin(g, device, PAGE);
    int number;
    EQUAL(gdr_pin_buffer(g, device, PAGE, 0, 0, NULL), EINVAL);
    EQUAL(gdr_pin_buffer_v2(g, device, PAGE, 0, NULL), EINVAL);
    EQUAL(gdr_map(g, handle, NULL, PAGE), EINVAL);
    EQUAL(gdr_map_v2(g, handle, NULL, PAGE, 0), EINVAL);
    EQUAL(get_info_v1(g, handle, NULL), EINVAL);
    EQUAL(gdr_get_info_v2(g, handle, NULL), EINVAL);
    EQUAL(gdr_get_callback_flag(g, handle, NULL), EINVAL);
    EQUAL(gdr_driver_get_version(g, NULL, &number), EINVAL);
    EQUAL(gdr_driver_get_version(g, &number, NULL), EINVAL);
    EQUAL(gdr_get_attribute(g, GDR_ATTR_USE_PERSISTENT_MAPPING, NULL), EINVAL);
    EQUAL(gdr_get_mapping_type_string(GDR_MAPPING_TYPE_WC, NULL), EINVAL);
    gdr_runtime_get_version(NULL, NULL);
    check_is_mapped(g, handle, false);
}

CASE(open_starts_neither_cuda_nor_a_thread) {
    gdr_t g = open_connection();
    COUNTER_IS("calls.cuInit", 0);
    int count;
    EQUAL(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
    EQUAL(thread_count(), 1);
    close_cleanly(g);
    COUNTER_IS("rm_clients", 0);
}

CASE(open_fails_without_a_kernel_driver) {
    set_knob("rm_branch", 0);
    if (access("/dev/nvidiactl", F_OK) == 0)
        skip("this machine has a kernel driver");
    CHECK(!gdr_open());
}

CASE(open_fails_where_memory_can_be_found_only_by_sharing_it) {
    OK(setenv("GDR_WINDOW_SECCOMP", "off", 1));
    OK(setenv("GDRCOPY_ENABLE_LOGGING", "1", 1));
    CHECK(!gdr_open());
    CHECK(strstr(take_stderr(), "GDR_WINDOW_IPC=on"));
}

CASE(pinning_leaves_no_grant) {
    new_mapping(open_connection(), PAGE);
    COUNTER_IS("rm_grants", 0);
}

CASE(open_works_without_seccomp_once_sharing_is_allowed) {
    OK(setenv("GDR_WINDOW_SECCOMP", "off", 1));
    OK(setenv("GDR_WINDOW_IPC", "on", 1));
    new_mapping(open_connection(), PAGE);
}

CASE(open_fails_under_mig) {
    set_knob("mig", 1);
    CHECK(!gdr_open());
    COUNTER_IS("rm_clients", 0);
}

struct visible {
    const char *devices;
    bool is_cuda_started, opens;
};

static void open_beside_one_split_gpu(const void *argument) {
    const struct visible *visible = argument;
    OK(setenv("CUDA_VISIBLE_DEVICES", visible->devices, 1));
    if (visible->is_cuda_started)
        OK(cuInit(0));
    EQUAL(gdr_open() != NULL, visible->opens);
    COUNTER_IS("rm_clients", 0);
}

CASE(open_judges_the_gpus_that_the_process_may_use) {
    set_knob("gpus", 3);
    set_knob("mig", 1);
    set_knob("mig_gpus", 1 << 1);
    static const struct visible rows[] = {
        {"0,2", true, true}, {"1", true, false}, {"2,1", true, false}, {"1", false, false}};
    for (size_t i = 0; i < LENGTH(rows); i++)
        OK(in_child(open_beside_one_split_gpu, &rows[i]));
}

CASE(open_fails_until_mig_has_been_disabled) {
    set_knob("mig", 4);
    CHECK(!gdr_open());
}

CASE(open_works_until_mig_has_been_enabled) {
    set_knob("mig", 3);
    CHECK(gdr_open());
}

static void open_confidentially(const void *branch) {
    set_knob("rm_branch", *(const long *)branch);
    CHECK(!gdr_open());
    COUNTER_IS("rm_clients", 0);
}

CASE(open_fails_under_confidential_computing) {
    set_knob("confidential", 1);
    static const long branches[] = {535, 550, 570, 580};
    for (size_t i = 0; i < LENGTH(branches); i++)
        OK(in_child(open_confidentially, &branches[i]));
}

static void open_with_bad(const void *variable) {
    OK(setenv(variable, "plenty", 1));
    CHECK(!gdr_open());
    CHECK(strstr(take_stderr(), variable));
}

CASE(a_bad_variable_is_named_without_logging) {
    OK(in_child(open_with_bad, "GDR_WINDOW_BUDGET"));
    OK(in_child(open_with_bad, "GDR_WINDOW_THREADS"));
    OK(in_child(open_with_bad, "GDR_WINDOW_SECCOMP"));
    OK(in_child(open_with_bad, "GDR_WINDOW_IPC"));
    OK(in_child(open_with_bad, "GDR_WINDOW_SLIDE"));
}

// The runner checks in every other case that nothing is printed without logging.
CASE(logging_gives_causes_and_remedies) {
    OK(setenv("GDRCOPY_ENABLE_LOGGING", "1", 1));
    gdr_t g = open_with_budget("8M");
    CUdeviceptr device = device_alloc(16 * MIB);
    take_stderr();
    EQUAL(try_pin(g, device, 16 * MIB), ENOMEM);
    const char *printed = take_stderr();
    CHECK(strstr(printed, "budget") && strstr(printed, "GDR_WINDOW_SLIDE"));
    EQUAL(try_pin(g, 0, PAGE), EINVAL);
    CHECK(*take_stderr());
}

CASE(logging_says_why_open_failed) {
    set_knob("mig", 1);
    OK(setenv("GDRCOPY_ENABLE_LOGGING", "1", 1));
    CHECK(!gdr_open());
    CHECK(strstr(take_stderr(), "MIG"));
}
