//! Builds the kernel programs on stable Rust, and sets up what that takes.
//!
//! `cargo xtask` and the agent's build script both come through here, so they
//! produce the same object and share the work.

pub mod cache;
pub mod conda;
mod linker;
pub mod process;
mod programs;
mod rust_src;
mod rustc;

pub use programs::{KernelPrograms, PACKAGE as BPF_PACKAGE, SOURCES, TARGET as BPF_TARGET};
pub use rustc::rust_version;

/// Tells the person waiting that something slow or lasting is about to happen.
pub type Announce = fn(&str);
