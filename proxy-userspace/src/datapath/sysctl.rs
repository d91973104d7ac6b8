//! Reading conntrack's kernel parameters.

/// The value of `net.netfilter.nf_conntrack_NAME`, unless conntrack isn't loaded.
pub fn parameter(name: &str) -> Option<u32> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"));
    text.ok()?.trim().parse().ok()
}

/// The number of entries in this network namespace, and the most that it may have.
pub fn usage() -> Option<(u64, u32)> {
    let limit = parameter("max").filter(|limit| *limit != 0)?;
    Some((parameter("count")?.into(), limit))
}
