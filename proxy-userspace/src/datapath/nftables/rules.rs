//! The chains of our table. They are the same whatever Services there are.
//!
//! A rule can ask a BPF program only yes or no. So the backend is read out bit by bit into
//! the packet's own source address and port, as `proxy_common::readout` describes. These
//! are put back from conntrack before the packet leaves the table.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use proxy_common::net::TCP;
use proxy_common::readout::{PORT_GUESSES, PORT_QUESTIONS};

use super::batch::{Chain, Rule, base_chain, chain};
use super::expression::{self as step, Expression, FIRST, Field, SECOND, THIRD, goto, jump};
use super::handshakes;
use crate::datapath::{Program, Programs};
use crate::model::Family;

/// Just ahead of iptables' `nat` table, where kube-proxy's rules come first.
const EARLY: i32 = libc::NF_IP_PRI_NAT_DST - 1;
/// After it, so that the operator's own NAT rules come first.
const LATE: i32 = libc::NF_IP_PRI_NAT_DST + 10;
const MASQUERADE: i32 = libc::NF_IP_PRI_NAT_SRC - 1;
/// A decision is asked for this often, if other packets keep overwriting it.
const TRIES: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub masquerade_mark: u32,
    pub snat_ports: Option<RangeInclusive<u16>>,
    /// NodePorts are served on 127.0.0.1, which needs `route_localnet`.
    pub localhost_node_ports: bool,
    /// Most backends are in these, so they make the best guess.
    pub pod_ranges: Vec<IpNet>,
}

/// `can_copy`: the kernel has the `dup` expression.
pub fn chains(
    family: Family,
    options: &Options,
    programs: &Programs,
    can_copy: bool,
) -> Vec<Chain> {
    let rules = Rules {
        family,
        options,
        programs,
    };
    let mut chains = rules.entry_chains();
    chains.extend(rules.answer_chains());
    chains.push(rules.masquerade_chain());
    chains.extend(handshakes::chains(family, programs, can_copy));
    let serves_localhost = options.localhost_node_ports && family == Family::V4;
    chains.extend(serves_localhost.then(|| rules.martian_chain()));
    chains
}

struct Rules<'a> {
    family: Family,
    options: &'a Options,
    programs: &'a Programs,
}

impl Rules<'_> {
    fn ask(&self, program: Program) -> Expression {
        step::ask(self.programs.fd(program))
    }

    /// The chains that ask for a decision on a flow's first packet.
    fn entry_chains(&self) -> Vec<Chain> {
        let stages = [
            ("frontend", Program::DecideEarly),
            ("node-port", Program::DecideNodePort),
            ("late", Program::DecideLate),
        ];
        let [frontend, mut node_port, late] =
            stages.map(|(name, program)| vec![self.ask(program), goto(name)]);
        node_port.insert(0, step::destination_is_local());

        let mut chains = Vec::new();
        for (name, hook) in [
            ("prerouting", libc::NF_INET_PRE_ROUTING),
            ("output", libc::NF_INET_LOCAL_OUT),
        ] {
            let early = vec![frontend.clone(), node_port.clone()];
            chains.push(base_chain(name, ("nat", hook, EARLY), early));
            let name = format!("{name}-late");
            chains.push(base_chain(&name, ("nat", hook, LATE), vec![late.clone()]));
        }
        // `answer` returns only if the decision was overwritten before it was carried out.
        for (name, program) in stages {
            let mut rules = vec![vec![jump("answer")]];
            rules.resize(TRIES, vec![self.ask(program), jump("answer")]);
            rules.push(vec![self.ask(Program::CountLost), step::discard()]);
            chains.push(chain(name, rules));
        }
        chains
    }

    /// The chains that carry a decision out.
    fn answer_chains(&self) -> Vec<Chain> {
        let answer = vec![
            vec![self.ask(Program::HasBackend), goto("translate")],
            vec![self.ask(Program::ConfirmRefusal), goto("refuse")],
            vec![self.ask(Program::ConfirmDrop), step::discard()],
        ];
        let refuse = vec![
            vec![step::has_protocol(TCP), step::reject_with_reset()],
            vec![step::reject_as_port_unreachable(self.family)],
        ];
        let mut chains = vec![chain("answer", answer), chain("refuse", refuse)];

        let source = Field::source(self.family);
        let mut translate = vec![
            vec![jump(&self.guess_port(0, 0, &mut chains))],
            self.guess_address(),
        ];
        let bytes = [source, Field::SOURCE_PORT]
            .into_iter()
            .flat_map(|field| (0..field.size()).map(move |byte| (field, byte)));
        for (index, (field, byte)) in bytes.enumerate() {
            let flip = |bit: u8| {
                let mut flipped = vec![0; field.size()];
                flipped[byte] = 1 << bit;
                vec![
                    self.ask(Program::NextBit),
                    step::load(field, FIRST),
                    step::bitwise(&vec![u8::MAX; field.size()], &flipped),
                    step::store(field, FIRST),
                ]
            };
            let name = format!("byte-{index}");
            translate.push(vec![self.ask(Program::NextBit), jump(&name)]);
            chains.push(chain(&name, (0..8).map(flip).collect()));
        }
        let dnat = [
            step::load(source, FIRST),
            step::load(Field::SOURCE_PORT, SECOND),
            self.restore_source(),
            step::dnat(self.family),
        ]
        .concat();
        let mark = self.options.masquerade_mark;
        let set_mark = [
            step::meta(libc::NFT_META_MARK),
            step::bitwise(&(!mark).to_ne_bytes(), &mark.to_ne_bytes()),
            step::set_mark(),
        ];
        translate.extend([
            vec![
                self.ask(Program::ConfirmMasquerade),
                set_mark.concat(),
                dnat.clone(),
            ],
            vec![self.ask(Program::ConfirmDnat), dnat],
            vec![self.restore_source()],
        ]);
        chains.push(chain("translate", translate));
        chains
    }

    /// Adds the chains that ask for the rest of a port guess's number, given its lowest `asked`
    /// bits, and write that guess. Returns the name of the first.
    fn guess_port(&self, asked: u32, number: usize, chains: &mut Vec<Chain>) -> String {
        let mut rules = Vec::new();
        for bit in asked..PORT_QUESTIONS {
            let if_set = self.guess_port(bit + 1, number | 1 << bit, chains);
            rules.push(vec![self.ask(Program::NextBit), goto(&if_set)]);
        }
        let port = match PORT_GUESSES[number] {
            0 => step::load(Field::DESTINATION_PORT, FIRST),
            port => step::constant(&port.to_be_bytes(), FIRST),
        };
        rules.push(vec![port, step::store(Field::SOURCE_PORT, FIRST)]);
        let name = format!("port-{number}");
        chains.push(chain(&name, rules));
        name
    }

    /// Guesses the pod range, or else the client's own address. Each byte of the whole guess that
    /// is right saves eight questions.
    fn guess_address(&self) -> Rule {
        let mut rule = Vec::new();
        let mut ranges = self.options.pod_ranges.iter().map(IpNet::network);
        if let Some(network) = ranges.find(|network| Family::of(*network) == self.family) {
            rule.push(match network {
                IpAddr::V4(network) => step::constant(&network.octets(), FIRST),
                IpAddr::V6(network) => step::constant(&network.octets(), FIRST),
            });
            rule.push(step::store(Field::source(self.family), FIRST));
        }
        rule.push(self.ask(Program::CompareGuess));
        rule
    }

    fn restore_source(&self) -> Expression {
        let address = match self.family {
            Family::V4 => libc::NFT_CT_SRC_IP,
            Family::V6 => libc::NFT_CT_SRC_IP6,
        };
        [
            step::original(address, THIRD),
            step::store(Field::source(self.family), THIRD),
            step::original(libc::NFT_CT_PROTO_SRC, THIRD),
            step::store(Field::SOURCE_PORT, THIRD),
        ]
        .concat()
    }

    fn masquerade_chain(&self) -> Chain {
        let mark = self.options.masquerade_mark;
        let ports = self
            .options
            .snat_ports
            .clone()
            .map(RangeInclusive::into_inner);
        let rule = vec![
            step::meta(libc::NFT_META_MARK),
            step::has_any(&mark.to_ne_bytes()),
            // A tunnel's outer packet inherits the mark, and must not be masqueraded too.
            step::meta(libc::NFT_META_MARK),
            step::bitwise(&(!mark).to_ne_bytes(), &[0; 4]),
            step::set_mark(),
            step::masquerade(ports),
        ];
        let hook = ("nat", libc::NF_INET_POST_ROUTING, MASQUERADE);
        base_chain("postrouting", hook, vec![rule])
    }

    /// `route_localnet` would let a neighbour reach whatever listens on 127.0.0.1.
    fn martian_chain(&self) -> Chain {
        const ESTABLISHED_OR_RELATED: u32 = 0b110;
        const DNAT: u32 = 1 << 5;
        let accept_if = |load, test| vec![load, test, step::accept()];
        let has =
            |key, bits: u32| accept_if(step::conntrack(key), step::has_any(&bits.to_ne_bytes()));
        let first_byte = step::load(Field::destination(Family::V4).byte(0), FIRST);
        let loopback = proxy_common::node::LOOPBACK_INDEX.to_ne_bytes();
        let rules = vec![
            accept_if(first_byte, step::differs_from(&[127])),
            accept_if(step::meta(libc::NFT_META_IIF), step::equals(&loopback)),
            has(libc::NFT_CT_STATE, ESTABLISHED_OR_RELATED),
            has(libc::NFT_CT_STATUS, DNAT),
            vec![self.ask(Program::CountMartian), step::discard()],
        ];
        let hook = ("filter", libc::NF_INET_LOCAL_IN, libc::NF_IP_PRI_FILTER);
        base_chain("martians", hook, rules)
    }
}
