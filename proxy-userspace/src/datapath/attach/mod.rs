//! Keeping the programs attached: to the cgroup, and to devices as they come and go.

mod accelerators;
pub mod clsact;
mod follower;
mod hook;
mod link;
mod neighbours;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use accelerators::Accelerators;
pub use follower::{Follower, Report};
pub use hook::{Direction, Hook, LOOPBACK, TcPath, device_programs, pinned_hooks};

use self::hook::{CONNECT, Effort, NAME_PEER};
use self::link::PinnedLink;
use crate::datapath::cgroup::Cgroup;
use crate::datapath::sys::{self, AttachType, Target};
use crate::datapath::{PinDir, Program, Programs};
use crate::network::Network;
use crate::network::netlink::Netlink;

/// The result of one round of [`Hooks::reconcile`].
#[derive(Debug, Default)]
pub struct Round {
    /// Hooks that had lost their program since an earlier round.
    pub reattached: Vec<Hook>,
    /// Hooks whose link had lost its pin.
    pub repinned: Vec<Hook>,
    pub failures: Vec<(Hook, anyhow::Error)>,
}

pub struct Hooks {
    pins: Arc<PinDir>,
    programs: Programs,
    /// Where the socket programs go, if they can.
    cgroup: Option<Cgroup>,
    socket_path: bool,
    /// The accelerators' hooks, on other devices than pods'.
    node_hooks: BTreeMap<Hook, Program>,
    links: BTreeMap<Hook, PinnedLink>,
    /// The hooks that have had these programs.
    served: BTreeSet<Hook>,
    /// The hooks that have had earlier programs.
    inherited: BTreeSet<Hook>,
    /// Before Linux 6.6, programs are attached to devices as tc filters.
    has_tcx: bool,
    netlink: Netlink,
}

impl Hooks {
    /// Takes over the links that are pinned. Nothing changes until [`Self::reconcile`].
    pub fn adopt(
        pins: Arc<PinDir>,
        programs: Programs,
        cgroup: Option<Cgroup>,
        socket_path: bool,
    ) -> Result<Self> {
        let mut links = BTreeMap::new();
        for hook in pinned_hooks(&pins.links()) {
            links.insert(hook, PinnedLink::open(pins.links().join(hook.name()))?);
        }
        // No device has this index. Only a kernel with tcx fails the query for that reason.
        let trial = sys::create_link(
            programs.fd(Program::Ingress),
            Target::Device(i32::MAX as u32),
            AttachType::BPF_TCX_INGRESS,
        );
        let has_tcx = trial.is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV));
        let mut netlink = Netlink::open()?;
        let inherited = if has_tcx {
            BTreeSet::new()
        } else {
            clsact::our_hooks(&mut netlink)?.into_iter().collect()
        };
        Ok(Self {
            pins,
            programs,
            cgroup,
            socket_path,
            node_hooks: BTreeMap::new(),
            links,
            served: BTreeSet::new(),
            inherited,
            has_tcx,
            netlink,
        })
    }

    /// The next round swaps these in.
    pub fn set_programs(&mut self, programs: Programs) {
        self.programs = programs;
        self.inherited.append(&mut self.served);
    }

    /// Whether the device has a program of ours, from this agent or an earlier one.
    fn is_on(&self, device: u32) -> bool {
        device_programs(device).iter().any(|(hook, _)| {
            self.links.contains_key(hook)
                || self.served.contains(hook)
                || self.inherited.contains(hook)
        })
    }

    /// Whether the device has both of these programs.
    fn serves(&self, device: u32) -> bool {
        (device_programs(device).iter()).all(|(hook, _)| self.served.contains(hook))
    }

    fn wanted(&self, devices: &BTreeSet<u32>, tc_path: TcPath) -> BTreeMap<Hook, Program> {
        // Sockets that took the socket path before it was turned off keep their peer's name.
        let name_peer = NAME_PEER
            .into_iter()
            .filter(|program| self.socket_path || self.links.contains_key(&Hook::Socket(*program)));
        // It costs every TCP connection, so it is left out where the tc programs do its job.
        let has_programs_everywhere = self.has_tcx && tc_path == TcPath::On;
        let sockets = name_peer
            .chain((self.socket_path && !has_programs_everywhere).then_some(Program::Syn))
            .chain(CONNECT.into_iter().filter(|_| self.socket_path))
            .filter(|_| self.cgroup.is_some());
        sockets
            .map(|program| (Hook::Socket(program), program))
            .chain(devices.iter().copied().flat_map(device_programs))
            .chain(self.node_hooks.clone())
            .chain([(LOOPBACK, Program::Resend)])
            .collect()
    }

    /// Puts the programs on the cgroup, `lo` and `devices`, and takes ours off all others. One
    /// hook's failure doesn't stop the rest. Checks that cost more than a system
    /// call are only made if `is_thorough`.
    pub fn reconcile(
        &mut self,
        devices: &BTreeSet<u32>,
        tc_path: TcPath,
        is_thorough: bool,
    ) -> Round {
        let (wanted, mut round) = (self.wanted(devices, tc_path), Round::default());
        let mut order: Vec<_> = wanted.iter().collect();
        // A new device is waiting. `connect` goes last, so that `getpeername` is ready for it.
        order
            .sort_by_key(|(hook, program)| (self.served.contains(hook), CONNECT.contains(program)));
        for (&hook, &program) in order {
            let was_served = self.served.contains(&hook);
            match self.ensure(hook, program, is_thorough || !was_served) {
                Ok(Effort::Attached) if was_served => round.reattached.push(hook),
                Ok(Effort::Pinned) => round.repinned.push(hook),
                Ok(_) => drop(self.served.insert(hook)),
                // The device has gone since it was listed.
                Err(error)
                    if error
                        .downcast_ref::<std::io::Error>()
                        .and_then(std::io::Error::raw_os_error)
                        == Some(libc::ENODEV) => {}
                Err(error) => round.failures.push((hook, error)),
            }
        }
        let unwanted: BTreeSet<_> = self
            .links
            .keys()
            .chain(&self.served)
            .chain(&self.inherited)
            .copied()
            .filter(|hook| !wanted.contains_key(hook))
            .collect();
        for hook in unwanted {
            self.served.remove(&hook);
            self.inherited.remove(&hook);
            let removed = match (self.links.remove(&hook), hook) {
                (Some(link), _) => link.remove(),
                (None, Hook::Device(index, direction)) => {
                    clsact::detach(&mut self.netlink, &self.pins, index, &[direction])
                }
                (None, Hook::Socket(_) | Hook::Xdp(_)) => Ok(()),
            };
            round
                .failures
                .extend(removed.err().map(|error| (hook, error)));
        }
        round
    }

    fn ensure(&mut self, hook: Hook, program: Program, is_thorough: bool) -> Result<Effort> {
        let (target, target_id) = match hook {
            Hook::Device(..) if !self.has_tcx && !is_thorough => return Ok(Effort::Nothing),
            Hook::Device(index, direction) if !self.has_tcx => {
                return clsact::ensure(
                    &mut self.netlink,
                    &self.pins,
                    index,
                    direction,
                    &self.programs,
                    program,
                );
            }
            Hook::Device(index, _) | Hook::Xdp(index) => (Target::Device(index), index.into()),
            Hook::Socket(_) => {
                let cgroup = self.cgroup.as_ref().context("there is no cgroup")?;
                (Target::Cgroup(cgroup.folder.as_fd()), cgroup.id)
            }
        };
        if let Some(link) = self.links.get(&hook)
            && let Some(effort) =
                link.keep(&self.pins, target_id, &self.programs, program, is_thorough)?
        {
            return Ok(effort);
        }
        let fd = sys::create_link(self.programs.fd(program), target, hook.attach_type())?;
        self.links.insert(
            hook,
            PinnedLink::pin(&self.pins, fd, self.pins.links().join(hook.name()))?,
        );
        Ok(Effort::Attached)
    }
}

/// Takes all of our programs off their hooks.
pub fn detach_all(pins: &PinDir) -> Result<()> {
    for hook in pinned_hooks(&pins.links()) {
        PinnedLink::open(pins.links().join(hook.name()))?.remove()?;
    }
    let mut netlink = Netlink::open()?;
    for link in Network::read(&mut netlink)?.links {
        clsact::detach(&mut netlink, pins, link.index, &Direction::BOTH)
            .with_context(|| format!("can't detach from {:?}", link.name))?;
    }
    clsact::forget_all(pins);
    Ok(())
}
