//! The kernel programs, packet by packet. These tests need root.
//!
//! The real bytecode runs in a network namespace with no uplink. Each packet that
//! comes out is compared, byte for byte, with one that `etherparse` has built.

mod bystanders;
mod clashes;
mod devices;
mod fragments;
mod frames;
mod icmp_errors;
mod lifetimes;
mod markers;
mod pins;
mod rig;
mod schedulers;
mod stepping_aside;
mod table;
mod translation;
