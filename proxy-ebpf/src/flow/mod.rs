//! The tc path's flows, its knowledge of conntrack's, and every path's handshakes.

pub mod markers;
pub mod openings;
pub mod table;
