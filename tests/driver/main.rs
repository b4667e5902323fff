//! The `driver` back end, against the double of NVIDIA's kernel driver.

#[path = "../support"]
mod support {
    pub mod any_memory;
    pub mod cuda;
    pub mod doubles;
    pub mod guest;
    pub mod kit;
    pub mod queued_work;
    pub mod rows;
}

mod aperture;
mod frees;
mod lookups;

use support::doubles::{BRANCHES, Doubles, Setup};

/// The newest branch, for what does not differ between them.
fn driver() -> Doubles {
    Doubles::new(Setup::Driver(580)).time_limit(120)
}

/// Makes tests, on every branch, of bodies that also run on a real GPU.
macro_rules! on_each_branch {
    ($module:ident => $($name:ident,)*) => {$(
        #[test]
        fn $name() {
            for branch in BRANCHES {
                Doubles::new(Setup::Driver(branch)).time_limit(120).run_cleanly(support::$module::$name);
            }
        }
    )*};
}

on_each_branch! { any_memory =>
    every_kind_slides_from_an_interior_pointer_over_several_objects,
    a_contiguous_lease_crosses_a_pool_s_blocks,
    every_block_of_a_fragmented_pool_has_the_right_bytes,
    freed_memory_of_every_kind_gives_freed_and_returns_to_the_gpu,
    a_pool_s_next_allocation_at_the_same_address_is_not_reached,
    the_rest_of_a_range_works_after_a_segment_is_remapped,
    compressible_memory_goes_by_the_engine,
    memory_that_its_owner_replaces_gives_freed_and_returns_to_the_gpu,
    under_a_filter_that_allows_ours_every_kind_has_a_window,
    the_seccomp_filter_ends_with_its_own_thread,
    auto_maps_adopted_memory_only_once_that_pays,
    threads_that_come_together_share_one_window,
}

/// The same on the newest branch alone.
macro_rules! on_one_branch {
    ($module:ident => $($(#[$attribute:meta])* $name:ident,)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            driver().run_cleanly(support::$module::$name);
        }
    )*};
}

on_one_branch! { any_memory =>
    a_filter_that_kills_costs_only_a_child_that_leaves_no_trace,
}

on_one_branch! { queued_work =>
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

on_one_branch! { guest =>
    the_threads_that_we_start_take_none_of_the_program_s_signals,
    a_host_array_may_run_in_and_out_of_registered_memory,
}

/// A failed context frees nothing, so this one cannot leave the doubles clean.
#[test]
fn a_wait_ends_once_a_kernel_has_crashed() {
    driver()
        .time_limit(20)
        .run(support::guest::a_wait_ends_once_a_kernel_has_crashed);
}

on_each_branch! { rows =>
    two_small_allocations_in_one_page,
    plain_memory_freed_and_allocated_again,
    a_segment_freed_and_mapped_again,
    a_cursor_reads_up_to_a_freed_segment,
    a_range_over_several_segments,
    pool_memory_goes_by_the_engine_without_seccomp,
    managed_and_host_pointers_are_refused_by_name,
    a_forked_child_fails_and_undoes_nothing,
    threads_without_a_context_are_left_without_one,
}
