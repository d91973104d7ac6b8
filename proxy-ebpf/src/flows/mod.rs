//! The flow table. `proxy_common::flow` describes its layout.

pub mod index;
pub mod ports;
pub mod slots;
pub mod upkeep;
