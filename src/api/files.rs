//! Copies between a buffer and a file.

use std::{ops::RangeBounds, os::fd::AsFd};

use super::buffer::Buffer;
use crate::{engine::Direction, error::Result, range, route};

impl Buffer {
    /// Fills a range of the buffer with the bytes of `file` from `file_offset` on.
    ///
    /// Several threads read straight into the engine's staging buffers, so host memory stays bounded and
    /// no BAR1 is used, whatever the GPU's default route. The file's own position is neither used nor
    /// moved. With `O_DIRECT`, the file offset and the length must be multiples of the file's block size.
    ///
    /// ```
    /// # let sim = gdr_window::sim::Sim::new()?;
    /// # let gpu = gdr_window::Gpu::builder().sim(&sim).open()?;
    /// # let path = std::env::current_exe()?;
    /// let file = std::fs::File::open(path)?;
    /// let buffer = gpu.alloc(file.metadata()?.len())?;
    /// buffer.copy_from_file(.., &file, 0)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those [of a copy](Self#errors-of-a-copy). A file that is too short, cannot be read, or has no
    /// offsets, such as a pipe, gives [`Error::Partial`](crate::Error::Partial) with
    /// [`Error::File`](crate::Error::File) as its cause. All that a short file has is copied.
    #[doc(alias = "pread")]
    pub fn copy_from_file(
        &self,
        range: impl RangeBounds<u64>,
        file: impl AsFd,
        file_offset: u64,
    ) -> Result<()> {
        let state = self.state.get()?;
        let span = range::resolve("write", &state.range, range)?;
        route::copy_file(state, Direction::FromFile, &span, file.as_fd(), file_offset)
    }

    /// Writes a range of the buffer to `file` at `file_offset`, in the way that
    /// [`copy_from_file`](Self::copy_from_file) reads. The file grows if need be, and is neither truncated
    /// nor synced.
    ///
    /// # Errors
    ///
    /// As for `copy_from_file`, and the disk may be full. Parts beyond the bytes that the error counts as
    /// done may have been written too. A file that is open for appending is refused.
    #[doc(alias = "pwrite")]
    pub fn copy_to_file(
        &self,
        range: impl RangeBounds<u64>,
        file: impl AsFd,
        file_offset: u64,
    ) -> Result<()> {
        let state = self.state.get()?;
        let span = range::resolve("read", &state.range, range)?;
        route::copy_file(state, Direction::ToFile, &span, file.as_fd(), file_offset)
    }
}
