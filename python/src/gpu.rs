//! The class `Gpu`.

use std::sync::Arc;

use gdr_window::sim::Sim;
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{IntoPyDict, PyDict, PyString},
};

use crate::{
    arguments::{Size, unsigned},
    buffer::Buffer,
    errors::OrRaise,
    exit,
    memory::Memory,
    open_gpus,
};

/// A GPU's CUDA number, or `None` for a simulated one.
struct Device(Option<u32>);

impl FromPyObject<'_, '_> for Device {
    type Error = PyErr;

    fn extract(device: Borrowed<PyAny>) -> PyResult<Self> {
        let Ok(text) = device.cast::<PyString>() else {
            return unsigned::<_, PyValueError>(&device, "a GPU's number", u32::MAX)
                .map(Some)
                .map(Self);
        };
        let text = text.to_str()?;
        let name = text.trim().to_ascii_lowercase();
        match name.strip_prefix("cuda:").unwrap_or(&name).parse() {
            Ok(index) => Ok(Self(Some(index))),
            Err(_) if name == "sim" => Ok(Self(None)),
            Err(_) => Err(PyValueError::new_err(format!(
                r#"the device must be a number such as 0, or "sim", not {text:?}"#
            ))),
        }
    }
}

/// Open a GPU by its CUDA number, or with "sim" a new simulated RTX A4000, which needs no hardware.
///
/// `budget` is the most BAR1 that this process may hold on the GPU, in bytes or as text such as
/// "220M". By default it leaves some for other programs. `threads` is the most worker threads that
/// help with a large copy.
///
/// `adopt` and `copy` open a GPU by themselves, or use the settings with which you last opened it.
/// A real GPU stays open until the process exits, and its budget can then only be lowered.
#[pyclass(frozen, weakref, module = "gdr_window")]
pub struct Gpu {
    gpu: gdr_window::Gpu,
    index: Option<u32>,
}

#[pymethods]
impl Gpu {
    #[new]
    #[pyo3(
        signature = (device=Device(Some(0)), *, budget=None, threads=None),
        text_signature = "(device=0, *, budget=None, threads=None)"
    )]
    fn new(
        py: Python,
        device: Device,
        budget: Option<Size>,
        threads: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        exit::protect_this_thread();
        let mut builder = gdr_window::Gpu::builder();
        let budget = budget.map(|size| size.0);
        if let Some(threads) = threads {
            let threads = unsigned::<_, PyValueError>(threads, "the number of threads", 256)?;
            builder = builder.threads(threads);
        }
        let gpu = if let Some(index) = device.0 {
            open_gpus::open(py, index, builder, budget)?
        } else {
            if let Some(bytes) = budget {
                builder = builder.budget(bytes);
            }
            builder.sim(&Sim::new().or_raise()?).open().or_raise()?
        };
        Ok(Self {
            gpu,
            index: device.0,
        })
    }

    /// The card's name.
    #[getter]
    fn name(&self) -> &str {
        self.gpu.name()
    }

    /// Whether the GPU is simulated.
    #[getter]
    fn is_simulated(&self) -> bool {
        self.gpu.is_simulated()
    }

    /// Allocate a Buffer with unspecified contents. The size is in bytes, or is text such as "8G".
    ///
    /// A real GPU rounds the memory up to 2 MiB. If it has too little, this raises MemoryError.
    ///
    /// Once a buffer has been exported or has told its `device_ptr`, its copies wait for the
    /// current streams of PyTorch and CuPy, unless `wait` is False. Its memory is then freed only
    /// after the kernels that are queued when it goes; `Buffer.free_now` does not wait for those.
    #[pyo3(signature = (nbytes, *, wait=true))]
    fn alloc(&self, py: Python, nbytes: Size, wait: bool) -> PyResult<Buffer> {
        let buffer = py.detach(|| self.gpu.alloc(nbytes.0)).or_raise()?;
        Buffer::new(py, Arc::new(Memory::allocated(buffer, self.index)), wait)
    }

    /// Return what this process holds and has done on the GPU. The keys are the fields of Rust's
    /// `Stats`, such as "budget", "mapped", "peak_mapped", "leased" and "allocated", which are all
    /// in bytes.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.gpu.stats();
        macro_rules! fields {
            ($($field:ident)*) => { [$((stringify!($field), stats.$field)),*] };
        }
        let fields = fields!(
            budget limit mapped peak_mapped leased slots hits misses maps maps_ahead unmaps evictions refusals
            allocated pending_free engine_bytes kernel_bytes staging page_lock_failures
        );
        fields.into_py_dict(py)
    }

    /// Load the kernel that speeds up batches of small ranges. This waits for every kernel on the
    /// GPU, and holds up other threads' CUDA calls meanwhile.
    ///
    /// A batch loads it by itself if it finds the GPU idle. It cannot tell that before driver 555,
    /// or once the process has made a CUDA graph. In such a program, or one that keeps the GPU
    /// busy, call this at the start.
    fn load_kernel(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.gpu.load_kernel()).or_raise()
    }

    /// Give back all BAR1 space that is not leased.
    fn trim(&self, py: Python) {
        py.detach(|| self.gpu.trim());
    }

    fn __repr__(&self) -> String {
        let number = self
            .index
            .map(|index| format!(" {index}"))
            .unwrap_or_default();
        format!("<gdr_window.Gpu{number}: {}>", self.name())
    }
}
