//! The kernel's connection table, which holds the conntrack path's flows.

mod events;
mod frontends;
mod loads;
mod markers;
mod netlink;
mod stale;
mod worker;

pub use self::events::new_connections;
pub use self::frontends::Frontends;
pub use self::markers::{Markers, Marking};
pub use self::netlink::{Conntrack, Entry, Established, Translation, Zone};
pub use self::worker::{Chore, Chores};
pub use super::sysctl::{parameter, usage};
