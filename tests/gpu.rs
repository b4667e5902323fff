//! The field faults that need CUDA, on a real GPU: `cargo test --test gpu -- --ignored`.
//!
//! `field_faults` and `driver` run the same bodies against the doubles.

mod support {
    pub mod any_memory;
    pub mod cuda;
    pub mod doubles;
    pub mod guest;
    pub mod kit;
    pub mod queued_work;
    pub mod rows;
}

use gdr_window::Route;
use support::{
    cuda,
    doubles::Doubles,
    kit::{refused, round_trip},
    rows,
};

/// Each gets a process of its own, so that no budget, limit or context carries over.
macro_rules! on_a_gpu {
    ($module:ident => $($(#[$attribute:meta])* $name:ident,)*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU that can pin"]
        $(#[$attribute])*
        fn $name() {
            Doubles::none().time_limit(60).run(support::$module::$name);
        }
    )*};
}

on_a_gpu! { any_memory =>
    every_kind_slides_from_an_interior_pointer_over_several_objects,
    a_contiguous_lease_crosses_a_pool_s_blocks,
    every_block_of_a_fragmented_pool_has_the_right_bytes,
    freed_memory_of_every_kind_gives_freed_and_returns_to_the_gpu,
    a_pool_s_next_allocation_at_the_same_address_is_not_reached,
    the_rest_of_a_range_works_after_a_segment_is_remapped,
    compressible_memory_goes_by_the_engine,
    memory_that_its_owner_replaces_gives_freed_and_returns_to_the_gpu,
    a_window_shares_nothing_and_the_program_s_own_ipc_works,
    the_seccomp_filter_ends_with_its_own_thread,
    under_a_filter_that_allows_ours_every_kind_has_a_window,
    a_filter_that_kills_costs_only_a_child_that_leaves_no_trace,
    auto_maps_adopted_memory_only_once_that_pays,
    threads_that_come_together_share_one_window,
}

on_a_gpu! { queued_work =>
    a_dropped_buffer_outlasts_the_kernels_that_got_its_address,
    a_dropped_piece_is_not_reused_while_kernels_have_its_address,
    a_stream_s_work_is_awaited_for_a_bounded_time,
    a_cursor_sees_what_a_kernel_wrote_between_two_reads,
    no_opening_adoption_copy_or_lease_disturbs_a_capture,
    a_stream_that_is_capturing_is_refused_and_its_capture_goes_on,
    a_drop_disturbs_no_capture_and_its_memory_is_freed_afterwards,
    #[cfg(feature = "cudarc")]
    an_adopted_slice_outlasts_the_kernels_that_got_its_address,
}

on_a_gpu! { guest =>
    the_threads_that_we_start_take_none_of_the_program_s_signals,
    a_host_array_may_run_in_and_out_of_registered_memory,
    a_wait_ends_once_a_kernel_has_crashed,
}

on_a_gpu! { rows =>
    two_small_allocations_in_one_page,
    plain_memory_freed_and_allocated_again,
    a_segment_freed_and_mapped_again,
    a_cursor_reads_up_to_a_freed_segment,
    a_tensor_in_the_middle_of_a_block,
    a_range_over_several_segments,
    virtual_memory_refuses_sync_memops,
    a_blocking_copy_has_landed_when_it_returns,
    pool_memory_goes_by_the_engine_without_seccomp,
    managed_and_host_pointers_are_refused_by_name,
    sizes_and_numbers_out_of_range_are_refused,
    a_forked_child_fails_and_undoes_nothing,
    a_large_copy_with_page_locking_off,
    an_address_space_limit_of_16_gib,
    threads_without_a_context_are_left_without_one,
    files_go_both_ways_after_a_swap,
    swaps_keep_their_stream_s_order,
    forgotten_leases_and_swaps_keep_what_they_use,
    #[cfg(feature = "cudarc")]
    a_cudarc_slice_is_adopted_and_given_back,
}

/// A graph's allocation keeps its address and its buffer ID over launches, whatever memory it gets.
#[test]
#[ignore = "needs an NVIDIA GPU that can pin"]
fn a_graph_s_allocation_has_no_window() {
    const LEN: u64 = 8 << 20;
    const AUTO_FREE_ON_LAUNCH: u64 = 1;
    Doubles::none().time_limit(60).run(|| {
        rows::on_gpu(|gpu| {
            let stream = cuda::get("cuStreamCreate", &[1]);
            cuda::call("cuStreamBeginCapture_v2", &[stream, 0]);
            let (pointer, mut graph) = (cuda::get("cuMemAllocAsync", &[LEN, stream]), 0_u64);
            cuda::call(
                "cuStreamEndCapture",
                &[stream, cuda::address(&raw mut graph)],
            );
            let executable =
                cuda::get("cuGraphInstantiateWithFlags", &[graph, AUTO_FREE_ON_LAUNCH]);
            cuda::call("cuGraphLaunch", &[executable, stream]);
            cuda::call("cuStreamSynchronize", &[stream]);
            let buffer = cuda::adopt(gpu, pointer, LEN).unwrap();
            refused(buffer.lease(..8), &["a graph's own"]);
            round_trip(&buffer, Route::Auto, 0, LEN);
        });
    });
}
