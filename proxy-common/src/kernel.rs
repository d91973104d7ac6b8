//! What the programs are told of the running kernel when they are loaded.

stored! { 48,
    /// Offsets in the kernel's own structures, which the socket path follows to see
    /// what kind of network namespace a socket is in. The agent reads them from BTF.
    pub struct Offsets {
        /// Zero if they are unknown, or the kernel forbids reading its memory.
        pub are_known: u32,
        /// `sock_common.skc_net`
        pub socket_net: u32,
        /// `net.net_cookie`
        pub net_cookie: u32,
        /// `net.dev_base_head`
        pub net_devices: u32,
        /// `net.nf.hooks_ipv4`
        pub net_hooks_v4: u32,
        /// `net.nf.hooks_ipv6`
        pub net_hooks_v6: u32,
        /// `nf_hook_ops.priority`
        pub hook_priority: u32,
        /// `net_device.dev_list`
        pub device_list: u32,
        /// `net_device.flags`
        pub device_flags: u32,
        /// `net_device.nd_net`
        pub device_net: u32,
        /// The driver's private data. That of veth and of netkit begins with the peer device.
        pub device_peer: u32,
        pub _pad: u32,
    }
}
