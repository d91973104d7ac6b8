//! A Kubernetes service proxy on eBPF.
//!
//! Everything flows one way: source, model, plan, writer, kernel.

pub mod agent;
pub mod cli;
pub mod config;
mod document;
mod ejection;
mod handover;
mod heap;
pub mod hooks;
pub mod http;
pub mod kernel;
pub mod logging;
pub mod metrics;
pub mod model;
pub mod network;
pub mod plan;
pub mod source;
#[cfg(test)]
mod testing;
pub mod writer;
