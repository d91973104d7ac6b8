//! The steps that nftables rules are made of. Each attribute's number is its place in that
//! expression's list in `linux/netfilter/nf_tables.h`.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use proxy_common::node::LOOPBACK_INDEX;

use crate::model::Family;
use crate::network::netlink::{big_endian, nested, plain, string};

/// One or more encoded elements of a rule.
pub type Expression = Vec<u8>;

/// A register of 16 bytes.
#[derive(Clone, Copy)]
pub struct Register(u32);

pub const FIRST: Register = Register(1);
pub const SECOND: Register = Register(2);
pub const THIRD: Register = Register(3);

/// Some bytes of the packet.
#[derive(Clone, Copy)]
pub struct Field {
    header: i32,
    offset: u32,
    len: u32,
}

impl Field {
    pub const SOURCE_PORT: Self = Self::transport(0, 2);
    pub const DESTINATION_PORT: Self = Self::transport(2, 2);
    pub const ICMP_TYPE: Self = Self::transport(0, 1);
    pub const TCP_SEQUENCE: Self = Self::transport(4, 4);
    pub const TCP_FLAGS: Self = Self::transport(13, 1);

    const fn transport(offset: u32, len: u32) -> Self {
        let header = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        Self {
            header,
            offset,
            len,
        }
    }

    pub const fn source(family: Family) -> Self {
        let (offset, len) = match family {
            Family::V4 => (12, 4),
            Family::V6 => (8, 16),
        };
        let header = libc::NFT_PAYLOAD_NETWORK_HEADER;
        Self {
            header,
            offset,
            len,
        }
    }

    pub const fn destination(family: Family) -> Self {
        let source = Self::source(family);
        Self {
            offset: source.offset + source.len,
            ..source
        }
    }

    pub const fn byte(self, index: u32) -> Self {
        Self {
            offset: self.offset + index,
            len: 1,
            ..self
        }
    }

    pub const fn size(self) -> usize {
        self.len as usize
    }

    fn attributes(self) -> [Vec<u8>; 3] {
        [
            big_endian(2, self.header.cast_unsigned()),
            big_endian(3, self.offset),
            big_endian(4, self.len),
        ]
    }
}

pub fn expression(name: &str, attributes: &[Vec<u8>]) -> Expression {
    nested(1, &[string(1, name), nested(2, attributes)])
}

fn data(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[plain(1, bytes)])
}

pub fn load(field: Field, to: Register) -> Expression {
    let attributes = [field.attributes().concat(), big_endian(1, to.0)];
    expression("payload", &attributes)
}

/// Leaves the checksums as they are, so the rules must put the old bytes back. `field` must be
/// a whole one: newer kernels end a rule that writes into the middle of an address.
pub fn store(field: Field, from: Register) -> Expression {
    let attributes = [field.attributes().concat(), big_endian(5, from.0)];
    expression("payload", &attributes)
}

pub fn constant(bytes: &[u8], to: Register) -> Expression {
    expression("immediate", &[big_endian(1, to.0), data(2, bytes)])
}

/// `key` is an `NFT_META_` number. This and the next few use [`FIRST`].
pub fn meta(key: i32) -> Expression {
    let attributes = [big_endian(1, FIRST.0), big_endian(2, key.cast_unsigned())];
    expression("meta", &attributes)
}

pub fn set_mark() -> Expression {
    let key = libc::NFT_META_MARK.cast_unsigned();
    expression("meta", &[big_endian(2, key), big_endian(3, FIRST.0)])
}

/// Sends a copy of the packet to `lo`, by way of the OUTPUT hook. The copy is told by its
/// `priority`, and has passed that hook before the packet goes on.
pub fn copy_to_loopback(family: Family, priority: u32) -> Expression {
    let key = libc::NFT_META_PRIORITY.cast_unsigned();
    let set_priority =
        |from: Register| expression("meta", &[big_endian(2, key), big_endian(3, from.0)]);
    let localhost = match family {
        Family::V4 => Ipv4Addr::LOCALHOST.octets().to_vec(),
        Family::V6 => Ipv6Addr::LOCALHOST.octets().to_vec(),
    };
    [
        expression("meta", &[big_endian(1, THIRD.0), big_endian(2, key)]),
        constant(&priority.to_ne_bytes(), FIRST),
        set_priority(FIRST),
        constant(&localhost, FIRST),
        constant(&LOOPBACK_INDEX.to_ne_bytes(), SECOND),
        expression("dup", &[big_endian(1, FIRST.0), big_endian(2, SECOND.0)]),
        set_priority(THIRD),
    ]
    .concat()
}

pub fn has_priority(priority: u32) -> Expression {
    [
        meta(libc::NFT_META_PRIORITY),
        equals(&priority.to_ne_bytes()),
    ]
    .concat()
}

pub fn has_protocol(protocol: u8) -> Expression {
    [meta(libc::NFT_META_L4PROTO), equals(&[protocol])].concat()
}

pub fn leave_untracked() -> Expression {
    expression("notrack", &[])
}

/// The register becomes `(register & mask) ^ flip`.
pub fn bitwise(mask: &[u8], flip: &[u8]) -> Expression {
    let attributes = [
        big_endian(1, FIRST.0),
        big_endian(2, FIRST.0),
        big_endian(3, mask.len() as u32),
        data(4, mask),
        data(5, flip),
    ];
    expression("bitwise", &attributes)
}

fn compare(operator: i32, bytes: &[u8]) -> Expression {
    let operator = big_endian(2, operator.cast_unsigned());
    expression("cmp", &[big_endian(1, FIRST.0), operator, data(3, bytes)])
}

pub fn equals(bytes: &[u8]) -> Expression {
    compare(libc::NFT_CMP_EQ, bytes)
}

pub fn differs_from(bytes: &[u8]) -> Expression {
    compare(libc::NFT_CMP_NEQ, bytes)
}

/// Some bit of `mask` is set.
pub fn has_any(mask: &[u8]) -> Expression {
    let zeros = vec![0; mask.len()];
    [bitwise(mask, &zeros), differs_from(&zeros)].concat()
}

/// `key` is an `NFT_CT_` number that has no direction.
pub fn conntrack(key: i32) -> Expression {
    let attributes = [big_endian(1, FIRST.0), big_endian(2, key.cast_unsigned())];
    expression("ct", &attributes)
}

/// `key` is an `NFT_CT_` number, read from the flow's original direction.
pub fn original(key: i32, to: Register) -> Expression {
    let key = big_endian(2, key.cast_unsigned());
    expression("ct", &[big_endian(1, to.0), key, plain(3, &[0])])
}

/// The packet's addresses, protocol and ports, in that order, are in `set`.
pub fn tuple_is_in(family: Family, set: &str) -> Expression {
    /// The registers can also be addressed in words of four bytes, from this number.
    const WORDS: u32 = libc::NFT_REG32_00.cast_unsigned();
    let address_words = Field::source(family).len / 4;
    let protocol = WORDS + 2 * address_words;
    let key = libc::NFT_META_L4PROTO.cast_unsigned();
    [
        load(Field::source(family), Register(WORDS)),
        load(Field::destination(family), Register(WORDS + address_words)),
        expression("meta", &[big_endian(1, protocol), big_endian(2, key)]),
        load(Field::SOURCE_PORT, Register(protocol + 1)),
        load(Field::DESTINATION_PORT, Register(protocol + 2)),
        expression("lookup", &[string(1, set), big_endian(2, WORDS)]),
    ]
    .concat()
}

/// Has conntrack, which must come later, look the packet up in this zone.
pub fn set_zone(id: u16) -> Expression {
    let key = big_endian(2, libc::NFT_CT_ZONE.cast_unsigned());
    let set = expression("ct", &[key, big_endian(4, FIRST.0)]);
    [constant(&id.to_ne_bytes(), FIRST), set].concat()
}

/// The routing table says that the destination is this node.
pub fn destination_is_local() -> Expression {
    const ADDRESS_TYPE: u32 = 3;
    const OF_DESTINATION: u32 = 2;
    let lookup = [
        big_endian(1, FIRST.0),
        big_endian(2, ADDRESS_TYPE),
        big_endian(3, OF_DESTINATION),
    ];
    let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
    [expression("fib", &lookup), equals(&local)].concat()
}

/// The rule goes on only if the BPF program says yes. This is iptables' `bpf` match.
pub fn ask(program: BorrowedFd) -> Expression {
    /// The size of `xt_bpf_info_v1`, which begins with a mode, a length and a descriptor.
    const INFO_LEN: usize = 528;
    const MODE_DESCRIPTOR: u16 = 2;
    let mut info = vec![0; INFO_LEN];
    info[..2].copy_from_slice(&MODE_DESCRIPTOR.to_ne_bytes());
    info[4..8].copy_from_slice(&program.as_raw_fd().to_ne_bytes());
    xtables_match("bpf", 1, &info)
}

/// One of iptables' matches, with the kernel's struct for it.
pub fn xtables_match(name: &str, revision: u32, info: &[u8]) -> Expression {
    let attributes = [string(1, name), big_endian(2, revision), plain(3, info)];
    expression("match", &attributes)
}

pub fn counter() -> Expression {
    expression("counter", &[])
}

/// `code` is [`libc::NF_DROP`], [`libc::NF_ACCEPT`], or an `NFT_` verdict.
pub fn verdict(code: i32, chain: Option<&str>) -> Expression {
    let mut verdict = vec![big_endian(1, code.cast_unsigned())];
    verdict.extend(chain.map(|chain| string(2, chain)));
    let value = nested(2, &[nested(2, &verdict)]);
    expression("immediate", &[big_endian(1, 0), value])
}

pub fn jump(chain: &str) -> Expression {
    verdict(libc::NFT_JUMP, Some(chain))
}

pub fn goto(chain: &str) -> Expression {
    verdict(libc::NFT_GOTO, Some(chain))
}

pub fn accept() -> Expression {
    verdict(libc::NF_ACCEPT, None)
}

pub fn discard() -> Expression {
    verdict(libc::NF_DROP, None)
}

/// DNAT to the address in [`FIRST`] and the port in [`SECOND`].
pub fn dnat(family: Family) -> Expression {
    let family = match family {
        Family::V4 => libc::NFPROTO_IPV4,
        Family::V6 => libc::NFPROTO_IPV6,
    };
    let attributes = [
        big_endian(1, libc::NFT_NAT_DNAT.cast_unsigned()),
        big_endian(2, family.cast_unsigned()),
        big_endian(3, FIRST.0),
        big_endian(5, SECOND.0),
    ];
    expression("nat", &attributes)
}

/// Masquerades to a random port, from `ports` if given.
pub fn masquerade(ports: Option<(u16, u16)>) -> Expression {
    const PORTS_GIVEN: u32 = 1 << 1;
    const FULLY_RANDOM: u32 = 1 << 4;
    let Some((first, last)) = ports else {
        return expression("masq", &[big_endian(1, FULLY_RANDOM)]);
    };
    let attributes = [
        big_endian(1, FULLY_RANDOM | PORTS_GIVEN),
        big_endian(2, FIRST.0),
        big_endian(3, SECOND.0),
    ];
    [
        constant(&first.to_be_bytes(), FIRST),
        constant(&last.to_be_bytes(), SECOND),
        expression("masq", &attributes),
    ]
    .concat()
}

pub fn reject_with_reset() -> Expression {
    let kind = libc::NFT_REJECT_TCP_RST.cast_unsigned();
    expression("reject", &[big_endian(1, kind)])
}

pub fn reject_as_port_unreachable(family: Family) -> Expression {
    let code = match family {
        Family::V4 => 3,
        Family::V6 => 4,
    };
    let kind = libc::NFT_REJECT_ICMP_UNREACH.cast_unsigned();
    expression("reject", &[big_endian(1, kind), plain(2, &[code])])
}
