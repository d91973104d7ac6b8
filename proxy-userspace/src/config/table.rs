//! kube-proxy's settings: each one's field in a KubeProxyConfiguration, and its flag.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// `--flag` or `--flag=false`.
    Switch,
    Value,
    /// Comma-separated, and the flag may be repeated.
    List,
}

pub(super) struct Setting {
    pub field: &'static str,
    pub flag: Option<&'static str>,
    pub shape: Shape,
    /// `None` if the setting has no meaning here, and is only accepted.
    pub help: Option<&'static str>,
}

const fn used(
    field: &'static str,
    flag: &'static str,
    shape: Shape,
    help: &'static str,
) -> Setting {
    Setting {
        field,
        flag: Some(flag),
        shape,
        help: Some(help),
    }
}

const fn used_in_file(field: &'static str) -> Setting {
    Setting {
        field,
        flag: None,
        shape: Shape::Value,
        help: Some(""),
    }
}

const fn ignored(field: &'static str, flag: &'static str, shape: Shape) -> Setting {
    Setting {
        field,
        flag: Some(flag),
        shape,
        help: None,
    }
}

const fn ignored_in_file(field: &'static str) -> Setting {
    Setting {
        field,
        flag: None,
        shape: Shape::Value,
        help: None,
    }
}

impl Setting {
    /// Whether the flag still counts beside `--config`, which replaces all the others.
    pub fn survives_config_file(&self) -> bool {
        self.field == "hostnameOverride" || self.field.starts_with("logging.")
    }
}

use Shape::{List, Switch, Value};

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    used("clientConnection.kubeconfig", "kubeconfig", Value, "Path of a kubeconfig [default: the pod's service account]"),
    used("clientConnection.qps", "kube-api-qps", Value, "Requests a second to the API server, apart from watches; negative for no limit [default: 5]"),
    used("clientConnection.burst", "kube-api-burst", Value, "Requests that may go at once before that rate applies [default: 10]"),
    used("hostnameOverride", "hostname-override", Value, "This node's name [default: the host name]"),
    used("bindAddress", "bind-address", Value, "Overrides the Node's primary IP; nothing is bound to it"),
    used("healthzBindAddress", "healthz-bind-address", Value, "Address of /healthz, /livez and /readyz; empty for none [default: 0.0.0.0:10256]"),
    used("metricsBindAddress", "metrics-bind-address", Value, "Address of /metrics; empty for none [default: 127.0.0.1:10249]"),
    used("healthzPort", "healthz-port", Value, "Port for a health address that has none"),
    used("metricsPort", "metrics-port", Value, "Port for a metrics address that has none"),
    used("bindAddressHardFail", "bind-address-hard-fail", Switch, "Exit if one of those two addresses is busy, instead of retrying"),
    used("clusterCIDR", "cluster-cidr", Value, "The pods' CIDR, or one for each family"),
    used("detectLocalMode", "detect-local-mode", Value, "How pods are told from other clients: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"),
    used("detectLocal.bridgeInterface", "pod-bridge-interface", Value, "The pods' bridge, for BridgeInterface"),
    used("detectLocal.interfaceNamePrefix", "pod-interface-name-prefix", Value, "How the names of the pods' devices start, for InterfaceNamePrefix"),
    used("nodePortAddresses", "nodeport-addresses", List, "Addresses that serve NodePorts: CIDRs, primary, localhost or all"),
    used("iptables.masqueradeAll", "masquerade-all", Switch, "Masquerade all ClusterIP traffic"),
    used("iptables.masqueradeBit", "iptables-masquerade-bit", Value, "The bit of the packet mark that asks for masquerade, 0 to 31; not for nftables mode [default: 14]"),
    used("iptables.localhostNodePorts", "iptables-localhost-nodeports", Switch, "Serve NodePorts on 127.0.0.1 [default: true]"),
    used("iptables.syncPeriod", "iptables-sync-period", Value, "Health fails when a change has waited for twice this long [default: 30s]"),
    used("mode", "proxy-mode", Value, "The kube-proxy mode whose behaviour to match: iptables, nftables or ipvs"),
    used_in_file("nftables.masqueradeAll"),
    used_in_file("nftables.masqueradeBit"),
    used_in_file("nftables.syncPeriod"),
    used("ipvs.syncPeriod", "ipvs-sync-period", Value, "As --iptables-sync-period, in ipvs mode"),
    used("ipvs.scheduler", "ipvs-scheduler", Value, "The default scheduler by its IPVS name: rr, lc, sh or mh"),
    used("conntrack.maxPerCore", "conntrack-max-per-core", Value, "Netfilter's connections for each core; 0 leaves the limit alone [default: 32768]"),
    used("conntrack.min", "conntrack-min", Value, "The least that limit may be [default: 131072]"),
    used("conntrack.tcpEstablishedTimeout", "conntrack-tcp-timeout-established", Value, "Idle time of an established TCP connection [default: 24h]"),
    used("conntrack.tcpCloseWaitTimeout", "conntrack-tcp-timeout-close-wait", Value, "Idle time of a half-closed TCP connection [default: 1h]"),
    used("conntrack.tcpBeLiberal", "conntrack-tcp-be-liberal", Switch, "Have netfilter accept out-of-window TCP segments"),
    used("conntrack.udpTimeout", "conntrack-udp-timeout", Value, "Idle time of an unanswered UDP flow"),
    used("conntrack.udpStreamTimeout", "conntrack-udp-timeout-stream", Value, "Idle time of an answered UDP flow"),
    used("oomScoreAdj", "oom-score-adj", Value, "The agent's OOM score adjustment [default: -999]"),
    used("logging.format", "logging-format", Value, "text or json [default: text]"),
    used("logging.verbosity", "v", Value, "4 adds debug lines, and 6 the libraries'"),

    ignored("clientConnection.contentType", "kube-api-content-type", Value),
    ignored_in_file("clientConnection.acceptContentTypes"),
    ignored("configSyncPeriod", "config-sync-period", Value),
    ignored("enableProfiling", "profiling", Switch),
    ignored("featureGates", "feature-gates", List),
    ignored("iptables.minSyncPeriod", "iptables-min-sync-period", Value),
    ignored_in_file("nftables.minSyncPeriod"),
    ignored("ipvs.excludeCIDRs", "ipvs-exclude-cidrs", List),
    ignored("ipvs.minSyncPeriod", "ipvs-min-sync-period", Value),
    ignored("ipvs.strictARP", "ipvs-strict-arp", Switch),
    ignored("ipvs.tcpFinTimeout", "ipvs-tcpfin-timeout", Value),
    ignored("ipvs.tcpTimeout", "ipvs-tcp-timeout", Value),
    ignored("ipvs.udpTimeout", "ipvs-udp-timeout", Value),
    ignored("portRange", "proxy-port-range", Value),
    ignored("bootIDFile", "boot-id-file", Value),
    ignored("machineIDFile", "machine-id-file", Value),
    ignored("showHiddenMetricsForVersion", "show-hidden-metrics-for-version", Value),
    ignored_in_file("udpIdleTimeout"),
    ignored_in_file("windowsRunAsService"),
    ignored_in_file("winkernel"),
    ignored("logging.flushFrequency", "log-flush-frequency", Value),
    ignored("logging.vmodule", "vmodule", List),
    ignored("logging.options.json.infoBufferSize", "log-json-info-buffer-size", Value),
    ignored("logging.options.json.splitStream", "log-json-split-stream", Switch),
    ignored("logging.options.text.infoBufferSize", "log-text-info-buffer-size", Value),
    ignored("logging.options.text.splitStream", "log-text-split-stream", Switch),
    // klog's own flags, which have no field.
    ignored("logging.addDirHeader", "add-dir-header", Switch),
    ignored("logging.alsoLogToStderr", "alsologtostderr", Switch),
    ignored("logging.backtraceAt", "log-backtrace-at", Value),
    ignored("logging.dir", "log-dir", Value),
    ignored("logging.file", "log-file", Value),
    ignored("logging.fileMaxSize", "log-file-max-size", Value),
    ignored("logging.toStderr", "logtostderr", Switch),
    ignored("logging.oneOutput", "one-output", Switch),
    ignored("logging.skipHeaders", "skip-headers", Switch),
    ignored("logging.skipLogHeaders", "skip-log-headers", Switch),
    ignored("logging.stderrThreshold", "stderrthreshold", Value),
];
