//! The configuration that a story runs in.

use std::path::Path;

use lab::{Cni, Launch, Proxy, SocketLb};

/// The pod network, the settings of this build, and the release's binary.
pub struct Plan<'a> {
    pub cni: Cni,
    pub proxy: Proxy,
    pub release: &'a Path,
}

impl Plan<'_> {
    /// The release has no `--tc-lb`, and no conntrack path.
    pub fn release(&self) -> Launch {
        let proxy = match self.proxy {
            Proxy::Conntrack => Proxy::Ours(SocketLb::Off),
            proxy => proxy,
        };
        Launch {
            binary: Some(self.release.into()),
            ..proxy.into()
        }
    }
}
