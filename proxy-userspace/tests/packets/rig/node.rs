//! The programs and their maps, and running one hook at a time.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use proxy_common::flow::{Flow, FlowKind, Timeouts};
use proxy_common::net::Subnet;
use proxy_common::node::{NodeAddress, Settings};
use proxy_common::report::Outcome;
use proxy_userspace::config::DetectLocal;
use proxy_userspace::datapath::attach::Hooks;
use proxy_userspace::datapath::sys::{self, Trial};
use proxy_userspace::datapath::writer::{Tables, Writer};
use proxy_userspace::datapath::{self, Datapath, Janitor, Limits, LoadOptions, Maps, Program};
use proxy_userspace::network::Network;
use proxy_userspace::network::netlink::Netlink;

use super::namespace::{Namespace, private_pins};
use super::tap::Tap;
use super::wire::{ETHERNET_LEN, framed};
use super::{Net, Packet, Port, Service};

/// The size of the flow table.
pub const FLOWS: u16 = 128;
pub const SNAT_PORTS: Range<u16> = 2000..12_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Next,
    Drop,
    Redirect,
}

pub struct Node {
    pub datapath: Datapath,
    pub writer: Writer,
    pub(super) namespace: Namespace,
    _hooks: Hooks,
    outcomes_before: Vec<u64>,
}

pub fn options(flows: u16) -> LoadOptions {
    let pods = |net: Net| Subnet::new(net.pod(0).ip(), net.pick(14, 30));
    let settings = Settings {
        pods_v4: pods(Net::V4),
        pods_v6: pods(Net::V6),
        timeouts: Timeouts::KUBE_PROXY,
        first_snat_port: SNAT_PORTS.start,
        snat_ports: SNAT_PORTS.len() as u16,
        ..Settings::default()
    };
    LoadOptions {
        limits: Limits {
            flows: Some(flows.into()),
            ..Limits::default()
        },
        settings,
        ..LoadOptions::default()
    }
}

impl Node {
    pub(super) fn start() -> Self {
        let namespace = Namespace::create();
        let datapath = Datapath::load_unpinned(&options(FLOWS)).unwrap();
        let mut hooks = Hooks::adopt(
            Arc::new(private_pins()),
            datapath.programs.clone(),
            None,
            false,
        )
        .unwrap();
        let failures = hooks
            .reconcile(&describe_network(&datapath.maps), true)
            .failures;
        assert!(failures.is_empty(), "{failures:?}");
        Self {
            writer: Writer::new(Tables::adopt(&datapath.maps).unwrap()),
            datapath,
            namespace,
            _hooks: hooks,
            outcomes_before: Vec::new(),
        }
    }

    pub(super) fn reset(&mut self) {
        self.configure(|_| ());
        describe_network(self.maps());
        self.writer = Writer::new(Tables::adopt(self.maps()).unwrap());
        self.writer
            .write_service_ranges([].into_iter(), [].into_iter())
            .unwrap();
        self.writer.prune().unwrap();
        self.expire_all();
        let maps = self.maps();
        for (key, _) in maps.affinity.entries().unwrap() {
            maps.affinity.remove(&key).unwrap();
        }
        for tap in &self.namespace.taps {
            while tap.try_receive().is_some() {}
        }
        self.outcomes_before = Outcome::ALL
            .iter()
            .map(|outcome| maps.outcome_count(*outcome).unwrap())
            .collect();
    }

    /// Runs `test` with `datapath` in place of the shared one. Devices keep the latter.
    pub fn with<T>(&mut self, datapath: &mut Datapath, test: impl FnOnce(&mut Self) -> T) -> T {
        describe_network(&datapath.maps);
        let mut writer = Writer::new(Tables::adopt(&datapath.maps).unwrap());
        let mut swap = |node: &mut Self| {
            std::mem::swap(&mut node.datapath, datapath);
            std::mem::swap(&mut node.writer, &mut writer);
        };
        swap(self);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(self)));
        swap(self);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn maps(&self) -> &Maps {
        &self.datapath.maps
    }

    pub fn tap(&self, port: Port) -> &Tap {
        &self.namespace.taps[port as usize]
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = options(FLOWS).settings;
        change(&mut settings);
        self.maps().settings.put(&0, &settings).unwrap();
    }

    pub fn serve(&mut self, service: &Service) {
        let (key, rows) = service.rows();
        self.writer.write(&key, &rows).unwrap();
        self.maps().advance_epoch().unwrap();
    }

    /// How often `outcome` has come about in this test.
    pub fn count(&self, outcome: Outcome) -> u64 {
        self.maps().outcome_count(outcome).unwrap() - self.outcomes_before[outcome as usize]
    }

    pub fn flows(&self) -> Vec<Flow> {
        let mut flows = Vec::new();
        self.maps().scan_flows(|flow| flows.push(flow)).unwrap();
        flows
    }

    /// Has `seconds` go by for every flow.
    pub fn age(&self, seconds: u32) {
        for (slot, mut flow) in self.maps().flows.entries().unwrap() {
            if flow.kind() != FlowKind::Free {
                let back = (seconds * 1000).wrapping_neg();
                (flow.opened, flow.last_seen) = (flow.opened.plus(back), flow.last_seen.plus(back));
                self.maps().flows.put(&slot, &flow).unwrap();
            }
        }
    }

    pub fn sweep(&self) {
        Janitor::new(&self.datapath).sweep().unwrap();
    }

    fn expire_all(&self) {
        self.age(2 * Timeouts::KUBE_PROXY.established);
        self.sweep();
    }

    /// Asserts that flows leave nothing behind once they have expired.
    pub fn assert_drains(&self) {
        self.expire_all();
        let maps = self.maps();
        assert_eq!(self.flows(), []);
        assert_eq!(maps.flow_index.entries().unwrap(), []);
        maps.flows
            .scan(|slot, flow| assert_eq!(flow.lock, 0, "slot {slot}"))
            .unwrap();
        maps.flow_counts
            .scan(|cell, count| assert_eq!(count.packed, 0, "cell {cell}"))
            .unwrap();
        for (key, load) in maps.loads.entries().unwrap() {
            assert!(
                key.port == 0 || load.connections == 0,
                "{key:?} has {load:?}"
            );
        }
    }

    pub fn try_frame(
        &self,
        program: Program,
        trial: Trial,
        frame: &[u8],
    ) -> io::Result<(Verdict, Vec<u8>)> {
        let (code, frame) = sys::try_frame(self.datapath.programs.fd(program), frame, trial)?;
        let verdict = match code {
            -1 => Verdict::Next,
            2 => Verdict::Drop,
            7 => Verdict::Redirect,
            _ => panic!("verdict {code}"),
        };
        Ok((verdict, frame))
    }

    /// A packet that the node forwards, on one of `port`'s hooks.
    pub fn trial(&self, port: Port) -> Trial {
        let device = self.tap(port).index;
        Trial {
            device,
            arrival_device: device,
            checks_card_sum: false,
        }
    }

    /// The verdict of `port`'s ingress hook, and the IP packet that it leaves.
    pub fn offer(&self, port: Port, ip: &[u8]) -> (Verdict, Vec<u8>) {
        let (verdict, mut frame) = self
            .try_frame(Program::Ingress, self.trial(port), &framed(ip))
            .unwrap();
        (verdict, frame.split_off(ETHERNET_LEN))
    }

    /// Asserts that a hook lets `ip` go on, and returns it as it is then.
    #[track_caller]
    pub fn pass(&self, program: Program, port: Port, ip: &[u8]) -> Vec<u8> {
        self.pass_summed(program, port, ip, true)
    }

    #[track_caller]
    fn pass_summed(&self, program: Program, port: Port, ip: &[u8], is_summed: bool) -> Vec<u8> {
        let trial = Trial {
            checks_card_sum: is_summed && datapath::version() >= (6, 11),
            ..self.trial(port)
        };
        let sent = framed(ip);
        let (verdict, mut frame) = self.try_frame(program, trial, &sent).unwrap();
        assert_eq!(verdict, Verdict::Next, "of {program:?}");
        assert_eq!(frame[..ETHERNET_LEN], sent[..ETHERNET_LEN]);
        frame.split_off(ETHERNET_LEN)
    }

    /// Asserts that only addresses, ports and checksums change, and rightly.
    #[track_caller]
    fn translate(&self, program: Program, port: Port, packet: &Packet) -> Packet {
        // As in netfilter, a card's sum goes stale if there is no checksum to cancel the change.
        let bytes = self.pass_summed(program, port, &packet.bytes(), !packet.is_unsummed);
        let translated = packet.readdressed_as(&bytes);
        assert_eq!(bytes, translated.bytes(), "{program:?} of {packet:?}");
        translated
    }

    #[track_caller]
    pub fn enter(&self, packet: &Packet) -> Packet {
        self.translate(Program::Ingress, Port::towards(packet.from), packet)
    }

    #[track_caller]
    pub fn leave(&self, packet: &Packet) -> Packet {
        self.translate(Program::Egress, Port::towards(packet.to), packet)
    }

    #[track_caller]
    pub fn forward(&self, packet: &Packet) -> Packet {
        self.leave(&self.enter(packet))
    }
}

fn describe_network(maps: &Maps) -> Network {
    let network = Network::read(&mut Netlink::open().unwrap()).unwrap();
    for link in &network.links {
        maps.devices
            .put(
                &link.index,
                &network.device(link, &DetectLocal::ClusterCidr),
            )
            .unwrap();
    }
    let entry = NodeAddress {
        serves_node_ports: 1,
        overrides_cluster_ip: 1,
    };
    for address in &network.addresses {
        maps.node_addrs.put(&address.ip.into(), &entry).unwrap();
    }
    network
}
