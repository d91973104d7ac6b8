//! Sending a tc program's packet elsewhere, and making room in it for other headers.

use aya_ebpf::bindings::bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET};
use aya_ebpf::bindings::{
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP,
    BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_INGRESS,
};
use aya_ebpf::helpers::generated as helpers;
use proxy_common::dsr::Tunnel;

use super::route::{self, Route};
use super::skb::{Skb, Verdict, helper};

/// Each redirect takes effect if the program returns its result.
impl Skb {
    /// It stays with the packet on its way through the stack, which has no use for it.
    #[inline(always)]
    pub fn set_ticket(self, ticket: u32) {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(ticket) }
    }

    #[inline(always)]
    pub fn label(self, mark: u32, priority: u32) {
        // SAFETY: the context is valid while the program runs.
        unsafe {
            (&raw mut (*self.0).mark).write_volatile(mark);
            (&raw mut (*self.0).priority).write_volatile(priority);
        }
    }

    /// Clears what the stack has noted of a packet that is now another one.
    #[inline(always)]
    pub fn forget_origin(self) {
        self.label(0, 0);
        // SAFETY: as above.
        unsafe { helpers::bpf_set_hash_invalid(self.0.cast()) };
    }

    /// Has the packet arrive on `device`.
    #[inline(always)]
    pub fn redirect_to_ingress(device: u32) -> Verdict {
        // SAFETY: the helper takes no pointer.
        unsafe { helpers::bpf_redirect(device, BPF_F_INGRESS.into()) };
        Verdict::Redirect
    }

    /// Has a copy arrive on its device.
    #[inline(always)]
    pub fn repeat_arrival(self) -> Option<()> {
        helper!(bpf_clone_redirect(
            self,
            self.device(),
            BPF_F_INGRESS.into()
        ))
        .then_some(())
    }

    #[inline(always)]
    pub fn redirect(device: u32) -> Verdict {
        // SAFETY: the helper takes no pointer.
        unsafe { helpers::bpf_redirect(device, 0) };
        Verdict::Redirect
    }

    /// Has the packet arrive at the far end of a veth.
    #[inline(always)]
    pub fn redirect_to_peer(device: u32) -> Verdict {
        // SAFETY: as above.
        unsafe { helpers::bpf_redirect_peer(device, 0) };
        Verdict::Redirect
    }

    /// Has the kernel find the next hop's address, and hold the packet meanwhile.
    #[inline(always)]
    pub fn redirect_to_neighbour(device: u32) -> Verdict {
        // SAFETY: the helper accepts a null pointer with no length.
        unsafe { helpers::bpf_redirect_neigh(device, core::ptr::null_mut(), 0, 0) };
        Verdict::Redirect
    }

    #[inline(always)]
    pub fn route(self, tunnel: &Tunnel, len: u32) -> Route {
        route::look_up(self.0.cast(), tunnel, self.device(), len)
    }

    /// Makes room for a tunnel's headers before the IP header. With `shrinks_segments`, an
    /// aggregate will be cut into segments that are as much smaller.
    #[inline(always)]
    pub fn add_tunnel_room(self, is_v4: bool, shrinks_segments: bool) -> Option<()> {
        let family = match is_v4 {
            true => BPF_F_ADJ_ROOM_ENCAP_L3_IPV4,
            false => BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
        };
        let segments = u32::from(!shrinks_segments) * BPF_F_ADJ_ROOM_FIXED_GSO;
        let flags = (family | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | segments).into();
        let len = Tunnel::overhead(is_v4).cast_signed();
        helper!(bpf_skb_adjust_room(self, len, BPF_ADJ_ROOM_MAC, flags)).then_some(())
    }

    #[inline(always)]
    pub fn remove_tunnel_headers(self, is_v4: bool) -> Option<()> {
        let len = -Tunnel::overhead(is_v4).cast_signed();
        let flags = BPF_F_ADJ_ROOM_FIXED_GSO.into();
        helper!(bpf_skb_adjust_room(self, len, BPF_ADJ_ROOM_MAC, flags)).then_some(())
    }

    /// Makes room after the fixed part of the IP header.
    #[inline(always)]
    pub fn add_extension_room(self, len: u32) -> Option<()> {
        helper!(bpf_skb_adjust_room(
            self,
            len.cast_signed(),
            BPF_ADJ_ROOM_NET,
            0
        ))
        .then_some(())
    }
}
