//! A table of iptables-legacy, as the kernel hands it over: one block of entries, in which chains
//! and jumps are byte offsets.

use std::ops::Range;
use std::{fs, io, iter};

use ipnet::IpNet;

use super::rule::{Match, c_text};
use crate::datapath::sys::{self, LegacyQuery};
use crate::model::Family;

/// The name and size that open `struct ipt_get_entries`, padded.
const ENTRIES_HEADER_LEN: usize = 40;
/// A match or target starts with its size in 2 bytes, its name in 29 and its revision in 1.
const EXTENSION_HEADER_LEN: usize = 32;

/// The kernel's `struct ipt_getinfo`, which IPv6 shares.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Info {
    pub name: [u8; 32],
    pub valid_hooks: u32,
    /// The offset of each built-in chain's first entry.
    pub first_entries: [u32; 5],
    /// The offset of each one's last entry, which is its policy.
    pub policies: [u32; 5],
    pub entries: u32,
    pub size: u32,
}

impl Info {
    /// Asking for a table that [`names`] doesn't list would create it.
    pub fn read(family: Family, table: &str) -> io::Result<Self> {
        let mut info: Self = bytemuck::Zeroable::zeroed();
        iter::zip(&mut info.name, table.bytes()).for_each(|(slot, byte)| *slot = byte);
        let buffer = bytemuck::bytes_of_mut(&mut info);
        sys::read_legacy_table(family == Family::V6, LegacyQuery::Info, buffer)?;
        Ok(info)
    }

    pub fn has_hook(&self, hook: usize) -> bool {
        self.valid_hooks & 1 << hook != 0
    }
}

/// The tables that exist in this thread's network namespace.
pub fn names(family: Family) -> Vec<String> {
    let list = match family {
        Family::V4 => "/proc/thread-self/net/ip_tables_names",
        Family::V6 => "/proc/thread-self/net/ip6_tables_names",
    };
    let text = fs::read_to_string(list).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

/// Where things are in `struct ipt_entry` and `struct ip6t_entry`.
struct Layout {
    address_len: usize,
    inversions_at: usize,
    /// The offsets of the target and of the next entry.
    offsets_at: usize,
    len: usize,
}

const fn layout(family: Family) -> Layout {
    match family {
        Family::V4 => Layout {
            address_len: 4,
            inversions_at: 83,
            offsets_at: 88,
            len: 112,
        },
        Family::V6 => Layout {
            address_len: 16,
            inversions_at: 132,
            offsets_at: 140,
            len: 168,
        },
    }
}

pub struct Table {
    pub family: Family,
    pub info: Info,
    bytes: Vec<u8>,
}

impl Table {
    /// Fails with `EAGAIN` if the table changed size while it was read.
    pub fn read(family: Family, name: &str) -> io::Result<Self> {
        let info = Info::read(family, name)?;
        let mut bytes = [&info.name[..], &info.size.to_ne_bytes()].concat();
        bytes.resize(ENTRIES_HEADER_LEN + info.size as usize, 0);
        sys::read_legacy_table(family == Family::V6, LegacyQuery::Entries, &mut bytes)?;
        if Info::read(family, name)? != info {
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        bytes.drain(..ENTRIES_HEADER_LEN);
        Ok(Self {
            family,
            info,
            bytes,
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.entries_from(0)
    }

    pub fn entries_from(&self, offset: usize) -> impl Iterator<Item = Entry<'_>> {
        iter::successors(self.entry_at(offset), |entry| self.entry_at(entry.end()))
    }

    pub fn entry_at(&self, offset: usize) -> Option<Entry<'_>> {
        let (rest, layout) = (self.bytes.get(offset..)?, layout(self.family));
        let offsets: [u16; 2] =
            bytemuck::pod_read_unaligned(rest.get(layout.offsets_at..)?.get(..4)?);
        let [target_at, len] = offsets.map(usize::from);
        (layout.len <= target_at && target_at + EXTENSION_HEADER_LEN <= len).then_some(Entry {
            family: self.family,
            offset,
            bytes: rest.get(..len)?,
            target_at,
        })
    }

    /// The offsets of a built-in chain's rules. Its policy is at the end.
    pub fn built_in(&self, hook: usize) -> Option<Range<usize>> {
        let [first, policy] = [self.info.first_entries[hook], self.info.policies[hook]];
        (self.info.has_hook(hook)).then_some(first as usize..policy as usize)
    }

    /// Each of the user's chains, after the offset that a jump to it has.
    pub fn user_chains(&self) -> impl Iterator<Item = (usize, String)> {
        // Such a chain starts with an ERROR target that holds its name. One more ends the table.
        self.entries().filter_map(|entry| {
            let (name, data) = entry.target();
            (name == "ERROR" && entry.end() < self.bytes.len()).then(|| (entry.end(), c_text(data)))
        })
    }
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    family: Family,
    pub offset: usize,
    pub bytes: &'a [u8],
    target_at: usize,
}

impl<'a> Entry<'a> {
    pub fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }

    /// The name and data of each match.
    pub fn matches(&self) -> impl Iterator<Item = (String, &'a [u8])> + use<'a> {
        let mut rest = &self.bytes[layout(self.family).len..self.target_at];
        iter::from_fn(move || {
            let len = usize::from(u16::from_ne_bytes(*rest.first_chunk()?));
            let (extension, after) = rest.split_at_checked(len)?;
            rest = after;
            (len >= EXTENSION_HEADER_LEN).then(|| name_and_data(extension))
        })
    }

    /// A verdict or a jump has an empty name.
    pub fn target(&self) -> (String, &'a [u8]) {
        name_and_data(&self.bytes[self.target_at..])
    }

    /// Where [`Self::verdict`] is, from the start of the entry.
    pub fn verdict_at(&self) -> usize {
        self.target_at + EXTENSION_HEADER_LEN
    }

    /// A [`verdict`] if negative, and otherwise the offset at which to go on.
    pub fn verdict(&self) -> Option<i32> {
        let (name, data) = self.target();
        let code = data.first_chunk().filter(|_| name.is_empty())?;
        Some(i32::from_ne_bytes(*code))
    }

    /// The offset that it jumps to. A rule without a target jumps to the next entry.
    pub fn jump(&self) -> Option<usize> {
        self.verdict()?.try_into().ok()
    }

    /// The range given with `-d`, unless there is none or it is negated.
    pub fn destination(&self) -> Option<IpNet> {
        const NOT_DESTINATION: u8 = 0x10;
        let layout = layout(self.family);
        // The source and destination come first, and then their masks.
        let field = |index: usize| &self.bytes[index * layout.address_len..][..layout.address_len];
        let is_negated = self.bytes[layout.inversions_at] & NOT_DESTINATION != 0;
        masked_range(field(1), field(3)).filter(|range| !is_negated && range.prefix_len() > 0)
    }
}

/// An address and a mask, both in network order, as a CIDR.
pub fn masked_range(address: &[u8], mask: &[u8]) -> Option<IpNet> {
    let ip = |bytes: &[u8]| match bytes.len() {
        4 => <[u8; 4]>::try_from(bytes).ok().map(Into::into),
        _ => <[u8; 16]>::try_from(bytes).ok().map(Into::into),
    };
    IpNet::with_netmask(ip(address)?, ip(mask)?).ok()
}

fn name_and_data(extension: &[u8]) -> (String, &[u8]) {
    let (header, data) = extension.split_at(EXTENSION_HEADER_LEN);
    (c_text(&header[2..EXTENSION_HEADER_LEN - 1]), data)
}

/// How an entry holds `NF_ACCEPT` or `NF_DROP`.
pub const fn verdict(code: i32) -> i32 {
    -code - 1
}

/// The entry that accepts whatever meets all of `matches`.
pub(super) fn accept_entry(family: Family, matches: &[Match]) -> Vec<u8> {
    let layout = layout(family);
    let mut entry = vec![0; layout.len];
    let mut push = |name: &str, revision: u8, data: &[u8]| {
        let start = entry.len();
        entry.extend(((EXTENSION_HEADER_LEN + data.len()) as u16).to_ne_bytes());
        entry.extend(name.bytes());
        entry.resize(start + EXTENSION_HEADER_LEN - 1, 0);
        entry.push(revision);
        entry.extend(data);
        start as u16
    };
    for each in matches {
        push(each.name, each.revision, &each.data);
    }
    let target_at = push("", 0, bytemuck::bytes_of(&[verdict(libc::NF_ACCEPT), 0]));
    let offsets = [target_at, entry.len() as u16];
    entry[layout.offsets_at..][..4].copy_from_slice(bytemuck::bytes_of(&offsets));
    entry
}
