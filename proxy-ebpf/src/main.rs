//! The kernel programs of ebpf-proxy. `docs/architecture.md` follows a packet
//! through them.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(
    internal_features,
    reason = "the BPF target has no stable atomic read-modify-write"
)]

#[macro_use]
mod sys;

mod flows;
mod maps;
mod packet;
mod programs;
mod report;
mod select;
mod shortcut;
