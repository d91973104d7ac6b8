//! The packet that a tc program or a netfilter match is given.

use core::mem::MaybeUninit;
use core::ptr;

use aya_ebpf::bindings::{
    __sk_buff, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM, TC_ACT_REDIRECT,
    TC_ACT_SHOT, TC_ACT_UNSPEC,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::{SkBuffContext, TcContext};
use network_types::eth::EthHdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use proxy_common::checksum::Sum;
use proxy_common::net::Ip;

use super::shared::Shared;

/// What happens to a packet next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next program on the hook, and then the stack.
    Next,
    Drop,
    /// To the device that a helper has been given.
    Redirect,
}

impl Verdict {
    pub const fn code(self) -> i32 {
        match self {
            Self::Next => TC_ACT_UNSPEC,
            Self::Drop => TC_ACT_SHOT,
            Self::Redirect => TC_ACT_REDIRECT,
        }
    }
}

/// # Safety
/// Any bytes are a valid value, and there is no padding.
pub unsafe trait Plain {}

macro_rules! plain {
    // SAFETY: these hold only integers, with no gaps.
    ($($ty:ty),+) => {$(unsafe impl Plain for $ty {})+};
}

plain!(u8, u16, u32, Ip, Ipv4Hdr, Ipv6Hdr);
// SAFETY: arrays add no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// Lets the compiler read a header's byte fields as whole words.
#[repr(C, align(8))]
struct Aligned<T>(T);

/// Which checksum a change is applied to.
#[derive(Clone, Copy)]
pub struct ChecksumField {
    pub offset: u32,
    /// Zero means that there is no checksum, as in UDP.
    pub is_optional: bool,
}

const PACKET_HOST: u32 = 0;

#[derive(Clone, Copy)]
pub struct Skb(pub(super) *mut __sk_buff);

macro_rules! fields {
    ($($(#[$meta:meta])* $name:ident: $field:ident,)+) => {$(
        $(#[$meta])*
        #[inline(always)]
        pub fn $name(self) -> u32 {
            // SAFETY: the context is valid while the program runs. The read is
            // volatile because the verifier wants the field read whole, in place.
            unsafe { (&raw const (*self.0).$field).read_volatile() }
        }
    )+};
}

/// Calls a helper that takes the packet first, and says whether it succeeded.
macro_rules! helper {
    ($name:ident($skb:expr $(, $arg:expr)*)) => {
        // SAFETY: the context is valid while the program runs, and each pointer
        // is passed with the size of what it points to.
        (unsafe { helpers::$name($skb.0.cast() $(, $arg)*) } == 0)
    };
}
pub(super) use helper;

impl Skb {
    pub const LINK_HEADER_LEN: u32 = EthHdr::LEN as u32;

    /// It begins at the Ethernet header.
    #[inline(always)]
    pub fn at_device(ctx: &TcContext) -> Self {
        Self(ctx.skb.skb)
    }

    /// It begins at the IP header, and can only be read, with [`Self::load`].
    #[inline(always)]
    pub fn in_netfilter(ctx: &SkBuffContext) -> Self {
        Self(ctx.skb.skb)
    }

    fields! {
        len: len,
        /// The device that the packet is at. To netfilter, a bridge's port is the bridge.
        device: ifindex,
        /// The device that the packet came in by, or zero if the node made it.
        arrival_device: ingress_ifindex,
        /// The payload of each segment if this stands for several, or zero.
        segment_size: gso_size,
        /// In network byte order.
        ether_type: protocol,
        mark: mark,
        /// Sixteen bits, and zero unless a program has set them.
        ticket: tc_index,
        priority: priority,
        packet_type: pkt_type,
        vlan_present: vlan_present,
        vlan_tag: vlan_tci,
        start: data,
        end: data_end,
    }

    /// Whether the frame was addressed to this device.
    #[inline(always)]
    pub fn is_for_device(self) -> bool {
        self.packet_type() == PACKET_HOST
    }

    /// Whether the frame belongs to a VLAN, whose own device will see it.
    #[inline(always)]
    pub fn is_in_vlan(self) -> bool {
        self.vlan_present() != 0 && self.vlan_tag() & 0xfff != 0
    }

    /// `N` words at `offset`, without a helper call. Fails if they aren't in
    /// the packet's first buffer.
    #[inline(always)]
    pub fn peek<const N: usize>(self, offset: u32) -> Option<[u32; N]> {
        let at = self.start() as usize + offset as usize;
        // SAFETY: the words lie before the end, and BPF allows any alignment here.
        (at + size_of::<[u32; N]>() <= self.end() as usize)
            .then(|| unsafe { *(at as *const [u32; N]) })
    }

    #[inline(always)]
    pub fn load<T: Plain>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<Aligned<T>>::uninit();
        let loaded = helper!(bpf_skb_load_bytes(
            self,
            offset,
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32
        ));
        // SAFETY: the helper has filled it, and any bytes are a `T`.
        loaded.then(|| unsafe { value.assume_init().0 })
    }

    /// Copies `len` bytes into a map's value. Fails if they don't fit.
    #[inline(always)]
    pub fn copy_out<T: Plain>(self, offset: u32, to: Shared<T>, len: u32) -> Option<()> {
        let len = bounded::<T>(len)?;
        helper!(bpf_skb_load_bytes(self, offset, to.as_ptr().cast(), len)).then_some(())
    }

    /// The reverse of [`Self::copy_out`].
    #[inline(always)]
    pub fn copy_in<T: Plain>(self, offset: u32, from: Shared<T>, len: u32) -> Option<()> {
        let len = bounded::<T>(len)?;
        helper!(bpf_skb_store_bytes(
            self,
            offset,
            from.as_ptr().cast(),
            len,
            0
        ))
        .then_some(())
    }

    /// The result means nothing on a device that has no link layer, where nothing reads it.
    #[inline(always)]
    pub fn copy_out_link_addresses(self, to: Shared<[u32; 3]>) {
        const FROM_LINK_HEADER: u32 = 0;
        let to = to.as_ptr().cast();
        let _ = helper!(bpf_skb_load_bytes_relative(
            self,
            0,
            to,
            12,
            FROM_LINK_HEADER
        ));
    }

    /// It goes by way of another length, which discards a network card's sum of the old bytes.
    #[inline(always)]
    pub fn resize(self, len: u32) -> Option<()> {
        (helper!(bpf_skb_change_tail(self, len + 4, 0))
            && helper!(bpf_skb_change_tail(self, len, 0)))
        .then_some(())
    }

    /// The cookie of the socket that sent it, or zero.
    #[inline(always)]
    pub fn socket_cookie(self) -> u64 {
        // SAFETY: the context is valid while the program runs.
        unsafe { helpers::bpf_get_socket_cookie(self.0.cast()) }
    }

    /// For a change that a checksum in the packet will cancel.
    #[inline(always)]
    pub fn store<T: Plain>(self, offset: u32, value: &T) -> Option<()> {
        helper!(bpf_skb_store_bytes(
            self,
            offset,
            ptr::from_ref(value).cast(),
            size_of::<T>() as u32,
            0
        ))
        .then_some(())
    }

    /// Also corrects the sum that a network card may have taken of the whole packet.
    #[inline(always)]
    pub fn store_summed<T: Plain>(self, offset: u32, value: &T) -> Option<()> {
        helper!(bpf_skb_store_bytes(
            self,
            offset,
            ptr::from_ref(value).cast(),
            size_of::<T>() as u32,
            BPF_F_RECOMPUTE_CSUM.into()
        ))
        .then_some(())
    }

    /// Updates the checksum of the IPv4 header at `header`.
    #[inline(always)]
    pub fn change_ipv4_checksum(self, header: u32, change: Sum) -> Option<()> {
        let offset = header + core::mem::offset_of!(Ipv4Hdr, check) as u32;
        helper!(bpf_l3_csum_replace(
            self,
            offset,
            0,
            change.folded().into(),
            0
        ))
        .then_some(())
    }

    /// Updates a transport checksum for changes to its pseudo-header and to the
    /// bytes that it covers. Under offload, only the first is in the field yet.
    #[inline(always)]
    pub fn change_checksum(
        self,
        field: ChecksumField,
        pseudo_header: Sum,
        covered: Sum,
    ) -> Option<()> {
        let flags = if field.is_optional {
            u64::from(BPF_F_MARK_MANGLED_0)
        } else {
            0
        };
        let change = |sum: Sum, flags: u64| {
            helper!(bpf_l4_csum_replace(
                self,
                field.offset,
                0,
                sum.folded().into(),
                flags
            ))
        };
        // Many Services, DNS among them, keep their port.
        (change(pseudo_header, flags | u64::from(BPF_F_PSEUDO_HDR))
            && (covered.is_zero() || change(covered, flags)))
        .then_some(())
    }

    #[inline(always)]
    pub fn mark_for_device(self) -> Option<()> {
        helper!(bpf_skb_change_type(self, PACKET_HOST)).then_some(())
    }
}

/// A length from 1 to the size of `T`, in a form whose bounds the verifier can follow.
#[inline(always)]
fn bounded<T>(len: u32) -> Option<u32> {
    let less_one = core::hint::black_box(u64::from(len).wrapping_sub(1));
    (less_one < size_of::<T>() as u64).then(|| less_one as u32 + 1)
}
