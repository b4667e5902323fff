//! Endpoints, their requests and their notifications.

mod access;
mod agents;
mod lifetimes;
mod model;
mod requests;
mod rogue;

use std::sync::Mutex;

use super::{proxy::Proxy, *};

/// Two endpoints that are connected, each with a GPU of its own.
struct Pair {
    owner: Endpoint,
    caller: Endpoint,
    /// The owner, as the caller sees it.
    peer: Peer,
    gpus: [Gpu; 2],
}

impl Pair {
    fn new(fabric: Fabric) -> Self {
        Self::with(fabric, &fabric.options())
    }

    fn with(fabric: Fabric, options: &Options) -> Self {
        let owner = Endpoint::listen(options, &fabric.any_port().into()).unwrap();
        let caller = Endpoint::new(options).unwrap();
        Self {
            peer: caller.connect(&owner.ticket().unwrap()).unwrap(),
            owner,
            caller,
            gpus: [(); 2].map(|()| simulated_gpu()),
        }
    }

    /// Exposes a writable buffer that holds `pattern(len)`.
    fn expose(&self, name: &str, len: u64) -> Buffer {
        let buffer = holding(&self.gpus[0], &pattern(len));
        self.owner
            .expose(name, Exposure::new(&buffer).writable(true))
            .unwrap();
        buffer
    }

    /// Returns a buffer of the caller's that is full of `MARK`.
    fn marked(&self, len: u64) -> Buffer {
        holding(&self.gpus[1], &vec![MARK; len as usize])
    }

    fn run(&self, plan: Plan) -> Result<()> {
        self.peer.submit(plan)?.wait(PATIENT)
    }

    fn next_message(&self) -> Option<Vec<u8>> {
        let next = self.owner.next_notification(Duration::ZERO).unwrap();
        next.map(|notification| notification.message)
    }
}

fn holding(gpu: &Gpu, bytes: &[u8]) -> Buffer {
    let buffer = gpu.alloc(bytes.len() as u64).unwrap();
    buffer.write_via(Route::Engine, 0, bytes).unwrap();
    buffer
}

fn contents(buffer: &Buffer) -> Vec<u8> {
    read(buffer, 0, buffer.len())
}

fn rows(figures: &[[u64; 3]]) -> Vec<Row> {
    bytemuck::cast_slice(figures).into()
}

/// Returns an array whose check blocks while the mutex is held, which stalls the endpoint's thread
/// as stopping its process would. The receiver hears of each check.
fn stalling(buffer: &Buffer) -> (Array, Arc<Mutex<()>>, mpsc::Receiver<()>) {
    let gate = Arc::new(Mutex::new(()));
    let (tell, checks) = mpsc::channel();
    let blocking = gate.clone();
    let array = Array::from(buffer).checked_by(move || {
        _ = tell.send(());
        blocking.lock().is_ok()
    });
    (array, gate, checks)
}
