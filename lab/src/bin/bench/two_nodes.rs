//! A client and its server on two nodes, each with a firewall like that of a NetworkPolicy engine.

use anyhow::Result;
use lab::{Source, in_parallel, program};

use crate::applications;
use crate::options::{Options, Part};
use crate::report::{Report, progress};
use crate::testbed::{Contender, Pair, Testbed};
use crate::traffic::Heat;
use crate::workload::{Lane, Workload};

/// An open connection's cost doesn't depend on their number.
const SERVICES: usize = 100;

/// The checks that Calico's iptables dataplane makes of an established flow: marks and a reverse
/// path check in `raw`, early accepts in `mangle`, and a chain for each direction of each pod.
const FIREWALL: &str = "*raw
-A PREROUTING -j MARK --set-xmark 0x0/0xf0000
-A PREROUTING -i veth+ -j MARK --set-xmark 0x40000/0x40000
-A PREROUTING -m mark --mark 0x40000/0x40000 -m rpfilter --validmark --invert -j DROP
-A PREROUTING -m mark --mark 0x10000/0x10000 -j ACCEPT
COMMIT
*mangle
-A PREROUTING -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A POSTROUTING -m mark --mark 0x10000/0x10000 -j RETURN
-A POSTROUTING -j MARK --set-xmark 0x0/0xf0000
-A POSTROUTING -m conntrack --ctstate DNAT -j RETURN
COMMIT
*nat
-A POSTROUTING -o wan -j MASQUERADE
COMMIT
*filter
:pods - [0:0]
:from-pods - [0:0]
:to-pods - [0:0]
:pod - [0:0]
-A FORWARD -j pods
-A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT
-A pods -j MARK --set-xmark 0x0/0xe0000
-A pods -i veth+ -j from-pods
-A pods -o veth+ -j to-pods
{dispatch}-A pod -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A pod -m conntrack --ctstate INVALID -j DROP
-A pod -j MARK --set-xmark 0x10000/0x10000
COMMIT
";

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("Building two nodes for each contender");
    let wanted = [
        Contender::NoProxy,
        Contender::Ours,
        Contender::FastPath,
        Contender::Nftables,
    ];
    let contenders = Vec::from_iter(options.among(&wanted).into_iter().flat_map(|one| [one; 2]));
    let testbed = Testbed::build(&contenders, SERVICES, options.cni(), Source::Kubernetes)?;
    let dispatch = (2..10)
        .rev()
        .map(|pod| format!("-A from-pods -i veth{pod} -g pod\n-A to-pods -o veth{pod} -g pod\n"));
    let firewall = FIREWALL.replace("{dispatch}", &String::from_iter(dispatch));
    in_parallel(&testbed.stations, |station| {
        (testbed.node(station)).feed(&mut program("iptables-restore")?, &firewall)?;
        testbed.start_proxy(station)
    })?;
    let pairs = Vec::from_iter(testbed.stations.chunks(2).map(|pair| (&pair[0], &pair[1])));
    if options.wants(Part::TwoNodes) {
        exchanges(&pairs, options.rounds(), report)?;
    }
    if options.wants(Part::Applications) {
        applications::run(&testbed, &pairs, options.loads(), report)?;
    }
    Ok(())
}

fn exchanges(pairs: &[Pair], rounds: usize, report: &mut Report) -> Result<()> {
    for (workload, id, protocol) in [
        (Workload::TcpExchange, "two-nodes-tcp", "TCP"),
        (Workload::UdpExchange, "two-nodes-udp", "UDP"),
    ] {
        let what = format!("{protocol} request and response across two nodes");
        progress(&format!("Timing: {what}"));
        let lanes = pairs.iter().map(|&(near, far)| Lane {
            label: near.contender.label().into(),
            station: far,
            client: &near.client,
            addresses: vec![match &far.single {
                Some(spec) => spec.cluster_ip(80)[0].address,
                None => far.servers[0].address(),
            }],
        });
        let heat = Heat::run(workload, lanes.collect(), rounds)?;
        report.table(heat.table(id, what.clone()))?;
        heat.fast_path_against_floor(0.70, &what, report)?;
    }
    Ok(())
}
