//! The tc path's flows, and its knowledge of conntrack's.

pub mod markers;
pub mod table;
