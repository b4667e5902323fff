//! A socket whose peer has yet to prove the key.

use std::{
    net::{SocketAddr, TcpStream},
    time::Instant,
};

use crate::rdma::{
    error::{Error, Result},
    key::Key,
    protocol::{
        noise::{self, Handshake, Opener, Sealer},
        wire::{Packet, Setup},
    },
    transport::socket::{SEALED_LEN, SealedSocket, Socket, open_packet},
};

pub(super) struct Stranger {
    pub socket: Socket,
    /// The index of the entrance by which it came.
    pub entrance: usize,
    pub arrived: Instant,
    pub deadline: Option<Instant>,
    /// The socket's own keys, once both greetings have passed.
    keys: Option<(Sealer, Opener)>,
}

impl Stranger {
    pub fn new(
        stream: TcpStream,
        peer: SocketAddr,
        entrance: usize,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        Ok(Self {
            socket: Socket::new(stream, peer)?,
            entrance,
            arrived: Instant::now(),
            deadline,
            keys: None,
        })
    }

    pub fn has_greeted(&self) -> bool {
        self.keys.is_some()
    }

    /// Returns the peer's first packet, once that has come. Only this proves one of `keys`.
    pub fn advance(&mut self, keys: &[Key]) -> Result<Option<Setup>> {
        if !self.has_greeted() {
            let greeted = self
                .socket
                .take_greeting(|greeting| Handshake::answer(keys, greeting));
            let Some(mut handshake) =
                greeted.inspect_err(|_| self.socket.send(&noise::rebuff()))?
            else {
                return Ok(None);
            };
            self.socket.send(&handshake.write_greeting()?);
            self.keys = Some(handshake.finish()?);
        }
        let (Some(sealed), Some((_, opener))) = (self.socket.take(SEALED_LEN)?, &mut self.keys)
        else {
            return Ok(None);
        };
        Setup::decode(&open_packet(opener, sealed)?).map(Some)
    }

    /// Returns the socket of one whose first packet has come.
    pub fn into_sealed(self) -> Result<SealedSocket> {
        let (sealer, opener) = self.keys.ok_or(Error::Ended)?;
        Ok(SealedSocket {
            socket: self.socket,
            sealer,
            opener,
        })
    }
}
