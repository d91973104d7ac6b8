//! Reading other programs' nftables chains and rules, which is where iptables-nft keeps its own.

use std::io;

use netlink_packet_core::NlasIterator;

use super::rule::c_text;
use crate::network::netlink::{Netlink, attribute, text};

const GET_CHAIN: u16 = 10 << 8 | 4;
const GET_RULE: u16 = 10 << 8 | 7;
const GET_SET_ELEMENT: u16 = 10 << 8 | 13;
/// The first attribute of every kind of object.
const TABLE: u16 = 1;

/// Whether `error` says that the kernel has no nftables.
pub fn is_unsupported(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EPROTONOSUPPORT | libc::EINVAL)
    )
}

pub struct Chain {
    /// An `NFPROTO_` number.
    pub family: u8,
    pub table: String,
    pub name: String,
    /// Where netfilter itself calls it to filter packets.
    pub filters_at: Option<u32>,
    pub drops_by_default: bool,
}

impl Chain {
    const NAME: u16 = 3;

    pub fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let payloads = netlink.dump_encoded(GET_CHAIN, &[0; 4])?;
        Ok(payloads.iter().filter_map(|p| Self::decode(p)).collect())
    }

    pub fn find(
        netlink: &mut Netlink,
        family: u8,
        table: &str,
        name: &str,
    ) -> io::Result<Option<Self>> {
        let query = query(family, table, (Self::NAME, name));
        match netlink.request_encoded(GET_CHAIN, 0, &query) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            answer => Ok(answer?.and_then(|payload| Self::decode(&payload))),
        }
    }

    fn decode(payload: &[u8]) -> Option<Self> {
        const HOOK: u16 = 4;
        const POLICY: u16 = 5;
        const TYPE: u16 = 7;
        const HOOK_NUMBER: u16 = 1;
        let (&[family, ..], attributes) = payload.split_first_chunk::<4>()?;
        let is_filter = text(attributes, TYPE).as_deref() == Some("filter");
        Some(Self {
            family,
            table: text(attributes, TABLE)?,
            name: text(attributes, Self::NAME)?,
            filters_at: attribute(attributes, HOOK)
                .and_then(|hook| big_endian(hook, HOOK_NUMBER))
                .filter(|_| is_filter),
            drops_by_default: big_endian(attributes, POLICY) == Some(libc::NF_DROP as u32),
        })
    }

    pub fn rules(&self, netlink: &mut Netlink) -> io::Result<Vec<Rule>> {
        const CHAIN: u16 = 2;
        let query = query(self.family, &self.table, (CHAIN, &self.name));
        let payloads = netlink.dump_encoded(GET_RULE, &query)?;
        Ok(payloads.iter().filter_map(|p| Rule::decode(p)).collect())
    }

    /// The elements of a set in this chain's table.
    pub fn set_intervals(&self, netlink: &mut Netlink, set: &str) -> io::Result<Vec<Interval>> {
        const SET: u16 = 2;
        const ELEMENTS: u16 = 3;
        const KEY: u16 = 1;
        const FLAGS: u16 = 3;
        const INTERVAL_END: u32 = 1;
        let query = query(self.family, &self.table, (SET, set));
        let payloads = netlink.dump_encoded(GET_SET_ELEMENT, &query)?;
        let elements = (payloads.iter())
            .filter_map(|payload| attribute(payload.get(4..)?, ELEMENTS))
            .flat_map(items)
            .filter_map(|element| {
                let is_start = big_endian(&element, FLAGS).unwrap_or(0) & INTERVAL_END == 0;
                Some((value(&element, KEY)?, is_start))
            });
        Ok(intervals(elements.collect()))
    }
}

/// A first and a last key.
pub type Interval = [Vec<u8>; 2];

/// The kernel lists an interval as two elements: its first key, and the key after its last.
/// Each of `elements` says whether it is a start.
fn intervals(mut elements: Vec<(Vec<u8>, bool)>) -> Vec<Interval> {
    elements.sort();
    let has_intervals = elements.iter().any(|(_, is_start)| !is_start);
    let starts = elements
        .iter()
        .enumerate()
        .filter(|(_, (_, is_start))| *is_start);
    let interval = |(at, (first, _)): (usize, &(Vec<u8>, bool))| match elements.get(at + 1) {
        Some((end, false)) => [first.clone(), key_before(end.clone())],
        None if has_intervals => [first.clone(), vec![u8::MAX; first.len()]],
        _ => [first.clone(), first.clone()],
    };
    starts.map(interval).collect()
}

fn key_before(mut key: Vec<u8>) -> Vec<u8> {
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != u8::MAX {
            break;
        }
    }
    key
}

pub struct Rule {
    pub handle: u64,
    pub expressions: Vec<Expression>,
    user_data: Vec<u8>,
}

pub struct Expression {
    pub name: String,
    pub attributes: Vec<u8>,
}

impl Rule {
    fn decode(payload: &[u8]) -> Option<Self> {
        const HANDLE: u16 = 3;
        const EXPRESSIONS: u16 = 4;
        const USER_DATA: u16 = 7;
        const NAME: u16 = 1;
        const DATA: u16 = 2;
        let attributes = payload.get(4..)?;
        let expression = |item: Vec<u8>| Expression {
            name: text(&item, NAME).unwrap_or_default(),
            attributes: attribute(&item, DATA).unwrap_or_default().to_vec(),
        };
        let list = attribute(attributes, EXPRESSIONS).unwrap_or_default();
        Some(Self {
            handle: u64::from_be_bytes(*attribute(attributes, HANDLE)?.first_chunk()?),
            expressions: items(list).into_iter().map(expression).collect(),
            user_data: attribute(attributes, USER_DATA)
                .unwrap_or_default()
                .to_vec(),
        })
    }

    /// The name and data of each xtables match.
    pub fn matches(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.expressions.iter().filter_map(|e| e.xtables("match"))
    }

    /// Depending on its version, iptables-nft keeps it in a match, or in user data as nft does.
    pub fn comment(&self) -> Option<String> {
        let in_match = self.matches().find(|(name, _)| name == "comment");
        match (in_match, &self.user_data[..]) {
            (Some((_, text)), _) => Some(c_text(&text)),
            // A type, which is 0 for a comment, and a length.
            (None, [0, _, text @ ..]) => Some(c_text(text)),
            (None, _) => None,
        }
    }

    /// The attributes of the verdict that it ends with.
    fn verdict(&self) -> Option<&[u8]> {
        const DATA: u16 = 2;
        const VERDICT: u16 = 2;
        let last = self.expressions.last().filter(|e| e.name == "immediate")?;
        attribute(attribute(&last.attributes, DATA)?, VERDICT)
    }

    pub fn jumps_to(&self) -> Option<String> {
        const CHAIN: u16 = 2;
        text(self.verdict()?, CHAIN)
    }

    pub fn drops(&self) -> bool {
        const CODE: u16 = 1;
        (self.verdict().and_then(|verdict| big_endian(verdict, CODE))) == Some(libc::NF_DROP as u32)
    }
}

impl Expression {
    /// The name and data of an xtables extension, if this is a `match` or a `target` as `kind` says.
    pub fn xtables(&self, kind: &str) -> Option<(String, Vec<u8>)> {
        const NAME: u16 = 1;
        const INFO: u16 = 3;
        (self.name == kind).then_some(())?;
        text(&self.attributes, NAME).zip(attribute(&self.attributes, INFO).map(Vec::from))
    }

    pub fn number(&self, kind: u16) -> Option<u32> {
        big_endian(&self.attributes, kind)
    }

    /// A constant, such as the one that `cmp` compares with.
    pub fn value(&self, kind: u16) -> Option<Vec<u8>> {
        value(&self.attributes, kind)
    }
}

fn query(family: u8, table: &str, object: (u16, &str)) -> Vec<u8> {
    let mut bytes = vec![family, 0, 0, 0];
    for (kind, name) in [(TABLE, table), object] {
        let len = 4 + name.len() + 1;
        let end = bytes.len() + len.next_multiple_of(4);
        bytes.extend(bytemuck::bytes_of(&[len as u16, kind]));
        bytes.extend(name.bytes());
        bytes.resize(end, 0);
    }
    bytes
}

fn items(list: &[u8]) -> Vec<Vec<u8>> {
    let items = NlasIterator::new(list).map_while(Result::ok);
    items.map(|item| item.value().to_vec()).collect()
}

fn big_endian(attributes: &[u8], kind: u16) -> Option<u32> {
    let bytes = attribute(attributes, kind)?;
    Some(u32::from_be_bytes(*bytes.first_chunk()?))
}

fn value(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    const VALUE: u16 = 1;
    attribute(attribute(attributes, kind)?, VALUE).map(Vec::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_elements_pair_up_into_intervals() {
        let read = |elements: &[(u16, bool)]| -> Vec<_> {
            let key = |(key, is_start): &(u16, bool)| (key.to_be_bytes().to_vec(), *is_start);
            let found = intervals(elements.iter().map(key).collect()).into_iter();
            found
                .map(|keys| keys.map(|key| u16::from_be_bytes([key[0], key[1]])))
                .collect()
        };
        assert_eq!(read(&[(9, true), (3, true)]), [[3, 3], [9, 9]]);
        let adjacent_and_open = [
            (900, true),
            (512, false),
            (256, true),
            (256, false),
            (5, true),
            (0, false),
        ];
        assert_eq!(
            read(&adjacent_and_open),
            [[5, 255], [256, 511], [900, u16::MAX]]
        );
    }
}
