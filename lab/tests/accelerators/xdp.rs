//! `--xdp`.

use anyhow::{Context, Result, ensure};
use lab::fixtures::{direct_return, finish_checksums, kernel_is_at_least, sent_in_xdp};
use lab::suite::Scenario;
use lab::sys;
use lab::{Cluster, Cni, Config, PATIENCE, program, scenario};

use crate::dsr::echo_all_sizes;

pub fn scenarios() -> Vec<Scenario> {
    let is_routed = |config: &Config| config.cni == Cni::Routed;
    // An older kernel doesn't say whether a veth's far end takes XDP's frames.
    let has_xdp = |config: &Config| config.cni == Cni::Routed && kernel_is_at_least(6, 3);
    vec![
        scenario!(it_forwards_those_packets_and_passes_the_rest)
            .alone()
            .when(has_xdp),
        scenario!(busy_flows_keep_their_backends_until_those_go)
            .alone()
            .when(has_xdp),
        scenario!(a_device_that_cannot_is_named_and_uses_tc)
            .alone()
            .when(is_routed),
        scenario!(a_device_with_another_program_is_named_and_uses_tc)
            .alone()
            .when(has_xdp),
    ]
}

/// Restarts the first node's agent with `--xdp`.
fn start(c: &Cluster, devices: &str, has_gro: bool) -> Result<()> {
    let node = c.node(0);
    node.set_switch_gro(has_gro)?;
    node.kill_proxy();
    node.start_proxy(
        node.launch()
            .proxy
            .with_flags(&[&format!("--xdp={devices}")]),
    )?;
    node.wait_until_ready()
}

fn it_forwards_those_packets_and_passes_the_rest(c: &Cluster) -> Result<()> {
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    start(c, "eth0", true)?;
    let (web, client) = direct_return(c, &[&backend])?;
    let serves = || {
        client
            .reaches(web.balancer(80), [&backend])?
            .seen_as(&client)
    };
    serves().context("with unfinished checksums")?;

    finish_checksums(&client)?;
    backend.run(program("ethtool")?.args(["-K", "eth0", "rx", "off"]))?;
    for target in &web.balancer(80) {
        let before = sent_in_xdp(node)?;
        client.reaches(target, [&backend])?.seen_as(&client)?;
        ensure!(
            sent_in_xdp(node)? >= before + 10,
            "XDP didn't take {target}"
        );
    }
    echo_all_sizes(&client, &web.balancer(80))?;
    client.reaches(web.node_port(node, 80), [&backend])?;
    node.pod("pod")?.reaches(web.cluster_ip(80), [&backend])?;
    ensure!(node.cli_text("status")?.contains("XDP on eth0"));

    node.kill_proxy();
    node.start_proxy(c.config().launch.clone())?;
    node.wait_until_ready()?;
    ensure!(!node.ip("link show eth0")?.contains("xdp"));
    serves()
}

/// XDP remembers the latest flows, in fewer slots than there are flows here.
fn busy_flows_keep_their_backends_until_those_go(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(1).backend("a")?, c.node(2).backend("b")?);
    start(c, "eth0", true)?;
    let (mut web, client) = direct_return(c, &[&a, &b])?;
    finish_checksums(&client)?;
    let mut flows = Vec::new();
    for target in (&web.balancer(80).udp()).into_iter().flat_map(|t| [t; 150]) {
        let mut flow = client.connect(target)?;
        let backend = flow.ask(PATIENCE).answer()?.backend;
        flows.push((flow, backend));
    }
    let before = sent_in_xdp(c.node(0))?;
    for (flow, backend) in &mut flows {
        // The last is too large for the tunnel.
        for size in [100, 100, 100, 1450] {
            ensure!(flow.echo(size, PATIENCE).answer()?.backend == *backend);
        }
    }
    ensure!(sent_in_xdp(c.node(0))? >= before + 3 * flows.len() as u64);
    web.change(|s| s.backends([&b]))?;
    (flows.iter_mut()).try_for_each(|(flow, _)| flow.reaches(&b).map(drop))
}

fn falls_back(c: &Cluster, devices: &str, has_gro: bool, reason: &str) -> Result<()> {
    let (node, backend) = (c.node(0), c.node(1).backend("backend")?);
    let (web, client) = direct_return(c, &[&backend])?;
    finish_checksums(&client)?;
    start(c, devices, has_gro)?;
    ensure!(
        node.proxy_log().contains(reason),
        "the log doesn't say {reason:?}"
    );
    client
        .reaches(web.balancer(80), [&backend])?
        .seen_as(&client)
}

fn a_device_that_cannot_is_named_and_uses_tc(c: &Cluster) -> Result<()> {
    falls_back(c, "nothing, eth0", false, "its far end would drop")?;
    ensure!(c.node(0).proxy_log().contains("is not an Ethernet uplink"));
    Ok(())
}

fn a_device_with_another_program_is_named_and_uses_tc(c: &Cluster) -> Result<()> {
    const PASS_EVERYTHING: [sys::Instruction; 2] = [(0xb7, 0, 0, 0, 2), (0x95, 0, 0, 0, 0)];
    let node = c.node(0);
    let listing = node.ip("link show eth0")?;
    let uplink = sys::Target::Device(listing.split(':').next().context("no index")?.parse()?);
    let _other = node.enter(|| Ok(sys::attach(sys::XDP, uplink, &PASS_EVERYTHING)?))?;
    falls_back(c, "eth0", true, "it has another XDP program")
}
