//! The bytes of a write or a letter on a socket: as they are, or sealed in records.

use crate::rdma::{
    error::Result,
    protocol::noise::{Opener, Sealer, TAG_LEN},
};

/// Each record but the last holds this much. So no length is sent, and none can be forged.
pub(super) const RECORD_LEN: usize = 32 << 10;

pub(super) fn sealed_len(len: usize) -> usize {
    len + TAG_LEN * len.div_ceil(RECORD_LEN)
}

pub(super) fn seal(sealer: &mut Sealer, plain: &[u8], sealed: &mut [u8]) -> Result<()> {
    for (plain, sealed) in plain
        .chunks(RECORD_LEN)
        .zip(sealed.chunks_mut(RECORD_LEN + TAG_LEN))
    {
        sealer.seal(plain, sealed)?;
    }
    Ok(())
}

/// Opens whole records into the start of `plain`. It may also change the 16 bytes that follow.
pub(super) fn open(opener: &mut Opener, sealed: &[u8], plain: &mut [u8]) -> Result<()> {
    for (index, record) in sealed.chunks(RECORD_LEN + TAG_LEN).enumerate() {
        opener.open(record, &mut plain[index * RECORD_LEN..])?;
    }
    Ok(())
}
