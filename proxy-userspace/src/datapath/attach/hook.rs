//! The places where the programs run.

use std::collections::BTreeSet;
use std::fs;

use proxy_common::node::LOOPBACK_INDEX;

use crate::datapath::Program;
use crate::datapath::sys::AttachType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcPath {
    On,
    /// It opens no flow, but stays on its devices for the flows that it has.
    Finishing,
    Off,
}

/// A place where a program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Socket(Program),
    Device(u32, Direction),
    Xdp(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    /// Attached first, so that no request is translated before its reply can be.
    Egress,
    Ingress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];

    pub(super) const fn program(self) -> Program {
        match self {
            Self::Egress => Program::Egress,
            Self::Ingress => Program::Ingress,
        }
    }
}

/// It has refused SYNs come again. No pod's device has this index.
pub const LOOPBACK: Hook = Hook::Device(LOOPBACK_INDEX, Direction::Egress);

pub(super) const CONNECT: [Program; 2] = [Program::Connect4, Program::Connect6];

/// These serve the sockets that `connect` has changed, for as long as they live.
pub(super) const NAME_PEER: [Program; 3] = [Program::Peer4, Program::Peer6, Program::Release];

impl Hook {
    /// The name of its link's pin.
    pub fn name(self) -> String {
        match self {
            Self::Socket(program) => program.name().trim_start_matches("proxy_").to_owned(),
            Self::Device(index, Direction::Ingress) => format!("{index}_ingress"),
            Self::Device(index, Direction::Egress) => format!("{index}_egress"),
            Self::Xdp(index) => format!("{index}_xdp"),
        }
    }

    fn from_name(name: &str) -> Option<Self> {
        let device = name
            .split_once('_')
            .and_then(|(index, _)| index.parse().ok());
        let devices = device.into_iter().flat_map(|index| {
            let [egress, ingress] = Direction::BOTH.map(|direction| Self::Device(index, direction));
            [egress, ingress, Self::Xdp(index)]
        });
        CONNECT
            .into_iter()
            .chain(NAME_PEER)
            .chain([Program::Syn])
            .map(Self::Socket)
            .chain(devices)
            .find(|hook| hook.name() == name)
    }

    pub fn attach_type(self) -> AttachType {
        match self {
            Self::Socket(Program::Connect4) => AttachType::BPF_CGROUP_INET4_CONNECT,
            Self::Socket(Program::Connect6) => AttachType::BPF_CGROUP_INET6_CONNECT,
            Self::Socket(Program::Peer4) => AttachType::BPF_CGROUP_INET4_GETPEERNAME,
            Self::Socket(Program::Release) => AttachType::BPF_CGROUP_INET_SOCK_RELEASE,
            Self::Socket(Program::Syn) => AttachType::BPF_CGROUP_SOCK_OPS,
            Self::Socket(_) => AttachType::BPF_CGROUP_INET6_GETPEERNAME,
            Self::Device(_, Direction::Ingress) => AttachType::BPF_TCX_INGRESS,
            Self::Device(_, Direction::Egress) => AttachType::BPF_TCX_EGRESS,
            Self::Xdp(_) => AttachType::BPF_XDP,
        }
    }
}

/// The two hooks of a pod's device, each with its program.
pub fn device_programs(device: u32) -> [(Hook, Program); 2] {
    Direction::BOTH.map(|direction| (Hook::Device(device, direction), direction.program()))
}

/// The same for another device, on which only the accelerators work.
pub fn node_programs(device: u32) -> [(Hook, Program); 2] {
    [
        (Hook::Device(device, Direction::Egress), Program::NodeEgress),
        (
            Hook::Device(device, Direction::Ingress),
            Program::NodeIngress,
        ),
    ]
}

/// The hooks that have a link pinned in `folder`.
pub fn pinned_hooks(folder: &std::path::Path) -> BTreeSet<Hook> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten();
    names
        .filter_map(|entry| Hook::from_name(entry.file_name().to_str()?))
        .collect()
}

/// What it took to put a program on its hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effort {
    Nothing,
    Pinned,
    Attached,
}
