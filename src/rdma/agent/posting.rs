//! A request that may have to wait for its connection.

use std::{
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    error::{Error, Result},
    regions::RegionId,
};
use crate::{
    process::lock,
    rdma::{self, Peer, Plan, Request},
};

enum Stage {
    Queued(Plan),
    Submitted(Request, Peer),
    Failed(Error),
}

pub(super) struct Posting {
    /// The agent that it is for.
    pub agent: String,
    /// The local regions that it uses.
    pub regions: Vec<RegionId>,
    stage: Mutex<Stage>,
}

fn cancelled() -> Stage {
    Stage::Failed(rdma::Error::Cancelled.into())
}

impl Posting {
    pub fn new(agent: &str, plan: Plan, regions: Vec<RegionId>) -> Arc<Self> {
        Arc::new(Self {
            agent: agent.into(),
            regions,
            stage: Mutex::new(Stage::Queued(plan)),
        })
    }

    /// Gives it its connection, or the reason why there is none. One that was cancelled stays so.
    pub fn submit(&self, connection: Result<&Peer, &Error>) {
        let mut stage = lock(&self.stage);
        *stage = match (mem::replace(&mut *stage, cancelled()), connection) {
            (Stage::Queued(plan), Ok(peer)) => match peer.submit(plan) {
                Ok(request) => Stage::Submitted(request, peer.clone()),
                Err(error) => Stage::Failed(error.into()),
            },
            (Stage::Queued(_), Err(error)) => Stage::Failed(error.clone()),
            (ended, _) => ended,
        };
    }

    /// Whether it has succeeded. `false` means that it is still under way.
    pub fn is_done(&self) -> Result<bool> {
        match &*lock(&self.stage) {
            Stage::Submitted(request, peer) if request.is_done() => {
                let outcome = request.wait(Duration::ZERO);
                outcome
                    .map(|()| true)
                    .map_err(|cause| self.explain(cause, peer))
            }
            Stage::Queued(_) | Stage::Submitted(..) => Ok(false),
            Stage::Failed(error) => Err(error.clone()),
        }
    }

    fn explain(&self, cause: rdma::Error, peer: &Peer) -> Error {
        let agent = self.agent.clone();
        match cause.reason() {
            rdma::Error::NotExposed { .. } => Error::Deregistered(agent),
            rdma::Error::Cancelled => cause.into(),
            _ if peer.has_ended_with(&cause) => Error::Unreachable {
                agent,
                cause: cause.into(),
            },
            _ => cause.into(),
        }
    }

    /// Waits until it has ended, for at most `timeout`, unless it is waiting for its connection.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        if let Some(request) = self.request() {
            _ = request.wait(timeout);
        }
        self.is_done()
    }

    fn request(&self) -> Option<Request> {
        match &*lock(&self.stage) {
            Stage::Submitted(request, _) => Some(request.clone()),
            Stage::Queued(_) | Stage::Failed(_) => None,
        }
    }

    /// Ends it, and returns once the network touches its memory no more.
    pub fn cancel(&self) {
        let mut stage = lock(&self.stage);
        match &*stage {
            Stage::Queued(_) => *stage = cancelled(),
            Stage::Submitted(request, _) => {
                let request = request.clone();
                drop(stage);
                request.cancel();
            }
            Stage::Failed(_) => {}
        }
    }
}
