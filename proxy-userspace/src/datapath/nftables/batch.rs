//! Changes to one nftables table, which the kernel applies all at once or not at all.
//! The numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::expression::Expression;
use crate::model::Family;
use crate::network::netlink::{Ending, Message, Netlink, big_endian, nested, plain, string};

pub const SUBSYSTEM: u16 = (libc::NFNL_SUBSYS_NFTABLES as u16) << 8;

/// In a table's, a chain's and a rule's message alike.
pub const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
pub const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_POSITION: u16 = 6;
/// In a set's message and in that of its elements.
const SET_NAME: u16 = 2;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LEN: u16 = 5;
const SET_ID: u16 = 10;
const SET_ELEMENTS: u16 = 3;
/// So that a list of them fits in an attribute's 64 KiB.
const ELEMENTS_AT_ONCE: usize = 512;

/// Only the socket that made the table can change it, and it goes with that socket.
pub const OWNER: u32 = 2;
/// An owned table stays when its socket closes, for the next owner. Linux 6.9 added this.
pub const PERSIST: u32 = 4;

pub type Rule = Vec<Expression>;

pub struct Chain {
    pub name: String,
    /// `None` for a chain that only other chains lead to.
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy)]
pub struct Hook {
    /// `nat` or `filter`.
    pub kind: &'static str,
    /// Such as [`libc::NF_INET_PRE_ROUTING`].
    pub number: i32,
    pub priority: i32,
}

pub fn chain(name: &str, rules: Vec<Rule>) -> Chain {
    Chain {
        name: name.into(),
        hook: None,
        rules,
    }
}

pub fn base_chain(name: &str, hook: (&'static str, i32, i32), rules: Vec<Rule>) -> Chain {
    let (kind, number, priority) = hook;
    Chain {
        hook: Some(Hook {
            kind,
            number,
            priority,
        }),
        ..chain(name, rules)
    }
}

/// The payload of a message about `table`.
pub fn payload(family: Family, table: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    let family = match family {
        Family::V4 => libc::NFPROTO_IPV4,
        Family::V6 => libc::NFPROTO_IPV6,
    };
    let header = vec![family as u8, 0, 0, 0];
    [header, string(TABLE_NAME, table), attributes.concat()].concat()
}

pub struct Batch<'a> {
    family: Family,
    table: &'a str,
    messages: Vec<Message>,
}

impl<'a> Batch<'a> {
    pub fn new(family: Family, table: &'a str) -> Self {
        Self {
            family,
            table,
            messages: Vec::new(),
        }
    }

    /// Adds a message of the given `NFT_MSG_` type.
    fn push(mut self, kind: i32, flags: u16, attributes: &[Vec<u8>]) -> Self {
        self.messages.push(Message {
            kind: SUBSYSTEM | kind as u16,
            flags,
            payload: payload(self.family, self.table, attributes),
        });
        self
    }

    /// Makes the table, or gives it these flags.
    pub fn add_table(self, flags: u32) -> Self {
        let flags = [big_endian(TABLE_FLAGS, flags)];
        self.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &flags)
    }

    /// A table that isn't there is no error.
    pub fn remove_table(self) -> Self {
        self.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &[])
            .push(libc::NFT_MSG_DELTABLE, 0, &[])
    }

    pub fn remove_rules(self) -> Self {
        self.push(libc::NFT_MSG_DELRULE, 0, &[])
    }

    /// Makes those of `chains` that are missing, and appends their rules.
    pub fn add_chains(mut self, chains: &[Chain]) -> Self {
        for chain in chains {
            let mut attributes = vec![string(CHAIN_NAME, &chain.name)];
            if let Some(hook) = chain.hook {
                let place = [
                    big_endian(HOOK_NUMBER, hook.number.cast_unsigned()),
                    big_endian(HOOK_PRIORITY, hook.priority.cast_unsigned()),
                ];
                attributes.extend([
                    nested(CHAIN_HOOK, &place),
                    string(CHAIN_TYPE, hook.kind),
                    big_endian(CHAIN_POLICY, libc::NF_ACCEPT.cast_unsigned()),
                ]);
            }
            self = self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &attributes);
        }
        for chain in chains {
            for rule in &chain.rules {
                self = self.add_rule(&chain.name, rule, None);
            }
        }
        self
    }

    /// Puts it at the end of the chain, or `before` the rule that has that handle.
    pub fn add_rule(self, chain: &str, rule: &Rule, before: Option<u64>) -> Self {
        let mut attributes = vec![string(RULE_CHAIN, chain), nested(RULE_EXPRESSIONS, rule)];
        attributes.extend(before.map(|handle| plain(RULE_POSITION, &handle.to_be_bytes())));
        let place = if before.is_some() { 0 } else { NLM_F_APPEND };
        self.push(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | place, &attributes)
    }

    /// Makes the set, unless it exists.
    pub fn add_set(self, name: &str, key_type: u32, key_len: usize) -> Self {
        let set = [
            string(SET_NAME, name),
            big_endian(SET_KEY_TYPE, key_type),
            big_endian(SET_KEY_LEN, key_len as u32),
            big_endian(SET_ID, 1),
        ];
        self.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &set)
    }

    pub fn add_elements(self, set: &str, keys: &[Vec<u8>]) -> Self {
        // An element of the list, its key and that key's value are each attribute 1.
        let element = |key: &Vec<u8>| nested(1, &[nested(1, &[plain(1, key)])]);
        keys.chunks(ELEMENTS_AT_ONCE).fold(self, |batch, keys| {
            let elements = nested(SET_ELEMENTS, &Vec::from_iter(keys.iter().map(element)));
            let list = [string(SET_NAME, set), elements];
            batch.push(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, &list)
        })
    }

    pub fn remove_rule(self, chain: &str, handle: u64) -> Self {
        let rule = [
            string(RULE_CHAIN, chain),
            plain(RULE_HANDLE, &handle.to_be_bytes()),
        ];
        self.push(libc::NFT_MSG_DELRULE, 0, &rule)
    }

    pub fn commit(self, netlink: &mut Netlink) -> io::Result<()> {
        netlink.transact(&self.messages, Ending::Commit)
    }

    /// Has the kernel check the batch, and change nothing. It loads the modules needed.
    pub fn try_out(self, netlink: &mut Netlink) -> io::Result<()> {
        netlink.transact(&self.messages, Ending::Abort)
    }
}
