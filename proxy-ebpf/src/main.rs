//! The kernel programs of ebpf-proxy. `docs/architecture.md` follows a packet
//! through them.
//!
//! ```text
//! sys <- maps, packet <- report <- counters <- flow <- lb <- retry <- sock, tc, fast <- dsr <- netfilter <- programs
//! ```
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics, stmt_expr_attributes)]
#![expect(
    internal_features,
    reason = "the BPF target has no stable atomic read-modify-write"
)]

#[macro_use]
mod sys;

mod counters;
mod dsr;
mod fast;
mod flow;
mod lb;
mod maps;
mod netfilter;
mod packet;
mod programs;
mod report;
mod retry;
mod sock;
mod tc;
