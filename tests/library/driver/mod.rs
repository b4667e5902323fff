//! The `driver` back end, against the double of NVIDIA's kernel driver.

mod aperture;
mod frees;
mod lookups;
mod scatter;
