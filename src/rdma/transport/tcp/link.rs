//! The control socket, and the order of all that a TCP link carries.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Waker,
};

use super::{
    crowd,
    data::{DataSockets, room},
    pieces::Piece,
    regions::Regions,
};
use crate::{
    KIB, MIB, range,
    rdma::{
        error::{Error, Result},
        poll::Interest,
        protocol::{
            Transmit, Write,
            noise::TAG_LEN,
            out_of_turn,
            wire::{self, ByeReason, Fragment, LEN, MAX_LEN, Packet, Segment},
        },
        transport::{
            link::{Link, LinkEvent},
            payload::{self, RECORD_LEN},
            socket::{READ_AHEAD, SealedSocket},
        },
    },
};

/// A write of up to this length goes over the control socket, and wakes no thread.
const MAX_INLINE: u64 = 64 * KIB;
/// A write is cut into one piece for each data socket that it may use, within these lengths.
const PIECE_LENS: [u64; 2] = [256 * KIB, 4 * MIB];
/// A peer that keeps to the protocol cannot make more messages or pieces wait.
const MAX_HELD: usize = 256;
const MAX_PIECES: u64 = 4096;
/// After this many packets a call returns, so that a busy peer cannot keep the others waiting.
const MAX_READ: usize = 8;

pub(super) struct TcpLink {
    control: SealedSocket,
    data: Arc<DataSockets>,
    regions: Regions,
    is_encrypted: bool,
    /// For each of our writes that has not been reported, how many pieces must have been sent.
    writes: VecDeque<u64>,
    /// How many pieces we have announced, and how many the peer has.
    pieces_out: u64,
    pieces_in: u64,
    /// The peer's messages, each with how many pieces must have landed before it.
    held: VecDeque<(u64, [u8; LEN])>,
    /// The target of the inline write whose bytes come next.
    inline: Option<(u32, u64, u64)>,
    /// The fragment whose bytes come next, and the one that has come.
    announced: Option<(Fragment, usize)>,
    mail: Option<LinkEvent>,
    scratch: Vec<u8>,
    /// Why the control socket has ended. What came before is still delivered.
    ending: Option<Error>,
    /// Why a piece or one of our writes has failed. Only the messages that need no more pieces are
    /// still delivered.
    failure: Option<Error>,
    /// Whether one of our writes could not be posted.
    has_lost_write: bool,
    is_stopped: bool,
}

impl TcpLink {
    pub fn new(
        mut control: SealedSocket,
        data: Arc<DataSockets>,
        regions: Regions,
        is_encrypted: bool,
    ) -> Self {
        control.socket.read_ahead = READ_AHEAD;
        Self {
            control,
            data,
            regions,
            is_encrypted,
            writes: VecDeque::new(),
            pieces_out: 0,
            pieces_in: 0,
            held: VecDeque::new(),
            inline: None,
            announced: None,
            mail: None,
            scratch: Vec::new(),
            ending: None,
            failure: None,
            has_lost_write: false,
            is_stopped: false,
        }
    }

    fn post_write(&mut self, write: Write) -> Result<()> {
        let Write {
            from,
            lkey,
            to: address,
            rkey,
            ..
        } = write;
        let len = u64::from(write.len);
        let source = self.regions.claim(lkey, from, len, false)?;
        if len > MAX_INLINE {
            let piece_len = (len / crowd::spread(self.data.len() as u64))
                .next_multiple_of(RECORD_LEN as u64)
                .clamp(PIECE_LENS[0], PIECE_LENS[1]);
            self.control.send(Segment::Striped {
                rkey,
                address,
                len,
                piece_len,
            })?;
            self.pieces_out = self.data.send(source, piece_len)?;
        } else {
            let bytes = room(&mut self.scratch, len as usize);
            source.storage.read(from, bytes)?;
            self.control.queue(Segment::Inline { rkey, address, len })?;
            if self.is_encrypted {
                self.control.queue_bytes(bytes)?;
            } else {
                self.control
                    .socket
                    .reserve(bytes.len())
                    .copy_from_slice(bytes);
            }
        }
        self.writes.push_back(self.pieces_out);
        Ok(())
    }

    /// Carries out the inline write whose bytes come next, and says whether they have all come.
    fn land_inline(&mut self, (rkey, address, len): (u32, u64, u64)) -> Result<bool> {
        let len = len as usize;
        let on_wire = if self.is_encrypted {
            payload::sealed_len(len)
        } else {
            len
        };
        let Some(mut bytes) = self.control.socket.take(on_wire)? else {
            return Ok(false);
        };
        if self.is_encrypted {
            let plain = room(&mut self.scratch, len + TAG_LEN);
            payload::open(&mut self.control.opener, bytes, plain)?;
            bytes = &plain[..len];
        }
        let Piece { storage, offsets } = self.regions.claim(rkey, address, len as u64, true)?;
        storage.write(offsets.start, bytes)?;
        self.data.has_moved.store(true, Relaxed);
        Ok(true)
    }

    /// Reads the next thing from the control socket, and says whether there was one.
    fn read(&mut self, landed: u64) -> Result<bool> {
        if let Some(target) = self.inline {
            let has_landed = self.land_inline(target)?;
            self.inline.take_if(|_| has_landed);
            return Ok(has_landed);
        }
        if let Some((fragment, len)) = self.announced {
            let bytes = self.control.take_bytes(len)?;
            self.mail = bytes.map(|bytes| LinkEvent::Mail(fragment, bytes));
            return Ok(self.announced.take_if(|_| self.mail.is_some()).is_some());
        }
        let Some(bytes) = self.control.take_packet()? else {
            return Ok(false);
        };
        if !Segment::has_kind(wire::split_header(&bytes)?.0) {
            if self.held.len() == MAX_HELD {
                return Err(Error::protocol(
                    "it keeps sending messages, and not the bytes before them",
                ));
            }
            self.held.push_back((self.pieces_in, bytes));
            return Ok(true);
        }
        match Segment::decode(&bytes)? {
            Segment::Inline {
                rkey,
                address,
                len: len @ 1..=MAX_INLINE,
            } => self.inline = Some((rkey, address, len)),
            Segment::Striped {
                rkey,
                address,
                len,
                piece_len: piece_len @ 1..,
            } => {
                let target = self.regions.claim(rkey, address, len, true)?;
                if self.pieces_in - landed + range::len(&target.offsets).div_ceil(piece_len)
                    > MAX_PIECES
                {
                    return Err(Error::protocol(format!(
                        "it announces more than {MAX_PIECES} pieces at once"
                    )));
                }
                self.pieces_in = self.data.receive(target, piece_len)?;
                self.data.has_moved.store(true, Relaxed);
            }
            Segment::Mail { fragment, len } => self.announced = Some((fragment, len)),
            other => return Err(out_of_turn(other)),
        }
        Ok(true)
    }

    fn take_message(&mut self, landed: u64) -> Option<LinkEvent> {
        self.held.front().filter(|(after, _)| *after <= landed)?;
        self.held.pop_front().map(|(_, packet)| event_of(&packet))
    }

    /// A peer that has given up in the middle of a piece has said why, behind that piece. An
    /// orderly BYE stays held, since it would hide the loss.
    fn take_last_words(&mut self) -> Option<LinkEvent> {
        let (_, packet) = *self.held.back()?;
        match wire::Message::decode(&packet) {
            Ok(wire::Message::Bye(reason)) if reason != ByeReason::Closed => {
                self.held.clear();
                Some(event_of(&packet))
            }
            _ => None,
        }
    }

    fn has_finished_write(&self, sent: u64) -> bool {
        self.writes.front().is_some_and(|&after| after <= sent)
    }
}

fn event_of(packet: &[u8; LEN]) -> LinkEvent {
    let mut bytes = [0; MAX_LEN];
    bytes[..LEN].copy_from_slice(packet);
    LinkEvent::Message { bytes, len: LEN }
}

impl Link for TcpLink {
    fn max_write_len(&self) -> u32 {
        32 * MIB as u32
    }

    fn set_waker(&mut self, waker: &Waker) {
        self.data.set_waker(waker);
    }

    fn post(&mut self, outbox: &mut VecDeque<Transmit>) {
        while !self.is_stopped
            && let Some(&transmit) = outbox.front()
        {
            if !self.control.socket.make_room() {
                return;
            }
            outbox.pop_front();
            let posted = match transmit {
                Transmit::Message(message @ wire::Message::Bye(_)) => self.control.queue(message),
                // A message must not announce a write that was never made.
                _ if self.has_lost_write => Ok(()),
                Transmit::Message(message) => self.control.queue(message),
                Transmit::Write(write) => self.post_write(write),
            };
            if let Err(error) = posted {
                self.has_lost_write = true;
                self.failure.get_or_insert(error);
            }
        }
        self.control.socket.flush();
    }

    fn queue_mail(&mut self, fragment: Fragment, bytes: &[u8]) -> bool {
        self.control.queue_mail(fragment, bytes, &mut self.failure)
    }

    fn next(&mut self) -> Result<Option<LinkEvent>> {
        if self.is_stopped {
            return Err(Error::Ended);
        }
        let progress = self.data.progress();
        self.failure = self.failure.take().or(progress.failure);
        if self.has_finished_write(progress.sent) {
            self.writes.pop_front();
            return Ok(Some(LinkEvent::Written));
        }
        for round in 0.. {
            if let Some(event) = self
                .mail
                .take()
                .or_else(|| self.take_message(progress.landed))
            {
                return Ok(Some(event));
            }
            if self.ending.is_some() {
                break;
            }
            if round >= MAX_READ && self.data.has_moved.swap(false, Relaxed) {
                return Ok(Some(LinkEvent::Moved));
            }
            match self.read(progress.landed) {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.ending = Some(error),
            }
        }
        if self.data.has_moved.swap(false, Relaxed) {
            return Ok(Some(LinkEvent::Moved));
        }
        let awaits_pieces = !self.held.is_empty();
        let outcome = match (self.failure.take(), self.ending.take()) {
            // The peer may have closed its sockets behind its last pieces.
            (None, ending @ (None | Some(Error::Disconnected)))
                if awaits_pieces && !progress.are_closed =>
            {
                self.ending = ending;
                Ok(None)
            }
            (None, None) if awaits_pieces => Err(Error::Disconnected),
            (None, None) => Ok(None),
            (None | Some(Error::Disconnected), Some(error)) | (Some(error), _) => Err(error),
        };
        if matches!(outcome, Err(Error::Disconnected))
            && let Some(bye) = self.take_last_words()
        {
            self.failure = outcome.err();
            return Ok(Some(bye));
        }
        outcome
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let had_backlog = self.has_backlog();
        self.control.socket.flush();
        // An inline write is finished once it is posted, and no descriptor shows that.
        self.failure.is_none()
            && had_backlog == self.has_backlog()
            && !self.has_finished_write(self.data.sent())
    }

    fn may_move_unseen(&self) -> bool {
        self.data.is_busy()
    }

    fn interests(&self) -> Vec<Interest<'_>> {
        vec![self.control.socket.interest()]
    }

    fn has_backlog(&self) -> bool {
        self.control.socket.has_backlog()
    }

    fn is_drained(&self) -> bool {
        self.writes.is_empty() && !self.has_backlog()
    }

    /// A socket that is closed drops what it has not sent, once anything more comes in.
    fn can_stop(&self) -> bool {
        self.is_drained() && self.control.socket.is_delivered() && self.data.is_acknowledged()
    }

    fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.control.socket.shut_down();
            self.data.stop();
        }
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.stop();
    }
}
