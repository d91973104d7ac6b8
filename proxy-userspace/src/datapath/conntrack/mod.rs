//! The kernel's connection table, which holds the conntrack path's flows.

mod frontends;
mod loads;
mod markers;
mod netlink;
mod parameters;
mod stale;
mod worker;

pub use self::frontends::Frontends;
pub use self::markers::{Markers, Marking};
pub use self::netlink::{Conntrack, Entry, Translation};
pub use self::parameters::{parameter, usage};
pub use self::worker::{Chore, Chores};
