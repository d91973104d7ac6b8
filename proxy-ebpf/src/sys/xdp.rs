//! The frame that an XDP program is given.

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers::generated::bpf_xdp_adjust_head;
use aya_ebpf::programs::XdpContext;
use proxy_common::dsr::Tunnel;

use super::route::{self, Route};
use super::skb::Plain;

#[derive(Clone, Copy)]
pub struct Frame(pub(super) *mut xdp_md);

impl Frame {
    #[inline(always)]
    pub fn of(ctx: &XdpContext) -> Self {
        Self(ctx.ctx)
    }

    #[inline(always)]
    pub fn device(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*self.0).ingress_ifindex).read_volatile() }
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        // SAFETY: as above.
        unsafe {
            (
                (&raw const (*self.0).data).read_volatile() as usize,
                (&raw const (*self.0).data_end).read_volatile() as usize,
            )
        }
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        let (start, end) = self.bounds();
        (end - start) as u32
    }

    #[inline(always)]
    fn place<T>(self, offset: u32) -> Option<usize> {
        let (start, end) = self.bounds();
        let at = start + offset as usize;
        (at + size_of::<T>() <= end).then_some(at)
    }

    #[inline(always)]
    pub fn peek<T: Plain + Copy>(self, offset: u32) -> Option<T> {
        // SAFETY: the value lies before the end, and BPF allows any alignment here.
        self.place::<T>(offset)
            .map(|at| unsafe { *(at as *const T) })
    }

    #[inline(always)]
    pub fn poke<T: Plain + Copy>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: as above.
        (self.place::<T>(offset)).map(|at| unsafe { *(at as *mut T) = value })
    }

    /// Adds `len` bytes at its start.
    #[inline(always)]
    pub fn grow(self, len: u32) -> Option<()> {
        // SAFETY: the context is valid, and no pointer into the frame is held.
        (unsafe { bpf_xdp_adjust_head(self.0, -len.cast_signed()) } == 0).then_some(())
    }

    #[inline(always)]
    pub fn route(self, tunnel: &Tunnel, len: u32) -> Route {
        route::look_up(self.0.cast(), tunnel, self.device(), len)
    }
}
