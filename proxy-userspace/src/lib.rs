//! A Kubernetes service proxy on eBPF.
//!
//! Everything flows one way: source, model, plan, writer, kernel.

pub mod model;
pub mod plan;
