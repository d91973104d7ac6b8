//! A Kubernetes service proxy on eBPF.
//!
//! Everything flows one way: source, model, plan, writer, kernel.

pub mod config;
mod document;
pub mod http;
pub mod logging;
pub mod metrics;
pub mod model;
pub mod plan;
pub mod source;
#[cfg(test)]
mod testing;
