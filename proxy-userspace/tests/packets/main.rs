//! The kernel programs, packet by packet. These tests need root.
//!
//! The real bytecode runs in a network namespace with no uplink. Each packet that
//! comes out is compared, byte for byte, with one that `etherparse` has built.

mod rig;
mod translation;
