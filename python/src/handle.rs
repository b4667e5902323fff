//! A value that Python code can close while other threads are using it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::{exceptions::PyValueError, prelude::*};

use crate::exit;

/// Calls that are under way keep the value until they return. The lock is taken only while the GIL
/// is held, so a fork never finds it locked.
pub struct Handle<T>(Mutex<Option<Arc<T>>>);

impl<T> Handle<T> {
    pub fn new(value: Arc<T>) -> Self {
        Self(Mutex::new(Some(value)))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Arc<T>>> {
        exit::protect_this_thread();
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the value. `what` names it in the error if it is closed.
    #[inline]
    pub fn get(&self, what: &str) -> PyResult<Arc<T>> {
        self.peek()
            .ok_or_else(|| PyValueError::new_err(format!("the {what} is closed")))
    }

    /// Returns the value, unless it is closed.
    #[inline]
    pub fn peek(&self) -> Option<Arc<T>> {
        self.lock().clone()
    }

    /// Returns the value, unless it was closed already. Its drop may run Python code, so it must
    /// not come under the lock.
    pub fn close(&self) -> Option<Arc<T>> {
        self.lock().take()
    }
}
