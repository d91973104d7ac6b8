//! Map layouts and logic shared by the kernel programs and the agent.
//!
//! Every key and value is defined here, once. They are stored data: a change
//! to any of them needs a new [`LAYOUT_VERSION`] and a migration in the agent.
//! Ports and other numbers are in host byte order, so that `bpftool map dump`
//! shows them as people write them.
#![cfg_attr(not(test), no_std)]

#[macro_use]
mod layout;

pub mod checksum;
pub mod counters;
pub mod dsr;
pub mod fast;
pub mod flow;
pub mod hashing;
pub mod kernel;
pub mod net;
pub mod node;
pub mod opening;
pub mod outlier;
pub mod policy;
pub mod prefilter;
pub mod readout;
pub mod report;
pub mod service;
pub mod split;
pub mod tcp;
pub mod time;

/// The version of the pinned maps' names, keys, values and hash functions.
pub const LAYOUT_VERSION: u32 = 2;
