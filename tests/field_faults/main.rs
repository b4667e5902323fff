//! Faults that people met with gdrcopy, UCX and their kin, each with the result that we must give.
//! They run on the simulator, or against the doubles of libcuda and libgdrapi.

#[path = "../support"]
mod support {
    pub mod cuda;
    pub mod doubles;
    pub mod kit;
    pub mod rows;
}

use support::doubles::{Doubles, Setup};

/// Makes tests of bodies that also run on a real GPU.
macro_rules! rows {
    ($doubles:expr => $($(#[$attribute:meta])* $name:ident,)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            $doubles.run_cleanly(crate::support::rows::$name);
        }
    )*};
}

mod aperture;
mod deployment;
mod events;
mod gdrdrv;
mod leases;
mod memory;
mod sharing;
mod teardown;

fn gdrcopy() -> Doubles {
    Doubles::new(Setup::Gdrapi26).time_limit(120)
}
