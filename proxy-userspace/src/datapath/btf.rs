//! Reading the offsets of a few fields from the kernel's BTF. aya parses BTF, but keeps
//! the members of a struct to itself.

use std::ffi::CStr;
use std::fs;

use anyhow::{Context, Result, ensure};
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use proxy_common::kernel::Offsets;

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
const STRUCT: u32 = 4;
const UNION: u32 = 5;

/// Fails if the socket path can't look into network namespaces on this kernel.
pub fn kernel_offsets() -> Result<Offsets> {
    let helper = BpfHelper::BPF_FUNC_probe_read_kernel;
    ensure!(
        is_helper_supported(ProgramType::SchedClassifier, helper)?,
        "BPF programs may not read kernel memory, as under lockdown=confidentiality"
    );
    let bytes = fs::read(KERNEL_BTF).with_context(|| format!("can't read {KERNEL_BTF}"))?;
    let offsets = Btf::parse(&bytes).and_then(|btf| btf.offsets());
    offsets.with_context(|| format!("{KERNEL_BTF} doesn't describe the network structures"))
}

struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type begins in `types`, by its id less one.
    starts: Vec<u32>,
}

fn word(bytes: &[u8], at: u32) -> Option<u32> {
    Some(u32::from_ne_bytes(
        *bytes.get(at as usize..)?.first_chunk()?,
    ))
}

/// A type's kind and its number of members.
fn kind_and_count(info: u32) -> (u32, u32) {
    (info >> 24 & 0x1f, info & 0xffff)
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.get(word(bytes, 4)? as usize..)?;
        let section = |at| {
            body.get(word(bytes, at)? as usize..)?
                .get(..word(bytes, at + 4)? as usize)
        };
        let (types, strings) = (section(8)?, section(16)?);
        let (mut starts, mut start) = (Vec::new(), 0);
        while let Some(info) = word(types, start + 4) {
            starts.push(start);
            // Three words, and then what `linux/btf.h` gives each kind.
            start += 12
                + match kind_and_count(info) {
                    (1 | 14 | 17, _) => 4,
                    (3, _) => 12,
                    (STRUCT | UNION | 15 | 19, count) => 12 * count,
                    (6 | 13, count) => 8 * count,
                    (2 | 7..=12 | 16 | 18, _) => 0,
                    _ => return None,
                };
        }
        Some(Self {
            types,
            strings,
            starts,
        })
    }

    /// The name that the word at `at` of `types` refers to.
    fn name(&self, at: u32) -> Option<&[u8]> {
        let rest = self.strings.get(word(self.types, at)? as usize..)?;
        CStr::from_bytes_until_nul(rest).ok().map(CStr::to_bytes)
    }

    fn structure(&self, name: &str) -> Option<u32> {
        self.starts.iter().copied().find(|&start| {
            word(self.types, start + 4).is_some_and(|info| kind_and_count(info).0 == STRUCT)
                && self.name(start) == Some(name.as_bytes())
        })
    }

    /// In bytes. It looks into members that have no name, as C does.
    fn member(&self, structure: u32, name: &str) -> Option<u32> {
        let (STRUCT | UNION, count) = kind_and_count(word(self.types, structure + 4)?) else {
            return None;
        };
        (0..count).find_map(|index| {
            let at = structure + 12 + 12 * index;
            let offset = (word(self.types, at + 8)? & 0xff_ffff) / 8;
            match self.name(at)? {
                [] => {
                    let id = word(self.types, at + 4)?.checked_sub(1)?;
                    Some(offset + self.member(*self.starts.get(id as usize)?, name)?)
                }
                found => (found == name.as_bytes()).then_some(offset),
            }
        })
    }

    fn offsets(&self) -> Option<Offsets> {
        let [socket, net, netfilter, hook, device] = [
            "sock_common",
            "net",
            "netns_nf",
            "nf_hook_ops",
            "net_device",
        ]
        .map(|name| self.structure(name));
        let member = |structure: Option<u32>, name| self.member(structure?, name);
        // Before it became a member, the private data followed the structure, aligned.
        let after_device = word(self.types, device? + 8)?.next_multiple_of(32);
        Some(Offsets {
            are_known: 1,
            socket_net: member(socket, "skc_net")?,
            net_cookie: member(net, "net_cookie")?,
            net_devices: member(net, "dev_base_head")?,
            net_hooks_v4: member(net, "nf")? + member(netfilter, "hooks_ipv4")?,
            net_hooks_v6: member(net, "nf")? + member(netfilter, "hooks_ipv6")?,
            hook_priority: member(hook, "priority")?,
            device_list: member(device, "dev_list")?,
            device_flags: member(device, "flags")?,
            device_net: member(device, "nd_net")?,
            device_peer: member(device, "priv").unwrap_or(after_device),
            _pad: 0,
        })
    }
}
