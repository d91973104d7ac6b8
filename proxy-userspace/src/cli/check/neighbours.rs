//! Other software on the hooks and devices that the proxy uses.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::fd::AsFd;

use anyhow::Result;
use proxy_common::node::LOOPBACK_INDEX;

use super::Finding;
use crate::cli::attachments::{self, Devices, SOCKET_PROGRAMS};
use crate::cli::output::some_of;
use crate::config::{Config, SocketLb};
use crate::datapath::attach::{Direction, Hook, clsact};
use crate::datapath::cgroup::Cgroup;
use crate::datapath::sys::{self, Target};
use crate::network::IPVS_DEVICE;

const CNI_CONFIGURATION: &str = "/etc/cni/net.d";

pub fn ipvs_device() -> Result<Finding> {
    let has_it = Devices::read()?
        .network
        .links
        .iter()
        .any(|link| link.name == IPVS_DEVICE);
    Ok(if has_it {
        Finding::warn(
            "kube-proxy's IPVS mode binds Service addresses to this device",
            "stop kube-proxy, then run `kube-proxy --cleanup`, or `ip link delete kube-ipvs0` and `ipvsadm --clear`",
        )
    } else {
        Finding::ok("absent")
    })
}

fn has_tcx() -> bool {
    let hook = Hook::Device(LOOPBACK_INDEX, Direction::Ingress);
    sys::attached_programs(Target::Device(LOOPBACK_INDEX), hook.attach_type()).is_ok()
}

/// The hooks that each foreign program is on, by where it stands to ours.
#[derive(Default)]
struct Others {
    before: BTreeMap<String, Vec<String>>,
    after: BTreeMap<String, Vec<String>>,
}

impl Others {
    /// `chain` is in running order, with `None` for ours. Until that is attached, `goes_first` says
    /// where it will be.
    fn note(&mut self, hook: &str, chain: Vec<Option<String>>, goes_first: bool) {
        let ours = chain
            .iter()
            .position(Option::is_none)
            .unwrap_or(if goes_first { 0 } else { chain.len() });
        for (place, name) in chain.into_iter().enumerate() {
            let side = if place < ours {
                &mut self.before
            } else {
                &mut self.after
            };
            name.into_iter()
                .for_each(|name| side.entry(name).or_default().push(hook.into()));
        }
    }
}

fn list(programs: &BTreeMap<String, Vec<String>>) -> String {
    some_of(
        programs
            .iter()
            .map(|(name, hooks)| format!("{name} ({})", some_of(hooks))),
    )
}

pub fn other_programs(config: &Config) -> Result<Finding> {
    let names: HashMap<_, _> = aya::programs::loaded_programs()
        .flatten()
        .map(|info| (info.id(), String::from_utf8_lossy(info.name()).into_owned()))
        .filter(|(_, name)| !name.is_empty())
        .collect();
    let name_of = |id| {
        names
            .get(&id)
            .cloned()
            .unwrap_or_else(|| format!("program {id}"))
    };
    let linked = |target: Target, hook: Hook| -> Result<Vec<_>> {
        let ours = attachments::our_link(&config.pin_dir, hook).map(|link| link.program_id);
        let ids = sys::attached_programs(target, hook.attach_type())?.into_iter();
        Ok(ids
            .map(|id| (Some(id) != ours).then(|| name_of(id)))
            .collect())
    };

    let (mut others, has_tcx) = (Others::default(), has_tcx());
    for found in Devices::read()?.hooks(&config.pin_dir)? {
        let Hook::Device(index, _) = found.hook else {
            continue;
        };
        if !has_tcx && found.filters.iter().any(clsact::Filter::is_in_our_way) {
            return Ok(Finding::fail(
                format!(
                    "a tc filter of another kind or protocol holds priority 1 on {}",
                    found.name
                ),
                "move it to a later priority, or use Linux 6.6",
            ));
        }
        // The kernel runs tcx programs, and then tc filters. A device may have gone since it was listed.
        let mut chain = linked(Target::Device(index), found.hook).unwrap_or_default();
        chain.extend(found.filters.iter().map(|filter| {
            (!filter.is_ours).then(|| {
                filter
                    .program
                    .map_or_else(|| format!("a {} filter", filter.kind), name_of)
            })
        }));
        others.note(&found.name, chain, true);
    }
    let cgroup = config
        .cgroup_root
        .as_deref()
        .map_or_else(Cgroup::node_root, Cgroup::open);
    if let Some(cgroup) = cgroup.ok().filter(|_| config.socket_lb != SocketLb::Off) {
        for hook in SOCKET_PROGRAMS.map(Hook::Socket) {
            others.note(
                &hook.name(),
                linked(Target::Cgroup(cgroup.folder.as_fd()), hook)?,
                false,
            );
        }
    }

    let after = format!("after ours: {}", list(&others.after));
    Ok(match (others.before.is_empty(), others.after.is_empty()) {
        (true, true) => Finding::ok("none on our hooks"),
        (true, false) => Finding::ok(after),
        (false, is_all) => Finding::warn(
            format!(
                "before ours: {}{}",
                list(&others.before),
                if is_all {
                    String::new()
                } else {
                    format!("; {after}")
                }
            ),
            "one that redirects, gives a final verdict or changes addresses hides traffic from the proxy: turn its Service handling off, or attach it after ours",
        ),
    })
}

/// Without tcx, ours needs a `clsact` qdisc, and a device has room for that or for `ingress`.
pub fn ingress_qdiscs() -> Result<Finding> {
    const REMEDY: &str = "use Linux 6.6, or do without the bandwidth plugin on this node";
    if has_tcx() {
        return Ok(Finding::ok("with tcx, the proxy needs no qdisc"));
    }
    let mut devices = Devices::read()?;
    let mut taken = Vec::from_iter(
        clsact::qdiscs(&mut devices.netlink)?
            .into_iter()
            .filter(|(_, kind)| kind == "ingress")
            .map(|(device, _)| device),
    );
    taken.retain(|index| {
        devices
            .network
            .pod_devices()
            .any(|link| link.index == *index)
    });
    if !taken.is_empty() {
        let names = some_of(taken.iter().map(|index| devices.name(*index)));
        return Ok(Finding::fail(
            format!("an `ingress` qdisc keeps the proxy off {names}"),
            REMEDY,
        ));
    }
    let Ok(files) = fs::read_dir(CNI_CONFIGURATION) else {
        return Ok(Finding::ok(format!(
            "none now; {CNI_CONFIGURATION} is not in view, so the bandwidth plugin was not looked for"
        )));
    };
    let mut paths = files.flatten().map(|file| file.path());
    Ok(
        match paths
            .find(|path| fs::read_to_string(path).is_ok_and(|text| text.contains("\"bandwidth\"")))
        {
            Some(path) => Finding::warn(
                format!(
                    "{} uses the bandwidth plugin, which can't limit a pod's egress beside the proxy",
                    path.display()
                ),
                REMEDY,
            ),
            None => Finding::ok("none, and no bandwidth plugin"),
        },
    )
}
