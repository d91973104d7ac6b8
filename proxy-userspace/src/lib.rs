//! A Kubernetes service proxy on eBPF.
//!
//! Everything flows one way: source, model, plan, datapath.

mod admin;
pub mod agent;
pub mod cli;
pub mod config;
pub mod datapath;
mod document;
mod heap;
mod http;
mod kube_proxy;
pub mod logging;
pub mod metrics;
pub mod model;
pub mod network;
mod observe;
mod outlier;
mod pace;
pub mod plan;
pub mod source;
#[cfg(test)]
mod testing;
