//! Checks a copy, and sends it along its route.

use std::ops::Range;

use super::{BufferState, HostData, Route, costs::READ_CROSSOVER, mapped};
use crate::{
    error::{Error, Result},
    range,
    window::SlotGuard,
};

impl BufferState {
    /// Copies at an offset, and returns the route that did it.
    #[inline]
    pub(crate) fn copy(&self, route: Route, offset: u64, data: HostData) -> Result<Route> {
        let span = range::locate(data.verb(), &self.range, offset, data.len())?;
        if span.is_empty() {
            return Ok(if route == Route::Window {
                route
            } else {
                Route::Engine
            });
        }
        self.prepare(&span)?;
        let writes = !data.is_read();
        let copied = match self.small_hit(route, &span, !writes) {
            Some(guard) => {
                data.copy(mapped::guarded(&guard, &span));
                Ok(Route::Window)
            }
            None => self
                .copy_span(route, &span, data)
                .map_err(|error| self.gpu().with_stats(error)),
        };
        if writes {
            self.record_write(span.start);
        }
        copied
    }

    /// The shortest path, for a few bytes within one resident page.
    #[inline]
    fn small_hit(&self, route: Route, span: &Range<u64>, read: bool) -> Option<SlotGuard<'_>> {
        let (window, len) = (&self.gpu().window, range::len(span));
        let small = len < READ_CROSSOVER.start && (span.start ^ (span.end - 1)) < window.page();
        let wanted = small
            && (route == Route::Window || (route == Route::Auto && self.suits_window(read, len)));
        window.hit(self.region().filter(|_| wanted)?, span.start, span)
    }

    /// Copies a checked and prepared range of device addresses.
    #[inline(never)]
    pub(super) fn copy_span(
        &self,
        route: Route,
        span: &Range<u64>,
        data: HostData,
    ) -> Result<Route> {
        let handle = &self.handle;
        match route {
            Route::Auto => self.copy_auto(span, data),
            Route::Window => {
                let timeout = handle.settings.timeout;
                handle
                    .slide(&self.cpu(timeout)?.region, span, data, timeout)
                    .map(|()| route)
            }
            Route::Engine => handle.copy_by_engine(span.start, data).map(|()| route),
        }
    }

    /// Copies from another buffer of the same GPU.
    pub(crate) fn copy_from(&self, offset: u64, source: &Self, from: &Range<u64>) -> Result<()> {
        let to = range::locate("copy", &self.range, offset, range::len(from))?;
        if !std::ptr::eq(self.gpu(), source.gpu()) {
            return Err(Error::invalid(
                "source",
                "it is on another GPU; copy through host memory",
            ));
        }
        if !range::intersect(&to, from).is_empty() {
            return Err(Error::invalid(
                "source",
                "it overlaps the destination; copy through another buffer",
            ));
        }
        if to.is_empty() {
            return Ok(());
        }
        self.prepare(&to).and_then(|()| source.prepare(from))?;
        self.handle
            .copy_within_device(to.start, from.start, range::len(from))
    }
}
