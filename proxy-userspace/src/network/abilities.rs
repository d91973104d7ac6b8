//! What the accelerators must know of the node, beyond its devices and addresses.

use std::io;

use super::netlink::{Netlink, attribute, plain};

/// Whether any IPsec policy exists.
pub fn has_ipsec() -> io::Result<bool> {
    /// From `linux/xfrm.h`.
    const GET_POLICY_COUNTS: u16 = 0x25;
    const COUNTS: u16 = 1;
    let mut netlink = match Netlink::open_xfrm() {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(false),
        opened => opened?,
    };
    let answer = (netlink.request_encoded(GET_POLICY_COUNTS, 0, &[0; 4])?).unwrap_or_default();
    // For arriving, leaving and forwarded packets. The rest are single sockets' policies.
    let counts =
        (answer.get(4..)).and_then(|attributes| attribute(attributes, COUNTS)?.first_chunk::<12>());
    Ok(*counts.ok_or(io::ErrorKind::InvalidData)? != [0; 12])
}

/// Whether a veth's far end takes the frames that XDP sends. It drops them unless it has GRO or
/// an XDP program of its own. Before Linux 6.3 there is no way to ask.
pub fn veth_carries_xdp(device: u32) -> bool {
    /// From `linux/netdev.h`.
    const GET_DEVICE: u8 = 1;
    const INDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const TRANSMIT: u64 = 4;
    let features = || {
        let (mut netlink, family) = Netlink::open_generic("netdev").ok()?;
        let query = [
            vec![GET_DEVICE, 1, 0, 0],
            plain(INDEX, &device.to_ne_bytes()),
        ];
        let answer = netlink.request_encoded(family, 0, &query.concat()).ok()??;
        Some(u64::from_ne_bytes(
            *attribute(answer.get(4..)?, XDP_FEATURES)?.first_chunk()?,
        ))
    };
    features().is_some_and(|features| features & TRANSMIT != 0)
}
