//! The kernel programs, packet by packet. These tests need root.
//!
//! The real bytecode runs in a network namespace with no uplink. Each packet that
//! comes out is compared, byte for byte, with one that `etherparse` has built.

mod bystanders;
mod clashes;
mod devices;
mod fragments;
mod icmp_errors;
mod lifetimes;
mod pins;
mod refusals;
mod rig;
mod schedulers;
mod table;
mod translation;
