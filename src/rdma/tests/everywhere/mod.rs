//! Whole connections, from their first socket on. Each test runs over the fabric in memory, TCP and
//! Soft-RoCE.

mod damage;
mod endpoints;
mod fallback;
mod grants;
mod proxy;
mod strangers;
mod use_cases;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    sync::mpsc,
    thread::JoinHandle,
};

use super::{fabric::Cables, *};
use crate::rdma::transport::{Dialler, NewLink, Rdma, verbs::Ibverbs};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fabric {
    Memory,
    Tcp,
    SoftRoce,
}

pub(super) fn key() -> Key {
    Key::new(&[26; 32]).unwrap()
}

impl Fabric {
    fn rdma(self) -> &'static dyn Rdma {
        if self == Self::SoftRoce {
            &Ibverbs
        } else {
            &Cables
        }
    }

    fn transport(self) -> Transport {
        if self == Self::Tcp {
            Transport::Tcp
        } else {
            Transport::Verbs
        }
    }

    pub fn options(self) -> Options {
        Options::over(self.rdma())
            .key(&key())
            .transport(self.transport())
            .sockets(2)
            .timeout(PATIENT)
    }

    /// Outside the guest, the address of its Soft-RoCE device would be a stranger's.
    pub fn any_port(self) -> SocketAddr {
        if self != Self::SoftRoce {
            return (Ipv4Addr::LOCALHOST, 0).into();
        }
        let parent = fs::read_to_string("/sys/class/infiniband/rxe0/parent");
        assert!(
            parent.is_ok_and(|name| name.trim() == "rd0"),
            "this is not the guest of .ci/rdma"
        );
        ([192, 0, 2, 1], 0).into()
    }

    /// A timeout that a healthy peer keeps, even in an emulated guest.
    fn brief(self) -> Duration {
        Duration::from_millis(if self == Self::SoftRoce { 5000 } else { 1500 })
    }

    /// Returns a link on which a test can post anything.
    fn dial(self, address: SocketAddr) -> NewLink {
        let settings = Settings {
            transport: Some(self.transport()),
            timeout: PATIENT,
            ..Settings::default()
        };
        let sleeper = &Sleeper::new(None).unwrap();
        let dialler = Dialler {
            settings: &settings,
            key: &key(),
            rdma: self.rdma(),
            sleeper,
            meter: &Meter::default(),
        };
        dialler.dial(&[address]).unwrap()
    }
}

/// Makes each of these functions a test on every fabric.
macro_rules! on_every_fabric {
    ($($test:ident),* $(,)?) => {
        mod memory {
            $(#[test] fn $test() { super::$test(super::Fabric::Memory) })*
        }
        mod tcp {
            $(#[test] fn $test() { super::$test(super::Fabric::Tcp) })*
        }
        mod soft_roce {
            $(
                #[test]
                #[ignore = "needs Soft-RoCE: run .ci/rdma"]
                fn $test() { super::$test(super::Fabric::SoftRoce) }
            )*
        }
    };
}
use on_every_fabric;

pub(super) fn simulated_gpu() -> Gpu {
    Gpu::builder()
        .sim(&Sim::new().unwrap())
        .budget(4 * MIB)
        .open()
        .unwrap()
}

/// Sends bytes that follow from their tag, and are checked by a `Station`.
fn send_tagged(sender: &mut Sender, tag: u64, len: u64) -> Result<Report> {
    sender.send_bytes_with(&frame_bytes(tag, len), Outgoing::new().tag(tag))
}

/// A server on a thread of its own, which checks every byte of each transfer that it is told has
/// arrived. One healthy sender is connected to it throughout.
pub(super) struct Station {
    pub address: SocketAddr,
    pub gpu: Gpu,
    /// Why each handshake or connection has failed.
    failures: mpsc::Receiver<Error>,
    healthy: Sender,
    canceller: Canceller,
    thread: Option<JoinHandle<()>>,
}

impl Station {
    pub fn new(fabric: Fabric) -> Self {
        Self::with(fabric, fabric.options())
    }

    pub fn with(fabric: Fabric, options: Options) -> Self {
        let gpu = simulated_gpu();
        let canceller = Canceller::new().unwrap();
        let server = options
            .canceller(&canceller)
            .serve(&gpu, fabric.any_port())
            .unwrap();
        let address = server.address();
        let (failed, failures) = mpsc::channel();
        let served = gpu.clone();
        let thread = Some(thread::spawn(move || Self::serve(server, &served, &failed)));
        let healthy = fabric.options().connect_from_host(address).unwrap();
        Self {
            address,
            gpu,
            failures,
            healthy,
            canceller,
            thread,
        }
    }

    fn serve(mut server: Server, gpu: &Gpu, failed: &mpsc::Sender<Error>) {
        let mut buffers = std::collections::HashMap::new();
        while let Ok(Some(event)) = server.next_event(Duration::MAX) {
            match event {
                Event::Offered { connection, offer } => {
                    let buffer = gpu.alloc(offer.len + 2).unwrap();
                    buffer.fill(.., MARK).unwrap();
                    server.receive(connection, &buffer, 1..).unwrap();
                    buffers.insert(connection, buffer);
                }
                Event::Received { connection, report } => {
                    let expected =
                        [&[MARK], &*frame_bytes(report.tag, report.len), &[MARK]].concat();
                    assert!(
                        read(&buffers[&connection], 0, report.len + 2) == expected,
                        "{report:?}"
                    );
                }
                Event::Closed { connection, error } => {
                    if let Some(buffer) = buffers.remove(&connection) {
                        assert_eq!(
                            [0, buffer.len() - 1].map(|at| read(&buffer, at, 1)),
                            [[MARK]; 2]
                        );
                    }
                    _ = error.map(|error| failed.send(error));
                }
                Event::HandshakeFailed { error, .. } => _ = failed.send(error),
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn next_failure(&self) -> Error {
        self.failures
            .recv_timeout(PATIENT)
            .expect("the server reports a failure")
    }

    #[track_caller]
    pub fn check_healthy(&mut self) {
        send_tagged(&mut self.healthy, 1, 1000).unwrap();
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.canceller.cancel();
        let ended = self.thread.take().unwrap().join();
        assert!(thread::panicking() || ended.is_ok());
    }
}
