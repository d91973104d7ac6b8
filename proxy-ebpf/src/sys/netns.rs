//! Looking at a network namespace, by reading the kernel's own structures.
//!
//! The kernel checks each read, and a wrong one yields zero. A namespace that changes
//! meanwhile is seen as it was a moment before or after, or as not plain.

use core::ffi::c_void;

use aya_ebpf::bindings::bpf_sock;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;

use super::kernel::offset;

/// With every tunnel module loaded, a namespace has about ten devices that are down.
const MOST_DEVICES: usize = 16;
const IFF_UP: u32 = 0x1;
const IFF_LOOPBACK: u32 = 0x8;
const NF_INET_LOCAL_OUT: u64 = 3;
/// SELinux puts a hook at this priority in every namespace.
const NF_PRI_SELINUX_FIRST: i32 = -225;

#[inline(always)]
fn read<T: bytemuck::Pod>(address: u64) -> T {
    let mut value = T::zeroed();
    // SAFETY: the value has the size given, and the helper checks the address.
    unsafe {
        bpf_probe_read_kernel(
            (&raw mut value).cast(),
            size_of::<T>() as u32,
            address as *const c_void,
        )
    };
    value
}

/// The address of a `struct net`.
#[derive(Clone, Copy)]
pub struct Netns(u64);

/// The address of a `struct net_device`.
#[derive(Clone, Copy)]
pub struct NetDevice(u64);

impl Netns {
    /// `None` if the kernel's structures can't be read.
    #[inline(always)]
    pub(super) fn of(socket: *mut bpf_sock) -> Option<Self> {
        if offset(|at| &at.are_known) == 0 {
            return None;
        }
        // The verifier allows no arithmetic on a socket pointer, only on a copy read this way.
        let socket: u64 = read((&raw const socket) as u64);
        Some(Self(read(socket + offset(|at| &at.socket_net))))
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        read(self.0 + offset(|at| &at.net_cookie))
    }

    /// The device that is up, if there is exactly one besides loopback.
    #[inline(always)]
    pub fn only_device(self) -> Option<NetDevice> {
        let head = self.0 + offset(|at| &at.net_devices);
        let (mut entry, mut found) = (head, None);
        for _ in 0..MOST_DEVICES {
            entry = read(entry);
            if entry == head {
                return found;
            }
            let device = entry.wrapping_sub(offset(|at| &at.device_list));
            let flags: u32 = read(device + offset(|at| &at.device_flags));
            if flags & (IFF_UP | IFF_LOOPBACK) == IFF_UP
                && found.replace(NetDevice(device)).is_some()
            {
                return None;
            }
        }
        None
    }

    /// Whether netfilter rules, of any kind, see what the namespace's sockets send.
    #[inline(always)]
    pub fn filters_output(self, is_v4: bool) -> bool {
        let hooks = if is_v4 {
            offset(|at| &at.net_hooks_v4)
        } else {
            offset(|at| &at.net_hooks_v6)
        };
        let entries: u64 = read(self.0 + hooks + 8 * NF_INET_LOCAL_OUT);
        if entries == 0 {
            return false;
        }
        // `nf_hook_entries` is a count, two words for each hook, and then each one's `nf_hook_ops`.
        let priority = || read::<i32>(read::<u64>(entries + 24) + offset(|at| &at.hook_priority));
        read::<u16>(entries) != 1 || priority() != NF_PRI_SELINUX_FIRST
    }
}

impl NetDevice {
    /// The namespace of the other end, if this is one of a pair, as veth and netkit are.
    #[inline(always)]
    pub fn peer_netns(self) -> Option<Netns> {
        let peer_of = |device: u64| read::<u64>(device + offset(|at| &at.device_peer));
        let peer = peer_of(self.0);
        (peer_of(peer) == self.0).then(|| Netns(read(peer + offset(|at| &at.device_net))))
    }
}
