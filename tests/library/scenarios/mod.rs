//! Test bodies that run both against the doubles and on a real GPU, each in a process of its own.
//!
//! To add one, write it in a module here and list it in `each_scenario`.

pub mod any_memory;
pub mod field_faults;
pub mod process;
pub mod queued_work;
pub mod scatter;

use gdr_window::{Gpu, MIB};

use crate::support::{
    cuda::Context,
    doubles::{BRANCHES, Doubles, Setup, driver, gdrcopy},
    effort::some_branches,
};

/// Calls the macro `$test` with each scenario, and the functions that run it against the doubles.
/// A scenario with none is run by a test elsewhere, on the simulator or with the doubles' counters.
macro_rules! each_scenario {
    ($test:ident) => {
        $test!(any_memory::every_kind_slides_from_an_interior_pointer_over_several_objects: a_sample_of_branches);
        $test!(any_memory::a_contiguous_lease_crosses_a_pool_s_blocks: each_branch);
        $test!(any_memory::every_block_of_a_fragmented_pool_has_the_right_bytes: a_sample_of_branches);
        $test!(any_memory::freed_memory_of_every_kind_gives_freed_and_returns_to_the_gpu: each_branch);
        $test!(any_memory::a_pool_s_next_allocation_at_the_same_address_is_not_reached: each_branch);
        $test!(any_memory::the_rest_of_a_range_works_after_a_segment_is_remapped: each_branch);
        $test!(any_memory::compressible_memory_goes_by_the_engine: each_branch);
        $test!(any_memory::memory_that_its_owner_replaces_gives_freed_and_returns_to_the_gpu: each_branch);
        $test!(any_memory::a_window_shares_nothing_and_the_program_s_own_ipc_works);
        $test!(any_memory::the_seccomp_filter_ends_with_its_own_thread: each_branch);
        $test!(any_memory::under_a_filter_that_allows_ours_every_kind_has_a_window: each_branch);
        $test!(any_memory::a_filter_that_kills_costs_only_a_child_that_leaves_no_trace: newest_branch);
        $test!(any_memory::auto_maps_adopted_memory_only_once_that_pays: each_branch);
        $test!(any_memory::threads_that_come_together_share_one_window: each_branch);

        $test!(queued_work::a_dropped_buffer_outlasts_the_kernels_that_got_its_address: newest_branch);
        $test!(queued_work::a_dropped_piece_is_not_reused_while_kernels_have_its_address: newest_branch);
        $test!(queued_work::a_stream_s_work_is_awaited_for_a_bounded_time: newest_branch);
        $test!(queued_work::a_cursor_sees_what_a_kernel_wrote_between_two_reads: newest_branch);
        $test!(queued_work::no_opening_adoption_copy_or_lease_disturbs_a_capture: newest_branch);
        $test!(queued_work::a_stream_that_is_capturing_is_refused_and_its_capture_goes_on: newest_branch);
        $test!(queued_work::a_drop_disturbs_no_capture_and_its_memory_is_freed_afterwards: newest_branch);
        #[cfg(feature = "cudarc")]
        $test!(queued_work::an_adopted_slice_outlasts_the_kernels_that_got_its_address: newest_branch);

        $test!(scatter::random_tables_and_strides_match_the_model_on_every_kind_of_memory: newest_branch);
        $test!(scatter::large_strided_arrays_match_the_model_with_the_kernel_and_without);
        $test!(scatter::the_kernel_is_loaded_only_once_the_gpu_is_idle: newest_branch);
        $test!(scatter::a_gpu_that_opens_first_has_its_kernel_beside_one_that_never_ends: newest_branch);
        $test!(scatter::a_later_open_loads_nothing: with_the_oldest_driver);
        $test!(scatter::a_write_to_read_only_memory_is_refused_and_the_context_goes_on: newest_branch);
        $test!(scatter::no_batch_disturbs_a_capture: newest_branch);
        $test!(scatter::a_batch_finishes_on_a_full_gpu_and_its_withdrawn_launches_touch_nothing: newest_branch);

        $test!(process::the_threads_that_we_start_take_none_of_the_program_s_signals: newest_branch);
        $test!(process::a_host_array_may_run_in_and_out_of_registered_memory: newest_branch);
        $test!(process::a_wait_ends_once_a_kernel_has_crashed: leaving_a_failed_context);

        $test!(field_faults::two_small_allocations_in_one_page: each_branch, with_gdrcopy);
        $test!(field_faults::plain_memory_freed_and_allocated_again: each_branch);
        $test!(field_faults::a_segment_freed_and_mapped_again: each_branch);
        $test!(field_faults::a_cursor_reads_up_to_a_freed_segment: each_branch, with_lazy_copies);
        $test!(field_faults::a_tensor_in_the_middle_of_a_block: with_lazy_copies);
        $test!(field_faults::a_range_over_several_segments: each_branch, with_lazy_copies);
        $test!(field_faults::virtual_memory_refuses_sync_memops: with_lazy_copies);
        $test!(field_faults::a_blocking_copy_has_landed_when_it_returns: with_lazy_copies);
        $test!(field_faults::pool_memory_goes_by_the_engine_without_seccomp: each_branch, with_lazy_copies);
        $test!(field_faults::managed_and_host_pointers_are_refused_by_name: each_branch, with_lazy_copies);
        $test!(field_faults::sizes_and_numbers_out_of_range_are_refused: with_lazy_copies);
        $test!(field_faults::a_forked_child_fails_and_undoes_nothing: each_branch, with_gdrcopy);
        $test!(field_faults::a_large_copy_with_page_locking_off: without_page_locking);
        $test!(field_faults::an_address_space_limit_of_16_gib: with_gdrcopy);
        $test!(field_faults::threads_without_a_context_are_left_without_one: each_branch, with_gdrcopy);
        $test!(field_faults::files_are_loaded_and_saved_after_a_swap);
        $test!(field_faults::swaps_keep_their_stream_s_order: with_lazy_copies);
        $test!(field_faults::forgotten_leases_and_swaps_keep_what_they_use);
        #[cfg(feature = "cudarc")]
        $test!(field_faults::a_cudarc_slice_is_adopted_and_given_back: with_lazy_copies);
    };
}
pub(crate) use each_scenario;

macro_rules! on_the_doubles {
    ($module:ident::$name:ident) => {};
    ($module:ident::$name:ident: $($run:ident),+) => {
        #[test]
        fn $name() {
            $($run($module::$name);)+
        }
    };
}

each_scenario!(on_the_doubles);

fn each_branch(body: fn()) {
    for branch in BRANCHES {
        Doubles::new(Setup::Driver(branch)).run_cleanly(body);
    }
}

fn a_sample_of_branches(body: fn()) {
    for branch in some_branches() {
        Doubles::new(Setup::Driver(branch)).run_cleanly(body);
    }
}

fn newest_branch(body: fn()) {
    driver().run_cleanly(body);
}

fn with_the_oldest_driver(body: fn()) {
    driver().knob("driver_version", 12_000).run_cleanly(body);
}

/// A failed context frees nothing, so the doubles cannot be left clean.
fn leaving_a_failed_context(body: fn()) {
    driver().time_limit(20).run(body);
}

fn with_gdrcopy(body: fn()) {
    gdrcopy().run_cleanly(body);
}

fn with_lazy_copies(body: fn()) {
    gdrcopy().knob("lazy_blocking_copies", 1).run_cleanly(body);
}

fn without_page_locking(body: fn()) {
    gdrcopy().knob("host_lock_limit", 0).run_cleanly(body);
}

/// Runs `body` in GPU 0's context, and checks that the GPU then closes cleanly.
pub fn on_gpu(body: impl FnOnce(&Gpu)) {
    let _context = Context::of(0);
    let gpu = Gpu::builder()
        .budget(32 * MIB)
        .threads(2)
        .idle_timeout(None)
        .open()
        .unwrap();
    body(&gpu);
    assert_eq!(gpu.stats().mapped, 0);
    gpu.close().unwrap();
}
