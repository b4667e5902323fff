//! What an [`Endpoint`](super::Endpoint) takes at most. It refuses what is past these.

/// The rows of one request, over all of its parts.
pub const ROWS: usize = 1 << 21;
/// The parts of one request.
pub const PARTS: usize = 1 << 17;
/// The names that one endpoint has exposed.
pub const NAMES: usize = 1 << 17;
/// The bytes of a name, in UTF-8.
pub const NAME_LEN: usize = 512;
/// The bytes of a notification's message.
pub const MESSAGE_LEN: usize = 4 << 20;
/// The notifications that are queued at one endpoint, or belong to requests that are under way.
pub const NOTIFICATIONS: usize = 1 << 18;
/// The bytes of all of their messages.
pub const NOTIFICATION_BYTES: usize = 64 << 20;
