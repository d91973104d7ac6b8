use super::*;
use crate::model::PerFamily;
use crate::model::samples::list;
use crate::testing::config as from_flags;

fn from_file(text: &str, line: &str) -> anyhow::Result<Config> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let config = from_flags(&format!("--config {} {line}", file.path().display()))?;
    Ok(Config {
        file: None,
        ..config
    })
}

const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

#[test]
fn kubeadms_file_of_zero_values_means_the_defaults_and_logs_nothing() {
    let text = include_str!("kubeadm.yaml");
    let expected =
        from_flags("--kubeconfig /var/lib/kube-proxy/kubeconfig.conf --cluster-cidr 10.244.0.0/16")
            .unwrap();
    assert_eq!(expected.healthz_address, "0.0.0.0:10256".parse().ok());
    assert_eq!(expected.metrics_address, "127.0.0.1:10249".parse().ok());
    assert_eq!(from_file(text, "").unwrap(), expected);
    let from_windows = format!("\u{feff}# ours\n---\nkind: InitConfiguration\n---\n{text}---\n")
        .replace('\n', "\r\n");
    assert_eq!(from_file(&from_windows, "").unwrap(), expected);
}

#[test]
fn the_file_replaces_kube_proxys_flags_but_not_ours() {
    let text = format!(
        "{HEADER}mode: nftables\nnftables: {{masqueradeAll: true}}\nhostnameOverride: file\nipvs: {{strictARP: true}}\ntypo: 1"
    );
    let config = from_file(&text, "--cluster-cidr=10.0.0.0/8 --hostname-override=Node-A -v=4 --socket-lb off --master a,b:6443").unwrap();
    assert_eq!(
        (config.node_name.as_str(), config.logging.verbosity),
        ("node-a", 4)
    );
    assert_eq!(
        (config.masquerade_all, config.socket_lb),
        (true, SocketLb::Off)
    );
    assert_eq!(config.cluster_cidrs, []);
    let servers = list("https://a https://b:6443").into();
    assert_eq!(
        config.source,
        SourceConfig::Api(ApiConfig {
            servers,
            ..ApiConfig::default()
        })
    );
    let noted: Vec<_> = config
        .notes
        .iter()
        .filter_map(|note| note.split(' ').next())
        .collect();
    assert_eq!(noted, ["ipvs.strictARP", "typo", "--cluster-cidr"]);
}

#[test]
fn the_effective_configuration_reads_back_the_same() {
    for line in [
        "",
        "--proxy-mode nftables --masquerade-all --iptables-sync-period 1m30.5s --oom-score-adj -5 --log-format json",
        "--proxy-mode=ipvs --ipvs-scheduler=mh --bind-address=:: --metrics-bind-address= --conntrack-max-per-core=0 --iptables-masquerade-bit=31",
        "--kube-api-qps 0.5 --kube-api-burst 3",
        "--kube-api-qps=-1",
        "--detect-local-mode BridgeInterface --pod-bridge-interface cni0 --nodeport-addresses primary,localhost",
    ] {
        let config = from_flags(line).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        config.write_effective(file.path()).unwrap();
        assert_eq!(
            from_file(&std::fs::read_to_string(&file).unwrap(), "").unwrap(),
            config,
            "{line}"
        );
    }
}

#[test]
fn a_wrong_value_names_its_flag_or_field() {
    for line in [
        "--cluster-cidr=10.0.0.0/8,11.0.0.0/8",
        "--iptables-sync-period=30",
        "--masquerade-all=maybe",
        "--proxy-mode=userspace",
        "--detect-local-mode=BridgeInterface",
        "--healthz-bind-address=0.0.0.0:99999",
        "--hostname-override=$(NODE_NAME)",
        "--mesh-ports=1,2,3,4,5",
        "--master=ftp://a",
        "--master=https://a:port",
        "--external-ip-allowlist=10.0.0.1",
        "--max-flows=0",
        "--kube-api-qps=NaN",
        "--kube-api-qps=1e-30",
        "--kube-api-burst=-1",
        "--tc-lb=maybe",
        "--iptables-masquerade-bit=32",
        "--iptables-masquerade-bit=-1",
    ] {
        let error = from_flags(line).unwrap_err().to_string();
        assert!(error.contains(line.split('=').next().unwrap()), "{error}");
    }
    for (text, expected) in [
        (
            format!("{HEADER}conntrack: {{min: -1}}"),
            "conntrack.min in ",
        ),
        (
            format!("{HEADER}nodePortAddresses: [10.0.0.0/8, nearby]"),
            "nodePortAddresses in ",
        ),
        (
            format!("{HEADER}iptables: 3"),
            "iptables is 3: expected a mapping",
        ),
        (format!("{HEADER}---\n{HEADER}"), "keep one"),
        (HEADER.replace("v1alpha1", "v2"), "apiVersion is"),
        ("kind: ConfigMap".into(), "found kind \"ConfigMap\""),
        (String::new(), "found no document"),
    ] {
        let error = format!("{:#}", from_file(&text, "").unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_clients_rate_comes_from_flags_or_the_file() {
    let file = format!("{HEADER}clientConnection: {{qps: 2.5, burst: 7}}");
    for config in [
        from_flags("--kube-api-qps=2.5 --kube-api-burst=7").unwrap(),
        from_file(&file, "").unwrap(),
    ] {
        let expected = ApiConfig {
            rate_limit: RateLimit { qps: 2.5, burst: 7 },
            ..ApiConfig::default()
        };
        assert_eq!(config.source, SourceConfig::Api(expected));
        assert!(config.notes.is_empty());
    }
}

#[test]
fn the_masquerade_bit_is_that_of_the_mode() {
    let bits = "iptables: {masqueradeBit: 0}\nnftables: {masqueradeBit: 20}";
    for (mode, expected) in [("iptables", 1), ("ipvs", 1), ("nftables", 1 << 20)] {
        let config = from_file(&format!("{HEADER}mode: {mode}\n{bits}"), "").unwrap();
        assert_eq!(config.masquerade_mark, expected, "{mode}");
        assert_eq!(config.is_nftables_mode, mode == "nftables");
    }
    let mark = |line| from_flags(line).unwrap().masquerade_mark;
    assert_eq!(mark(""), 0x4000);
    assert_eq!(mark("--iptables-masquerade-bit 3"), 8);
}

#[test]
fn the_tc_path_is_on_and_masquerade_unbounded_unless_asked() {
    let settings = |line| from_flags(line).map(|c| (c.tc_lb, c.snat_ports)).unwrap();
    assert_eq!(settings(""), (true, None));
    assert_eq!(
        settings("--tc-lb off --snat-port-range 2000-2999"),
        (false, Some(2000..=2999))
    );
}

#[test]
fn node_ports_are_everywhere_only_if_neither_family_is_restricted() {
    for (line, expected) in [
        ("", true),
        ("--nodeport-addresses 0.0.0.0/0", true),
        ("--nodeport-addresses all,primary", true),
        ("--nodeport-addresses 0.0.0.0/0,primary", false),
        ("--nodeport-addresses fd00::/64", false),
        ("--proxy-mode nftables", false),
    ] {
        let rule = from_flags(line).unwrap().node_port_addresses;
        assert_eq!(rule.serves_everywhere(), expected, "{line}");
    }
}

#[test]
fn schedulers() {
    for (line, expected, notes) in [
        ("", Scheduler::Random, 0),
        ("--proxy-mode ipvs", Scheduler::RoundRobin, 0),
        ("--ipvs-scheduler sh", Scheduler::Maglev, 0),
        ("--ipvs-scheduler mh", Scheduler::MaglevPort, 0),
        (
            "--ipvs-scheduler sh --scheduler least-connection",
            Scheduler::LeastConnection,
            0,
        ),
        ("--ipvs-scheduler wrr", Scheduler::Random, 1),
    ] {
        let config = from_flags(line).unwrap();
        assert_eq!(
            (config.scheduler, config.notes.len()),
            (expected, notes),
            "{line}"
        );
    }
}

#[test]
fn node_port_addresses() {
    let addresses: Box<[IpAddr]> = list("127.0.0.1 10.0.0.1 192.0.2.1 ::1 fd00::1");
    let primary = PerFamily::first_of(list("10.0.0.1"));
    for (line, expected) in [
        ("", "127.0.0.1 10.0.0.1 192.0.2.1 fd00::1"),
        (
            "--iptables-localhost-nodeports=false",
            "10.0.0.1 192.0.2.1 fd00::1",
        ),
        ("--nodeport-addresses 192.0.2.0/24", "192.0.2.1 fd00::1"),
        (
            "--nodeport-addresses primary --nodeport-addresses localhost",
            "127.0.0.1 10.0.0.1",
        ),
        ("--proxy-mode nftables", "10.0.0.1 fd00::1"),
        (
            "--proxy-mode nftables --nodeport-addresses all",
            "10.0.0.1 192.0.2.1 fd00::1",
        ),
    ] {
        let rule = from_flags(line).unwrap().node_port_addresses;
        let served: Box<[_]> = addresses
            .iter()
            .copied()
            .filter(|&ip| rule.serves(ip, &primary))
            .collect();
        assert_eq!(served, list(expected), "{line}");
    }
}
