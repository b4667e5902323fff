//! The classes `Endpoint` and `Notification`.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use gdr_window::rdma::{self, Exposure, Mode, Options, Transport};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyTuple},
};

use super::{
    operands::Marks,
    peer::{Peer, counters},
    waits,
};
use crate::{
    arguments::{self, choice, unsigned},
    errors::OrRaise,
    exit,
};

const TRANSPORTS: [(&str, Option<Transport>); 3] = [
    ("auto", None),
    ("verbs", Some(Transport::Verbs)),
    ("tcp", Some(Transport::Tcp)),
];
const MODES: [(&str, Mode); 4] = [
    ("auto", Mode::Auto),
    ("direct", Mode::Direct),
    ("staged", Mode::Staged),
    ("host", Mode::Host),
];

/// Returns the weak set of endpoints. They are closed at exit, so that their last notifications
/// arrive, and their threads stop before CUDA does.
fn live_endpoints(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static LIVE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let live = LIVE.get_or_try_init(py, || {
        py.import("atexit")?
            .call_method1("register", (wrap_pyfunction!(close_all, py)?,))?;
        py.import("weakref")?
            .call_method0("WeakSet")
            .map(Bound::unbind)
    })?;
    Ok(live.bind(py))
}

static IS_EXITING: AtomicBool = AtomicBool::new(false);

#[pyfunction]
fn close_all(py: Python) -> PyResult<()> {
    IS_EXITING.store(true, Relaxed);
    for endpoint in live_endpoints(py)?.call_method0("copy")?.try_iter()? {
        endpoint?.cast::<Endpoint>()?.get().close(py);
    }
    Ok(())
}

/// A message from a peer. From `Endpoint.next_notification`.
#[pyclass(frozen, get_all, module = "gdr_window")]
pub struct Notification {
    /// The peer's own bytes.
    message: Py<PyBytes>,
    /// Who has sent it. This end may make requests of it too.
    peer: Py<Peer>,
}

#[pymethods]
impl Notification {
    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!(
            "<gdr_window.Notification {}>",
            self.message.bind(py).repr()?
        ))
    }
}

/// Exposes arrays to peers by name, and reads and writes theirs. Its own threads serve the peers.
///
/// With an `address` such as "127.0.0.1:0" it listens, for peers that have its `ticket` or the
/// shared key. That key is `key`, or else GDR_WINDOW_KEY, or else ~/.config/gdr-window/key. One
/// that listens on every address needs `advertise`: the host that its ticket is to name.
///
/// It uses RDMA where both ends can, and otherwise encrypted TCP. `transport` insists on "verbs" or
/// "tcp", and `plaintext` at both ends turns the encryption off. `timeout` is how many seconds a
/// peer may be silent. With `wait_for_listener`, `connect` tries again for that long while nothing
/// listens. The other arguments are those of Rust's `rdma::Options`.
///
/// It closes at `close()`, at the end of its `with` block, when the program exits, or once it and
/// its peers have been dropped and their requests have ended.
#[pyclass(frozen, weakref, module = "gdr_window")]
pub struct Endpoint {
    endpoint: Option<rdma::Endpoint>,
    advertised_ticket: Option<String>,
}

impl Drop for Endpoint {
    /// The last handle's drop may wait for peers, so it must not hold the GIL.
    fn drop(&mut self) {
        let endpoint = self.endpoint.take();
        Python::attach(|py| py.detach(|| drop(endpoint)));
    }
}

impl Endpoint {
    fn endpoint(&self) -> &rdma::Endpoint {
        self.endpoint.as_ref().expect("only the drop takes it")
    }
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (
        address=None, *, advertise=None, key=None, transport="auto", plaintext=false, timeout=30.0,
        wait_for_listener=false, sockets=None, max_connections=None, mode="auto",
        traffic_class=None, pcie_mapping=false
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new<'py>(
        py: Python<'py>,
        address: Option<&str>,
        advertise: Option<&str>,
        key: Option<&str>,
        transport: &str,
        plaintext: bool,
        timeout: Option<f64>,
        wait_for_listener: bool,
        sockets: Option<&Bound<PyAny>>,
        max_connections: Option<&Bound<PyAny>>,
        mode: &str,
        traffic_class: Option<&Bound<PyAny>>,
        pcie_mapping: bool,
    ) -> PyResult<Bound<'py, Self>> {
        exit::protect_this_thread();
        let mut options = Options::new()
            .plaintext(plaintext)
            .timeout(arguments::timeout(timeout)?)
            .wait_for_listener(wait_for_listener)
            .mode(choice("mode", mode, &MODES)?)
            .pcie_mapping(pcie_mapping);
        if let Some(transport) = choice("transport", transport, &TRANSPORTS)? {
            options = options.transport(transport);
        }
        if let Some(key) = key {
            options = options.key(&key.parse::<rdma::Key>().or_raise()?);
        }
        if let Some(count) = sockets {
            options = options.sockets(unsigned::<_, PyValueError>(count, "the socket count", 64)?);
        }
        if let Some(limit) = max_connections {
            options = options.max_connections(unsigned::<_, PyValueError>(
                limit,
                "the connection limit",
                usize::MAX,
            )?);
        }
        if let Some(class) = traffic_class {
            options = options.traffic_class(unsigned::<_, PyValueError>(
                class,
                "the traffic class",
                u8::MAX,
            )?);
        }
        let endpoint = py.detach(|| match address {
            Some(address) => rdma::Endpoint::listen(&options, &address.parse()?),
            None => rdma::Endpoint::new(&options),
        });
        let endpoint = endpoint.or_raise()?;
        let advertised_ticket = advertise.map(|host| endpoint.ticket_advertising(host));
        let this = Self {
            advertised_ticket: advertised_ticket.transpose().or_raise()?,
            endpoint: Some(endpoint),
        };
        let this = Bound::new(py, this)?;
        live_endpoints(py)?.call_method1("add", (&this,))?;
        Ok(this)
    }

    /// The address that it listens on, with the port that it got; or None.
    #[getter]
    fn address(&self) -> Option<String> {
        self.endpoint().address().map(|address| address.to_string())
    }

    /// A string with its address and a secret, for a peer's `connect`.
    ///
    /// A ticket is a password: whoever has it can use all that this endpoint exposes.
    #[getter]
    fn ticket(&self) -> PyResult<String> {
        self.advertised_ticket
            .clone()
            .map_or_else(|| self.endpoint().ticket().or_raise(), Ok)
    }

    /// Connect to another endpoint, and return the Peer. `target` is its ticket, or "host:port" if
    /// both have the shared key.
    fn connect(this: Bound<Self>, target: String) -> PyResult<Peer> {
        exit::protect_this_thread();
        let endpoint = this.get().endpoint().clone();
        Ok(Peer {
            peer: waits::aside(this.py(), move || endpoint.connect(&target))?.or_raise()?,
            endpoint: this.into_any().unbind(),
        })
    }

    /// Let every peer read a contiguous array under `name`, and with `writable` write to it too. It
    /// may be on a GPU or in host memory. This pins nothing, and keeps the array alive.
    ///
    /// Their requests wait for the work that is on the array's current stream now, unless `wait` is
    /// False. Once a tensor has lost those bytes, as to `resize_` or a new `data`, they fail. A CPU
    /// tensor can no longer be resized, as after its `numpy()`.
    #[pyo3(signature = (name, array, *, writable=false, wait=None))]
    fn expose(
        &self,
        name: &str,
        array: &Bound<PyAny>,
        writable: bool,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let mut marks = Marks::default();
        let exposure = Exposure::new(marks.operand(array, writable, wait)?).writable(writable);
        let exposure = marks.0.into_iter().fold(exposure, Exposure::after);
        self.endpoint().expose(name, exposure).or_raise()
    }

    /// Take a name back, and return once the network touches its array no more. Requests that are
    /// using it fail. A peer that has stalled in one loses its connection.
    fn withdraw(&self, py: Python, name: &str) -> PyResult<()> {
        py.detach(|| self.endpoint().withdraw(name)).or_raise()
    }

    /// Return the oldest Notification, or None if there is none within `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn next_notification(
        this: Bound<Self>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Notification>> {
        exit::protect_this_thread();
        let py = this.py();
        let endpoint = this.get().endpoint();
        let next = |slice| match endpoint.next_notification(slice) {
            // A daemon thread that is waiting here should not print an error at exit.
            Err(_) if IS_EXITING.load(Relaxed) => {
                thread::sleep(slice);
                None
            }
            next => next.transpose(),
        };
        let Some(next) = waits::in_slices(py, arguments::timeout(timeout)?, next)?
            .transpose()
            .or_raise()?
        else {
            return Ok(None);
        };
        let peer = Peer {
            peer: next.peer,
            endpoint: this.into_any().unbind(),
        };
        Ok(Some(Notification {
            message: PyBytes::new(py, &next.message).unbind(),
            peer: Py::new(py, peer)?,
        }))
    }

    /// Return what its connections have done so far. The keys are "bytes_sent", "bytes_received",
    /// "requests", "retries" and "failures".
    fn counters(&self) -> BTreeMap<&'static str, u64> {
        counters(self.endpoint().counters())
    }

    /// Stop listening, end every connection and withdraw every name. On return, the network touches
    /// none of their arrays.
    fn close(&self, py: Python) {
        py.detach(|| self.endpoint().close());
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<PyTuple>) {
        self.close(exception.py());
    }

    fn __repr__(&self) -> String {
        let place = self.address().map(|address| format!(" at {address}"));
        format!("<gdr_window.Endpoint{}>", place.unwrap_or_default())
    }
}
