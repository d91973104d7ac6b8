//! IPVS's virtual servers and connections. Reading them loads no module.

use std::net::{IpAddr, Ipv4Addr};
use std::{fs, io};

use proxy_common::net::{Ip, TCP, Tuple, UDP};

use crate::network::netlink::Netlink;

/// The text of a file of `/proc/net`, which is empty if the kernel lacks that protocol.
pub(super) fn listing(name: &str) -> io::Result<String> {
    match fs::read_to_string(format!("/proc/thread-self/net/{name}")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        text => text,
    }
}

pub fn count_virtual_servers() -> io::Result<usize> {
    let is_server = |line: &&str| matches!(line.split(' ').next(), Some("TCP" | "UDP" | "SCTP"));
    Ok(listing("ip_vs")?.lines().filter(is_server).count())
}

/// The request of each TCP and UDP connection that IPVS remembers, as its client sent it.
/// One may be missed while others end.
pub fn connections() -> io::Result<Vec<Tuple>> {
    Ok(Vec::from_iter(
        listing("ip_vs_conn")?.lines().filter_map(request),
    ))
}

fn request(line: &str) -> Option<Tuple> {
    let mut words = line.split_whitespace();
    let protocol = match words.next()? {
        "TCP" => TCP,
        "UDP" => UDP,
        _ => return None,
    };
    let mut end = || -> Option<(Ip, u16)> {
        let (address, port) = (words.next()?, words.next()?);
        let v4 = u32::from_str_radix(address, 16).map(|bits| Ipv4Addr::from_bits(bits).into());
        let address: IpAddr = v4.or_else(|_| address.parse()).ok()?;
        Some((address.into(), u16::from_str_radix(port, 16).ok()?))
    };
    let (client, frontend) = (end()?, end()?);
    // Session affinity's records have no client port.
    (client.1 != 0).then(|| Tuple::new(protocol, client, frontend))
}

/// Removes every virtual server. IPVS forgets their connections shortly afterwards.
pub(super) fn flush() -> io::Result<()> {
    /// From `linux/ip_vs.h`.
    const FLUSH: u8 = 17;
    const VERSION: u8 = 1;
    // Then the module may not even be loaded.
    if count_virtual_servers()? == 0 {
        return Ok(());
    }
    let parameter = "/proc/sys/net/ipv4/vs/expire_nodest_conn";
    // kube-proxy sets it, and a container may be unable to.
    if fs::read_to_string(parameter)?.trim() == "0" {
        fs::write(parameter, "1")?;
    }
    let (mut netlink, family) = Netlink::open_generic("IPVS")?;
    (netlink.request_encoded(family, 0, &[FLUSH, VERSION, 0, 0])).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_are_read_in_both_families_and_affinity_records_are_not() {
        let lines = "Pro FromIP   FPrt ToIP     TPrt DestIP   DPrt State       Expires PEName PEData
            TCP 0AF00002 9C40 0A60000A 0050 0AF10002 1F90 ESTABLISHED     899
            TCP 0AF00002 0000 0A60000A 0050 0AF10002 1F90 ASSURED       10799
            UDP fd00:0000:0000:0000:0000:0000:0000:0002 9C41 fd00:0096:0000:0000:0000:0000:0000:000a 0035 fd00:0000:0000:0000:0000:0000:0000:0003 0035 UDP 299";
        let end = |ip: &str, port| (ip.parse::<IpAddr>().unwrap().into(), port);
        assert_eq!(
            Vec::from_iter(lines.lines().filter_map(request)),
            [
                Tuple::new(TCP, end("10.240.0.2", 40_000), end("10.96.0.10", 80)),
                Tuple::new(UDP, end("fd00::2", 40_001), end("fd00:96::a", 53)),
            ]
        );
    }
}
