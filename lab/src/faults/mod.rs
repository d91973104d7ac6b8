//! Things that go wrong, under steady load. `cargo xtask chaos` prints what they cost, beside
//! kube-proxy, and the `survival` tests check that the agent does the right thing.

mod agent;
mod api;
mod clients;
mod damage;
mod direct_return;
mod finding;
mod flush;
mod heavy;
mod herd;
mod load;
mod migration;
mod nodes;
mod pressure;
mod relay;
mod rescue;
mod setup;
mod soak;
mod stranded;
mod testbed;

use anyhow::Result;

pub use finding::{Deadline, Finding};
pub use herd::{Load, Recovery, herd};
pub use load::{Attempts, Failure, Traffic, under_load};
pub use setup::{Setup, is_full_run};
pub use soak::soak;

/// A story with a cluster of its own. It fails only if it could not be told to its end.
pub struct Fault {
    pub name: &'static str,
    pub summary: &'static str,
    pub run: fn(&Setup) -> Result<Vec<Finding>>,
    /// It takes long, so the tests play it only in a full run.
    pub is_slow: bool,
}

impl Fault {
    const fn slow(mut self) -> Self {
        self.is_slow = true;
        self
    }
}

const fn fault(
    name: &'static str,
    summary: &'static str,
    run: fn(&Setup) -> Result<Vec<Finding>>,
) -> Fault {
    Fault {
        name,
        summary,
        run,
        is_slow: false,
    }
}

/// The longest come first, for whoever runs several at once.
pub const ALL: &[Fault] = &[
    fault(
        "restarts",
        "The proxy is killed 50 times while endpoints change",
        agent::restarts,
    ),
    fault(
        "hung-watch",
        "The watches hang without closing",
        api::hung_watch,
    ),
    fault(
        "api-server",
        "The API server, etcd and the token fail in turn",
        api::server_faults,
    ),
    fault(
        "api-answers",
        "The API server answers 429, 410 and half a list",
        api::bad_answers,
    ),
    fault(
        "migration",
        "A node moves from kube-proxy and back",
        migration::there_and_back,
    ),
    fault(
        "false-alarms",
        "Healthy nodes look dead",
        nodes::false_alarms,
    ),
    fault(
        "dead-node",
        "A node goes silent while the API still lists it",
        nodes::dead_node,
    ),
    fault(
        "dead-zone",
        "The clients' own zone goes silent, with zone hints in use",
        nodes::dead_zone,
    )
    .slow(),
    fault(
        "slow-restart",
        "The agent takes 12 s to start while a node is silent",
        nodes::slow_restart,
    ),
    fault(
        "stranded",
        "A backend with open connections is removed, and its node is dead",
        stranded::stranded,
    ),
    fault(
        "silent-pod",
        "One pod of three answers nothing while the API still lists it",
        rescue::silent_pod,
    )
    .slow(),
    fault(
        "crashed-pod",
        "One pod of three refuses while the API still lists it",
        rescue::crashed_pod,
    )
    .slow(),
    fault(
        "direct-return",
        "With the accelerators on, agents die, firewalls are flushed, and routes and backends change",
        direct_return::direct_return,
    )
    .slow(),
    fault(
        "upgrade",
        "An upgrade, one that fails, and a second agent",
        agent::upgrades,
    ),
    fault(
        "damage",
        "Maps, links and pins are tampered with",
        damage::tampering,
    ),
    fault("flush", "The firewall is flushed", flush::flush),
    fault(
        "syn-flood",
        "Unanswered SYNs, ten times the flow table",
        pressure::syn_flood,
    ),
    fault(
        "full-tables",
        "More Services than the tables hold",
        pressure::full_tables,
    ),
    fault(
        "churn",
        "100 endpoint changes a second among 10,000 Services, and while the tables grow",
        pressure::churn,
    )
    .slow(),
    fault(
        "slow-replies",
        "3,000 masqueraded UDP flows a second, answered in 100 ms, beside 58,000 idle connections",
        heavy::slow_replies,
    ),
    fault(
        "one-address",
        "1,000 NodePort connections a second from one address, which the backend closes first",
        heavy::one_address,
    )
    .slow(),
    fault(
        "one-backend",
        "2,500 new UDP flows a second through a NodePort to one backend",
        heavy::one_backend,
    )
    .slow(),
    fault(
        "dns",
        "Four pods send 2,000 queries a second from the kernel's ephemeral ports",
        heavy::dns,
    ),
    fault(
        "many-flows",
        "Traffic that isn't a Service's passes a node that has 130,000 flows",
        heavy::many_flows,
    )
    .slow(),
];
