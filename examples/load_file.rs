//! Loads a file into GPU memory, and compares it piece by piece through an 8 MiB window.
//!
//! `cargo run --release --example load_file -- PATH`

mod common;

use std::{env, error::Error, fs::File, io::Read};

use gdr_window::{Gpu, MIB};

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args_os().nth(1).ok_or("name a file")?;
    let mut file = File::open(&path)?;
    let gpu = common::open(Gpu::builder().budget(8 * MIB))?;
    let buffer = gpu.alloc(file.metadata()?.len())?;
    buffer.copy_from_file(.., &file, 0)?;

    for lease in buffer.leases(..) {
        let lease = lease?;
        let [mut on_gpu, mut on_disk] = [(); 2].map(|()| vec![0; lease.len() as usize]);
        lease.read_at(0, &mut on_gpu)?;
        file.read_exact(&mut on_disk)?;
        assert!(on_gpu == on_disk, "the piece at {} differs", lease.offset());
    }
    println!("{} bytes match: {}", buffer.len(), gpu.stats());
    Ok(())
}
