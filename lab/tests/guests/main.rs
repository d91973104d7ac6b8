//! Services on nodes that use kernel features which the test machine may lack: tunnels, IPsec,
//! SCTP and conntrack helpers. Also what the agent does on a kernel that lacks something.
//!
//! These load modules and edit `/etc`, so they run only in a guest:
//! `cargo xtask vm --test guests`. Anywhere else they are reported as ignored.

mod api;
mod bandwidth;
mod capture;
mod devices;
mod encryption;
mod held;
mod ipvs;
mod kernel;
mod protocols;
mod testbed;

use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, anyhow};
use lab::Proxy;
use libtest_mimic::{Arguments, Trial};

use crate::testbed::{OURS, Testbed};

type Story = fn(&Testbed) -> Result<()>;

macro_rules! stories {
    ($($module:ident::$story:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($story)), $module::$story)),*]
    };
}

/// kube-proxy must pass these too.
const FOR_EVERY_PROXY: &[(&str, Story)] = stories![
    devices::ipip_as_calico_sets_it_up,
    devices::nodes_on_a_vlan,
    devices::a_pod_on_a_vlan_of_its_veth,
    devices::a_default_route_to_a_dummy_device,
    encryption::required_esp_leaves_nothing_in_the_clear,
    encryption::wireguard_leaves_nothing_in_the_clear,
    protocols::sctp_to_a_cluster_ip_and_a_node_port,
    protocols::tftp_data_comes_from_the_service_address,
    bandwidth::the_plugin_runs_after_the_proxy,
    bandwidth::the_plugin_runs_before_the_proxy,
];

const FOR_OURS: &[(&str, Story)] = stories![
    kernel::a_flushed_or_edited_table_costs_no_traffic,
    encryption::the_accelerators_leave_nothing_in_the_clear,
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Stories change their nodes' routes, and the guest has one processor.
    arguments.test_threads = Some(1);
    let is_guest = Path::new("/run/guest/job").exists();
    if is_guest && !arguments.list {
        lab::seal();
    }
    let trial = |proxy: Proxy, name: &str, test: Box<dyn FnOnce() -> Result<()> + Send>| {
        Trial::test(format!("in_guest/{}/{name}", proxy.name()), move || {
            if !is_guest {
                return Err("run this with `cargo xtask vm --test guests`".into());
            }
            test().map_err(|error| format!("{error:#}").into())
        })
        .with_ignored_flag(!is_guest)
    };

    // First, while nothing has loaded the module.
    let mut trials = vec![trial(
        OURS,
        "kernel::without_xt_bpf_two_paths_serve_and_the_agent_is_not_ready",
        Box::new(kernel::without_xt_bpf_two_paths_serve_and_the_agent_is_not_ready),
    )];
    trials.push(trial(
        OURS,
        "ipvs::there_and_back",
        Box::new(ipvs::there_and_back),
    ));
    let stage = Arc::new(Stage::default());
    for proxy in [OURS, Proxy::Conntrack, Proxy::Nftables, Proxy::Iptables] {
        let own = FOR_OURS.iter().filter(|_| proxy.is_ours());
        for &(name, story) in FOR_EVERY_PROXY.iter().chain(own) {
            let stage = stage.clone();
            trials.push(trial(
                proxy,
                name,
                Box::new(move || stage.play(proxy, story)),
            ));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Keeps one proxy's cluster from story to story, since starting one is slow under emulation.
#[derive(Default)]
struct Stage(Mutex<Option<Testbed>>);

impl Stage {
    fn play(&self, proxy: Proxy, story: Story) -> Result<()> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = slot.take().filter(|testbed| testbed.proxy == proxy);
        let testbed = kept.map_or_else(|| Testbed::start(proxy), Ok)?;
        story(&testbed).map_err(|error| anyhow!("{error:#}\n{}", testbed.cluster.log_tails()))?;
        // Only a story that passes has undone its changes.
        *slot = Some(testbed);
        Ok(())
    }
}
