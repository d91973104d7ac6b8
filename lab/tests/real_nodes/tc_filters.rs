//! Another program on the client's veth, such as AWS's network policy agent. It tracks connections
//! for itself, so the address that it sees going out must be the one that it sees coming back.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{kernel_is_at_least, run_lines};
use lab::suite::Scenario;
use lab::sys::{self, Instruction};
use lab::{Cluster, Family, Host, Outcome, SILENCE, program, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_clsact_filter_sees_one_address_both_ways),
        scenario!(a_tcx_program_sees_one_address_both_ways).when(|_| kernel_is_at_least(6, 6)),
    ]
}

/// Drops the frames that have `word` at `offset`.
#[derive(Clone, Copy)]
struct Ban {
    offset: i32,
    word: u32,
}

/// The bans on a peer's address: as the destination of what the pod sends, and as the source of
/// what it receives. They read an address's last four bytes.
fn bans(peer: IpAddr) -> [Ban; 2] {
    let (offsets, word) = match peer {
        IpAddr::V4(ip) => ([30, 26], ip.to_bits()),
        IpAddr::V6(ip) => ([50, 34], ip.to_bits() as u32),
    };
    offsets.map(|offset| Ban { offset, word })
}

/// One client's filter bans the backend's address in both directions, and another's the Service's.
/// A flow that shows each address in one direction gets through neither.
fn sees_one_address<T>(c: &Cluster, install: impl Fn(&Host, [Ban; 2]) -> Result<T>) -> Result<()> {
    let far = c.node(1).backend("far")?;
    let web = c.service("web", |s| s.backends([&far]))?;
    for family in Family::BOTH {
        let clients = [c.node(0).pod("client")?, c.node(0).pod("client")?];
        let _filters = [
            install(&clients[0], bans(far.ips().of(family)))?,
            install(&clients[1], bans(web.cluster_ips.of(family)))?,
        ];
        c.settle()?;
        for target in web
            .cluster_ip(80)
            .filter(|target| target.family() == family)
        {
            let mut outcomes = Vec::new();
            for client in &clients {
                outcomes.push(client.probe(target, SILENCE * 3)?);
            }
            let answered = outcomes
                .iter()
                .filter(|o| matches!(o, Outcome::Answered(_)));
            ensure!(
                answered.count() == 1,
                "{target}, with the backend banned and with the Service banned: {outcomes:?}"
            );
        }
    }
    Ok(())
}

fn a_clsact_filter_sees_one_address_both_ways(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    sees_one_address(c, |pod, bans| {
        let device = node.veth_of(pod);
        run_lines(node, &format!("tc qdisc replace dev {device} clsact"))?;
        for (side, Ban { offset, word }) in ["ingress", "egress"].into_iter().zip(bans) {
            // Classic BPF: load the word, compare it, and return TC_ACT_SHOT or TC_ACT_UNSPEC.
            let code = format!("4,32 0 0 {offset},21 0 1 {word},6 0 0 2,6 0 0 4294967295");
            let filter = ["filter", "add", "dev", &device, side, "pref", "100"];
            node.run(
                program("tc")?
                    .args(filter)
                    .args(["bpf", "da", "bytecode", &code]),
            )?;
        }
        Ok(())
    })
}

fn a_tcx_program_sees_one_address_both_ways(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    sees_one_address(c, |pod, [sent, received]| {
        let link = node.ip(&format!("link show {}", node.veth_of(pod)))?;
        let index = link.split(':').next().context("no index")?.parse()?;
        let attach = |hook, ban| sys::attach(hook, sys::Target::Device(index), &dropper(ban));
        node.enter(|| {
            Ok([
                attach(sys::TCX_INGRESS, sent)?,
                attach(sys::TCX_EGRESS, received)?,
            ])
        })
    })
}

/// The same filter in eBPF.
fn dropper(Ban { offset, word }: Ban) -> [Instruction; 7] {
    [
        (0xbf, 6, 1, 0, 0),
        (0x20, 0, 0, 0, offset),
        (0x16, 0, 0, 2, word.cast_signed()),
        (0xb7, 0, 0, 0, -1),
        (0x95, 0, 0, 0, 0),
        (0xb7, 0, 0, 0, 2),
        (0x95, 0, 0, 0, 0),
    ]
}
