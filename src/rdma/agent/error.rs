//! What can go wrong in an agent.

use std::sync::Arc;

use crate::rdma;

/// The result of a call on an agent.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each check of a failed transfer gives a clone of its error.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The connection to an agent has ended, or cannot be made.
    #[error("the agent {agent:?} cannot be reached: {cause}")]
    Unreachable {
        /// Its name.
        agent: String,
        /// What became of the connection.
        cause: Arc<rdma::Error>,
    },

    /// No agent of this name has been added, or it has been removed.
    #[error("the agent {0:?} is not known; load its metadata")]
    UnknownAgent(String),

    /// A transfer names a region that this agent no longer has.
    #[error(
        "the transfer names memory that has been deregistered, or whose metadata has been unloaded; prepare its descriptors again"
    )]
    UnknownRegion,

    /// A transfer names a region that its peer no longer has.
    #[error(
        "the agent {0:?} has deregistered or replaced that memory; remove the agent, and load its new metadata"
    )]
    Deregistered(String),

    /// Any other failure. A connection that was in use stays usable.
    #[error(transparent)]
    Endpoint(Arc<rdma::Error>),
}

impl Error {
    pub(super) fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        rdma::Error::invalid(what, reason).into()
    }
}

impl From<rdma::Error> for Error {
    fn from(error: rdma::Error) -> Self {
        Self::Endpoint(error.into())
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        rdma::Error::from(error).into()
    }
}
