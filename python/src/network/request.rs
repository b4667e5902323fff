//! The class `Request`.

use gdr_window::rdma;
use pyo3::{exceptions::PyTimeoutError, intern, prelude::*};

use super::waits;
use crate::{arguments, errors::OrRaise, exit};

/// A read, a write or a notification that is under way. Call `wait`, or await it under asyncio.
///
/// If it is dropped, it runs on and keeps its arrays alive. Once it has ended in any way, the
/// network touches them no more. After a failure, some of its bytes may have moved.
#[pyclass(frozen, weakref, module = "gdr_window")]
pub struct Request {
    pub(super) request: rdma::Request,
    /// It keeps the endpoint among those that are closed at exit.
    pub(super) _endpoint: Py<PyAny>,
}

#[pymethods]
impl Request {
    /// Wait until it has ended, and raise its failure if it has one. After success, kernels at the
    /// receiving end see the bytes.
    ///
    /// After `timeout` seconds this raises TimeoutError, and the request runs on. A peer that is
    /// lost gives ConnectionError, which is a TimeoutError too if the peer has gone silent.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        exit::protect_this_thread();
        let timeout = arguments::timeout(timeout)?;
        let outcome = waits::in_slices(py, timeout, |slice| match self.request.wait(slice) {
            Err(rdma::Error::TimedOut { .. }) => None,
            outcome => Some(outcome),
        })?;
        let late = || {
            PyTimeoutError::new_err(format!(
                "the request has not ended in {timeout:.1?}, and runs on; wait again, or cancel it"
            ))
        };
        outcome.ok_or_else(late)?.or_raise()
    }

    /// Say whether it has ended. `wait` then tells at once whether it has succeeded.
    fn done(&self) -> bool {
        self.request.is_done()
    }

    /// End it, and say whether that has made it fail. If not, it had ended, or its notification was
    /// on its way.
    ///
    /// This waits for the bytes that are on the wire. If the peer meanwhile stays silent for a
    /// tenth of the endpoint's timeout, within 1 to 5 seconds, the connection ends. A write's bytes
    /// that such a peer already holds may still land.
    fn cancel(&self, py: Python) -> bool {
        py.detach(|| self.request.cancel())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        exit::protect_this_thread();
        let py = this.py();
        py.import(intern!(py, "gdr_window._awaiting"))?
            .call_method1(intern!(py, "outcome"), (this,))?
            .call_method0(intern!(py, "__await__"))
    }

    fn __repr__(&self) -> String {
        let state = if self.done() {
            "has ended"
        } else {
            "is under way"
        };
        format!("<gdr_window.Request that {state}>")
    }
}
