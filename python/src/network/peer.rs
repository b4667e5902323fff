//! The class `Peer`.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    rc::Rc,
};

use gdr_window::rdma::{self, Counters, Plan, limits};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyTuple};

use super::{
    operands::Marks,
    parts::{Part, message, parts},
    request::Request,
    waits,
};
use crate::{errors::OrRaise, exit};

/// Checking more rows than this takes long enough for other threads to gain by the GIL.
const MANY_ROWS: usize = 1000;

pub fn counters(counters: Counters) -> BTreeMap<&'static str, u64> {
    BTreeMap::from([
        ("bytes_sent", counters.bytes_sent),
        ("bytes_received", counters.bytes_received),
        ("requests", counters.requests),
        ("retries", counters.retries),
        ("failures", counters.failures),
    ])
}

/// Another endpoint that is connected to ours. Either end may make requests, from any thread.
///
/// Objects for the same connection are equal. Dropping them does not end it, since the peer may go
/// on using it.
#[pyclass(frozen, weakref, eq, hash, module = "gdr_window")]
pub struct Peer {
    pub(super) peer: rdma::Peer,
    /// It keeps the endpoint among those that are closed at exit.
    pub(super) endpoint: Py<PyAny>,
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.peer == other.peer
    }
}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.peer.hash(hasher);
    }
}

impl Peer {
    fn submit(&self, py: Python, plan: Plan, marks: Marks, rows: usize) -> PyResult<Request> {
        let submit = || {
            self.peer
                .submit(marks.0.into_iter().fold(plan, Plan::after))
        };
        let request = if rows > MANY_ROWS {
            py.detach(submit)
        } else {
            submit()
        };
        Ok(Request {
            request: request.or_raise()?,
            _endpoint: self.endpoint.clone_ref(py),
        })
    }

    fn copy(
        &self,
        py: Python,
        is_read: bool,
        parts: Vec<Part>,
        notify: Option<&Bound<PyAny>>,
        wait: Option<bool>,
    ) -> PyResult<Request> {
        let mut plan = if is_read { Plan::read() } else { Plan::write() };
        let mut marks = Marks::default();
        let mut count = 0;
        for Part { name, local, rows } in parts {
            let local = marks.operand(&local, is_read, wait)?;
            count += rows.as_ref().map_or(1, |rows| rows.len());
            if count > limits::ROWS {
                // Rows that many parts share are not copied for the rest of them.
                return Err(PyValueError::new_err(format!(
                    "invalid request: it has over {} rows, which is the limit",
                    limits::ROWS
                )));
            }
            plan = match rows {
                Some(rows) => plan.rows(name, local, Rc::unwrap_or_clone(rows)),
                None => plan.whole(name, local),
            };
        }
        if let Some(notify) = notify {
            plan = plan.notify(message(notify)?);
        }
        self.submit(py, plan, marks, count)
    }
}

#[pymethods]
impl Peer {
    /// Its address and port.
    #[getter]
    fn address(&self) -> String {
        self.peer.info().peer.to_string()
    }

    /// What carries the bytes of large requests: "verbs" or "tcp".
    #[getter]
    fn transport(&self) -> String {
        self.peer.info().transport.to_string()
    }

    /// Whether those bytes are encrypted. Over verbs they never are.
    #[getter]
    fn encrypted(&self) -> bool {
        self.peer.info().is_encrypted
    }

    /// Whether the connection has not been found to have ended. After that, connect again.
    #[getter]
    fn connected(&self) -> bool {
        self.peer.is_connected()
    }

    /// Begin to copy from the peer's array `name` to the contiguous array `local`, and return the
    /// Request. Either array may be on a GPU or in host memory.
    ///
    /// `ranges` is an (n, 3) array of integers, or a list of triples. Each row is an offset in
    /// `local`, an offset in the peer's array and a length, all in bytes. Rows take effect as if in
    /// order. With no `ranges` the whole array moves, and the sizes must agree.
    ///
    /// For several arrays in one request, give only a dictionary from names to local arrays, or a
    /// list of (name, local) or (name, local, ranges). `ranges` then serves each that has none.
    ///
    /// The peer gets the bytes `notify` once the request has succeeded, and never otherwise. The
    /// request follows each local array's current stream without blocking you, unless `wait` is
    /// False. Requests have no order among themselves.
    ///
    /// Before any byte moves, the request fails with KeyError for an unknown name, IndexError for a
    /// row out of range, ValueError for sizes that differ, or PermissionError for a write to a
    /// read-only array. The connection stays usable.
    #[pyo3(signature = (name, local=None, ranges=None, *, notify=None, wait=None))]
    fn read<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        local: Option<&Bound<'py, PyAny>>,
        ranges: Option<&Bound<'py, PyAny>>,
        notify: Option<&Bound<'py, PyAny>>,
        wait: Option<bool>,
    ) -> PyResult<Request> {
        exit::protect_this_thread();
        self.copy(name.py(), true, parts(name, local, ranges)?, notify, wait)
    }

    /// Begin to copy from `local` to the peer's array `name`. The arguments are those of `read`.
    /// Leave `local` unchanged until the request has ended.
    #[pyo3(signature = (name, local=None, ranges=None, *, notify=None, wait=None))]
    fn write<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        local: Option<&Bound<'py, PyAny>>,
        ranges: Option<&Bound<'py, PyAny>>,
        notify: Option<&Bound<'py, PyAny>>,
        wait: Option<bool>,
    ) -> PyResult<Request> {
        exit::protect_this_thread();
        self.copy(name.py(), false, parts(name, local, ranges)?, notify, wait)
    }

    /// Begin to send a notification by itself, and return the Request. Such notifications arrive in
    /// the order of their calls, but do not wait for other requests.
    ///
    /// It follows the current streams of PyTorch and CuPy without blocking you, unless `wait` is
    /// False. So a peer that reads once it has been told gets finished bytes.
    #[pyo3(signature = (message, *, wait=true))]
    fn notify(&self, message: &Bound<PyAny>, wait: bool) -> PyResult<Request> {
        let py = message.py();
        let plan = Plan::write().notify(self::message(message)?);
        let mut marks = Marks::default();
        if wait {
            marks.add_current_streams(py)?;
        }
        self.submit(py, plan, marks, 0)
    }

    /// Return the names that the peer has exposed, with their sizes in bytes.
    fn names(&self, py: Python) -> PyResult<BTreeMap<String, u64>> {
        let peer = self.peer.clone();
        let names = waits::aside(py, move || peer.names())?.or_raise()?;
        Ok(names
            .into_iter()
            .map(|listing| (listing.name, listing.len))
            .collect())
    }

    /// Return what this connection has done so far, as `Endpoint.counters` does.
    fn counters(&self) -> BTreeMap<&'static str, u64> {
        counters(self.peer.counters())
    }

    /// End the connection, and return once the network touches none of its requests' arrays. Those
    /// that are under way fail, but notifications get a second to arrive.
    fn close(&self, py: Python) {
        py.detach(|| self.peer.close());
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<PyTuple>) {
        self.close(exception.py());
    }

    fn __repr__(&self) -> String {
        format!(
            "<gdr_window.Peer at {} over {}>",
            self.address(),
            self.transport()
        )
    }
}
