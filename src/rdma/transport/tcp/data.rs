//! A link's data sockets, and the threads that move pieces over them.
//!
//! A thread blocks on its own socket, and holds nothing that another connection needs. It starts
//! when there are pieces for it, and ends when there have been none for a while.

use std::{
    mem,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    blocking::BlockingSocket,
    crowd::Sending,
    pieces::{Piece, Pieces},
    quota::SocketQuota,
};
use crate::{
    process::spawn_thread,
    rdma::{
        error::{Error, Result, system},
        poll,
        protocol::{
            noise::{Opener, Sealer},
            out_of_turn,
            wire::{Packet, Segment},
        },
        transport::{
            payload::{self, RECORD_LEN},
            socket::{SEALED_LEN, SealedSocket, open_packet},
        },
    },
};

/// How long a thread waits for work before it ends.
const IDLE: Duration = Duration::from_secs(2);
/// How much goes to or from the kernel at a time. It fits a core's own cache.
const BATCH: usize = 8 * RECORD_LEN;
/// CUDA's calls and a `tracing` subscriber run on these threads.
const STACK_SIZE: usize = 2 << 20;

#[derive(Default)]
struct State {
    outgoing: Pieces,
    /// It is held while any outgoing piece is not done.
    sending: Option<Sending>,
    incoming: Pieces,
    /// The directions of sockets that have no thread, each with its socket's index.
    resting_writers: Vec<(usize, Sealer)>,
    resting_readers: Vec<(usize, Opener)>,
    /// How many sockets the peer has closed between two pieces.
    closed: usize,
    threads: Vec<JoinHandle<()>>,
    /// The first failure, until the link takes it.
    failure: Option<Error>,
    is_stopped: bool,
    waker: Option<Waker>,
}

impl State {
    fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

/// How far the pieces have come.
pub(super) struct Progress {
    /// How many pieces, counted from the first, have been sent, and how many have landed.
    pub sent: u64,
    pub landed: u64,
    /// Whether the peer has closed every socket, so that no more can land.
    pub are_closed: bool,
    pub failure: Option<Error>,
}

pub(super) struct DataSockets {
    sockets: Vec<BlockingSocket>,
    is_encrypted: bool,
    state: Mutex<State>,
    has_outgoing: Condvar,
    has_incoming: Condvar,
    /// Whether any bytes have left or arrived since the link last asked.
    pub has_moved: AtomicBool,
    _quota: SocketQuota,
}

impl DataSockets {
    pub fn new(
        sockets: Vec<SealedSocket>,
        is_encrypted: bool,
        quota: SocketQuota,
    ) -> Result<Arc<Self>> {
        let mut state = State::default();
        let mut blocking = Vec::new();
        for (
            index,
            SealedSocket {
                socket,
                sealer,
                opener,
            },
        ) in sockets.into_iter().enumerate()
        {
            blocking.push(BlockingSocket::new(socket)?);
            state.resting_writers.push((index, sealer));
            state.resting_readers.push((index, opener));
        }
        Ok(Arc::new(Self {
            sockets: blocking,
            is_encrypted,
            state: Mutex::new(state),
            has_outgoing: Condvar::new(),
            has_incoming: Condvar::new(),
            has_moved: false.into(),
            _quota: quota,
        }))
    }

    pub fn len(&self) -> usize {
        self.sockets.len()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_waker(&self, waker: &Waker) {
        self.state().waker = Some(waker.clone());
    }

    pub fn progress(&self) -> Progress {
        let mut state = self.state();
        Progress {
            sent: state.outgoing.done,
            landed: state.incoming.done,
            are_closed: state.closed == self.len(),
            failure: state.failure.take(),
        }
    }

    pub fn sent(&self) -> u64 {
        self.state().outgoing.done
    }

    /// Whether any piece has been announced and is not done.
    pub fn is_busy(&self) -> bool {
        let state = self.state();
        [&state.outgoing, &state.incoming]
            .iter()
            .any(|pieces| pieces.done < pieces.announced)
    }

    pub fn is_acknowledged(&self) -> bool {
        self.sockets.iter().all(BlockingSocket::is_acknowledged)
    }

    pub fn fail(&self, error: Error) {
        let mut state = self.state();
        state.failure.get_or_insert(error);
        state.wake();
    }

    /// Ends every thread, and forgets every piece.
    pub fn stop(&self) {
        let mut state = self.state();
        state.is_stopped = true;
        state.sending = None;
        let threads = mem::take(&mut state.threads);
        let _outgoing = mem::take(&mut state.outgoing.waiting);
        let _incoming = mem::take(&mut state.incoming.waiting);
        drop(state);
        self.has_outgoing.notify_all();
        self.has_incoming.notify_all();
        self.sockets.iter().for_each(BlockingSocket::shut_down);
        for thread in threads {
            _ = thread.join();
        }
    }

    fn spawn(
        self: &Arc<Self>,
        state: &mut State,
        name: &str,
        work: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let this = self.clone();
        let body = move || work(&this).unwrap_or_else(|error| this.fail(error));
        state.threads.retain(|thread| !thread.is_finished());
        state
            .threads
            .push(spawn_thread(name, STACK_SIZE, body).map_err(system("pthread_create"))?);
        Ok(())
    }

    /// Sends a write in pieces, and returns how many have been announced in all.
    pub fn send(self: &Arc<Self>, write: Piece, piece_len: u64) -> Result<u64> {
        let mut state = self.state();
        if state.is_stopped {
            return Err(Error::Ended);
        }
        state.outgoing.announce(write, piece_len);
        state.sending.get_or_insert_with(Sending::begin);
        let unfinished = (state.outgoing.announced - state.outgoing.done) as usize;
        while self.len() - state.resting_writers.len() < unfinished
            && let Some((index, sealer)) = state.resting_writers.pop()
        {
            self.spawn(&mut state, "gdr-tcp-send", move |this| {
                this.write_pieces(index, sealer)
            })?;
        }
        self.has_outgoing.notify_all();
        Ok(state.outgoing.announced)
    }

    /// Receives a write in pieces, and returns how many have been announced in all.
    pub fn receive(self: &Arc<Self>, write: Piece, piece_len: u64) -> Result<u64> {
        let mut state = self.state();
        if state.is_stopped {
            return Err(Error::Ended);
        }
        state.incoming.announce(write, piece_len);
        while let Some((index, opener)) = state.resting_readers.pop() {
            self.spawn(&mut state, "gdr-tcp-receive", move |this| {
                this.read_pieces(index, opener)
            })?;
        }
        self.has_incoming.notify_all();
        Ok(state.incoming.announced)
    }

    fn write_pieces(&self, index: usize, mut sealer: Sealer) -> Result<()> {
        let socket = &self.sockets[index];
        let mut scratch = Vec::new();
        loop {
            let is_idle =
                |state: &mut State| state.outgoing.waiting.is_empty() && !state.is_stopped;
            let waited = self
                .has_outgoing
                .wait_timeout_while(self.state(), IDLE, is_idle);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let Some((number, Piece { storage, offsets })) = state.outgoing.waiting.pop_first()
            else {
                state.resting_writers.push((index, sealer));
                return Ok(());
            };
            drop(state);
            let mut header = [0; SEALED_LEN];
            sealer.seal(&Segment::Piece { number }.encode(), &mut header)?;
            socket.write_all(&header)?;
            storage.drain(offsets, &mut |chunk| {
                self.write_chunk(socket, &mut sealer, chunk, &mut scratch)
            })?;
            drop(storage);
            let mut state = self.state();
            state.outgoing.finish(number);
            if state.outgoing.done == state.outgoing.announced {
                state.sending = None;
            }
            state.wake();
        }
    }

    fn write_chunk(
        &self,
        socket: &BlockingSocket,
        sealer: &mut Sealer,
        chunk: &[u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        for batch in chunk.chunks(BATCH) {
            if self.is_encrypted {
                let sealed = room(scratch, payload::sealed_len(batch.len()));
                payload::seal(sealer, batch, sealed)?;
                socket.write_all(sealed)?;
            } else {
                socket.write_all(batch)?;
            }
            self.has_moved.store(true, Relaxed);
        }
        Ok(())
    }

    fn read_pieces(&self, index: usize, mut opener: Opener) -> Result<()> {
        let socket = &self.sockets[index];
        let mut scratch = Vec::new();
        loop {
            if !poll::sleep([socket.interest()], Some(Instant::now() + IDLE)) {
                let mut state = self.state();
                if state.incoming.waiting.is_empty() {
                    state.resting_readers.push((index, opener));
                    return Ok(());
                }
                continue;
            }
            let mut header = [0; SEALED_LEN];
            match socket.read_exact(&mut header[..1]) {
                // The peer may have finished, and its last pieces may be on the other sockets.
                Err(Error::Disconnected) => {
                    let mut state = self.state();
                    state.closed += 1;
                    state.wake();
                    return Ok(());
                }
                outcome => outcome?,
            }
            socket.read_exact(&mut header[1..])?;
            let number = match Segment::decode(&open_packet(&mut opener, &header)?)? {
                Segment::Piece { number } => number,
                other => return Err(out_of_turn(other)),
            };
            let Piece { storage, offsets } = self.await_announcement(number)?;
            storage.fill(offsets, &mut |chunk| {
                self.read_chunk(socket, &mut opener, chunk, &mut scratch)
            })?;
            drop(storage);
            let mut state = self.state();
            state.incoming.finish(number);
            state.wake();
        }
    }

    /// A piece can overtake its announcement, which comes over the control socket.
    fn await_announcement(&self, number: u64) -> Result<Piece> {
        let is_early = |state: &mut State| number >= state.incoming.announced && !state.is_stopped;
        let waited = self.has_incoming.wait_while(self.state(), is_early);
        let piece = waited
            .unwrap_or_else(PoisonError::into_inner)
            .incoming
            .waiting
            .remove(&number);
        piece.ok_or_else(|| Error::protocol(format!("it sends piece {number} twice")))
    }

    fn read_chunk(
        &self,
        socket: &BlockingSocket,
        opener: &mut Opener,
        chunk: &mut [u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        for start in (0..chunk.len()).step_by(BATCH) {
            let rest = &mut chunk[start..];
            let len = rest.len().min(BATCH);
            if self.is_encrypted {
                let sealed = room(scratch, payload::sealed_len(len));
                socket.read_exact(sealed)?;
                payload::open(opener, sealed, rest)?;
            } else {
                socket.read_exact(&mut rest[..len])?;
            }
            self.has_moved.store(true, Relaxed);
        }
        Ok(())
    }
}

/// Returns the first `len` bytes of `scratch`, which only grows.
pub(super) fn room(scratch: &mut Vec<u8>, len: usize) -> &mut [u8] {
    scratch.resize(scratch.len().max(len), 0);
    &mut scratch[..len]
}
