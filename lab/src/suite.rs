//! Runs scenarios on several configurations, as a test binary with cargo's usual options.
//!
//! The scenarios of one configuration share a cluster and run side by side, each with pods and
//! Services of its own.

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::faults::is_full_run;
use crate::{Cluster, Config, Source, lock, seal};

/// Scenarios mostly wait, so this is well above the number of cores.
const SIDE_BY_SIDE: usize = 16;

/// A second cluster uses the time that the first spends waiting. More would only starve both.
const CLUSTERS_AT_ONCE: usize = 2;

/// A story told on a cluster. [`scenario!`](crate::scenario) makes one from a function.
#[derive(Clone)]
pub struct Scenario {
    name: String,
    story: fn(&Cluster) -> Result<()>,
    alone: bool,
    ours_only: Option<&'static str>,
    applies: fn(&Config) -> bool,
}

/// The [`Scenario`] of a `fn(&Cluster) -> Result<()>`, named `module::function`.
#[macro_export]
macro_rules! scenario {
    ($story:ident) => {
        $crate::suite::Scenario::new(module_path!(), stringify!($story), $story)
    };
}

impl Scenario {
    pub fn new(module_path: &str, name: &str, story: fn(&Cluster) -> Result<()>) -> Self {
        let module = module_path.rsplit("::").next().unwrap_or_default();
        Self {
            name: format!("{module}::{name}"),
            story,
            alone: false,
            ours_only: None,
            applies: |config| config.source == Source::Kubernetes,
        }
    }

    /// It disturbs the cluster, so nothing runs beside it. Afterwards, any proxy that it left
    /// stopped or with other flags is started as configured.
    pub fn alone(mut self) -> Self {
        self.alone = true;
        self
    }

    /// kube-proxy can't pass it, and there it is reported as ignored, with `reason`.
    pub fn ours_only(mut self, reason: &'static str) -> Self {
        self.ours_only = Some(reason);
        self
    }

    /// It exists only for these configurations. The default is all that have an API server.
    pub fn when(mut self, applies: fn(&Config) -> bool) -> Self {
        self.applies = applies;
        self
    }
}

/// The whole `main` of a test binary. Tests are named `CNI/PROXY/module::function`, with
/// the prefix `manifests/` where there is no API server.
pub fn run(configs: &[Config], scenarios: &[Scenario]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    if !arguments.list {
        seal();
    }
    arguments.test_threads.get_or_insert(SIDE_BY_SIDE);

    let mut trials = Vec::new();
    for config in configs {
        let stage = Arc::new(Stage::new(config));
        let mut scenarios: Vec<_> = scenarios.iter().filter(|s| (s.applies)(config)).collect();
        scenarios.sort_by_key(|scenario| scenario.alone);
        for scenario in scenarios {
            let trial = stage.trial(scenario.clone());
            if !arguments.is_filtered_out(&trial) {
                stage.unfinished.fetch_add(1, Ordering::SeqCst);
            }
            trials.push(trial);
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// A cluster, or why there is none.
type Started = Result<Arc<Cluster>, String>;

/// One configuration's cluster, which lives from its first scenario to its last.
struct Stage {
    config: Config,
    cluster: Mutex<Option<(Started, Permit)>>,
    turn: RwLock<()>,
    unfinished: AtomicUsize,
}

impl Stage {
    fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            cluster: Mutex::default(),
            turn: RwLock::default(),
            unfinished: AtomicUsize::new(0),
        }
    }

    fn trial(self: &Arc<Self>, scenario: Scenario) -> Trial {
        let (cni, proxy) = (self.config.cni, self.config.launch.proxy);
        let source = match self.config.source {
            Source::Kubernetes => "",
            Source::Manifests => "manifests/",
        };
        let name = format!("{source}{}/{}/{}", cni.name(), proxy.name(), scenario.name);
        let is_skipped = self.config.is_extra && !is_full_run();
        let stage = self.clone();
        Trial::ignorable_test(name, move || {
            let outcome = match scenario.ours_only {
                _ if is_skipped => Ok(Completion::ignored_with("it needs --full")),
                Some(reason) if !proxy.is_ours() => Ok(Completion::ignored_with(reason)),
                _ => stage.play(&scenario).map(|()| Completion::Completed),
            };
            if stage.unfinished.fetch_sub(1, Ordering::SeqCst) == 1 {
                *lock(&stage.cluster) = None;
            }
            outcome.map_err(|error| Failed::from(format!("{error:#}")))
        })
    }

    fn play(&self, scenario: &Scenario) -> Result<()> {
        let cluster = self.cluster()?;
        let outcome = if scenario.alone {
            let _turn = self.turn.write().unwrap_or_else(PoisonError::into_inner);
            (scenario.story)(&cluster).and(self.restore(&cluster))
        } else {
            let _turn = self.turn.read().unwrap_or_else(PoisonError::into_inner);
            (scenario.story)(&cluster)
        };
        outcome.map_err(|error| anyhow!("{error:#}\n{}", cluster.log_tails()))
    }

    fn cluster(&self) -> Result<Arc<Cluster>> {
        let start = || {
            let cluster = Cluster::start(self.config.clone())?;
            if !self.config.launch.proxy.is_ours() {
                // kube-proxy reads all of conntrack at each sync, and most of it is closed probes.
                for node in cluster.nodes() {
                    node.sysctl(&[("netfilter/nf_conntrack_tcp_timeout_time_wait", "1")])?;
                }
            }
            let settled = cluster.settle();
            settled.map_err(|error| anyhow!("{error:#}\n{}", cluster.log_tails()))?;
            Ok(Arc::new(cluster))
        };
        let mut slot = lock(&self.cluster);
        let (cluster, _) = slot.get_or_insert_with(|| {
            let permit = Permit::wait();
            (
                start().map_err(|error: anyhow::Error| format!("{error:#}")),
                permit,
            )
        });
        cluster
            .clone()
            .map_err(|error| anyhow!("the cluster did not start: {error}"))
    }

    fn restore(&self, cluster: &Cluster) -> Result<()> {
        for node in cluster.nodes() {
            let is_running = node
                .proxy()
                .as_mut()
                .is_some_and(|p| p.check_running().is_ok());
            if !is_running || node.launch() != self.config.launch {
                node.kill_proxy();
                node.start_proxy(self.config.launch.clone())?;
            }
        }
        cluster.settle()
    }
}

/// The right to run one of [`CLUSTERS_AT_ONCE`].
struct Permit;

static PERMITS_OUT: Mutex<usize> = Mutex::new(0);
static PERMIT_RETURNED: Condvar = Condvar::new();

impl Permit {
    fn wait() -> Self {
        *PERMIT_RETURNED
            .wait_while(lock(&PERMITS_OUT), |out| *out == CLUSTERS_AT_ONCE)
            .unwrap_or_else(PoisonError::into_inner) += 1;
        Self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *lock(&PERMITS_OUT) -= 1;
        PERMIT_RETURNED.notify_one();
    }
}
