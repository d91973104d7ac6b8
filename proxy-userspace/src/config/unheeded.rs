//! The settings under which a node would behave differently from kube-proxy, for `check`.

use anyhow::Result;
use proxy_common::service::Scheduler;

use super::settings::{Settings, as_flag_text};
use super::values::{self, text};
use super::{Config, Flags, Mode};

/// The gates that change how kube-proxy serves when they are off. This proxy has them all on.
const GATES: [&str; 8] = [
    "KubeProxyDrainingTerminatingNodes",
    "LoadBalancerIPMode",
    "MultiCIDRServiceAllocator",
    "PreferSameTrafficDistribution",
    "ProxyTerminatingEndpoints",
    "ServiceInternalTrafficPolicy",
    "ServiceTrafficDistribution",
    "TopologyAwareHints",
];

const IPVS_TIMEOUTS: [(&str, &str); 3] = [
    ("ipvs.tcpTimeout", "set conntrack.tcpEstablishedTimeout"),
    ("ipvs.tcpFinTimeout", "set conntrack.tcpCloseWaitTimeout"),
    (
        "ipvs.udpTimeout",
        "set conntrack.udpTimeout and conntrack.udpStreamTimeout",
    ),
];

/// Each such setting, with its remedy. `config` is what `flags` resolve to.
pub fn unheeded(flags: &Flags, config: &Config) -> Result<Vec<(String, &'static str)>> {
    let settings = Settings::gather(flags)?;
    let unknown = settings.unknown.iter().cloned();
    let mut found: Vec<_> = unknown
        .map(|note| (note, "correct or remove the field"))
        .collect();
    found.extend(scheduler(flags, &settings, config)?);

    for (field, remedy) in IPVS_TIMEOUTS {
        let given = settings.ignored.get(field).map(as_flag_text);
        let timeout = given.and_then(|text| values::duration(&text).ok());
        if config.mode == Mode::Ipvs && timeout.is_some_and(|timeout| !timeout.is_zero()) {
            found.push((format!("{field} has no effect"), remedy));
        }
    }
    if let Some(gates) = settings.ignored.get("featureGates") {
        let listed = as_flag_text(gates);
        let flagged: Vec<_> = values::items(&listed)
            .filter_map(|gate| gate.split_once('='))
            .filter(|(_, value)| values::boolean(value.trim()) == Ok(false))
            .map(|(name, _)| name.trim())
            .collect();
        let is_off = |gate: &&str| gates[*gate] == false || flagged.contains(gate);
        found.extend(GATES.into_iter().filter(is_off).map(|gate| {
            (
                format!("the feature gate {gate} is off, and the proxy acts as if it were on"),
                "turn the gate on in kube-proxy first, and see that nothing depends on it",
            )
        }));
    }
    Ok(found)
}

fn scheduler(
    flags: &Flags,
    settings: &Settings,
    config: &Config,
) -> Result<Option<(String, &'static str)>> {
    let (origin, name) = match &flags.scheduler {
        Some(name) => ("--scheduler", Some(name.clone())),
        None => ("ipvs.scheduler", settings.get("ipvs.scheduler", text)?),
    };
    let Some(name) = name.filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    let used = config.scheduler;
    Ok(if Scheduler::from_name(&name).is_none() {
        Some((
            format!("{origin} is {name:?}, which this proxy lacks: it uses {used}"),
            "choose the nearest scheduler with --scheduler",
        ))
    } else if flags.scheduler.is_none() && config.mode != Mode::Ipvs && used != Scheduler::Random {
        Some((
            format!("{origin} selects {used}, where kube-proxy ignores it outside ipvs mode"),
            "remove ipvs.scheduler, or pass --scheduler random",
        ))
    } else {
        None
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::testing::flags;

    fn named(line: &str) -> Vec<String> {
        let flags = flags(line).unwrap();
        let found = unheeded(&flags, &Config::resolve(&flags).unwrap()).unwrap();
        found.into_iter().map(|(text, _)| text).collect()
    }

    fn named_in_file(text: &str) -> Vec<String> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        named(&format!("--config {}", file.path().display()))
    }

    #[test]
    fn only_what_changes_behaviour_is_named() {
        for line in [
            "",
            "--proxy-mode ipvs --ipvs-scheduler lc --ipvs-strict-arp --ipvs-tcp-timeout 0s",
            "--ipvs-udp-timeout 5m --iptables-min-sync-period 5s --profiling",
            "--feature-gates LoadBalancerIPMode=true,WinDSR=false",
            "--ipvs-scheduler wrr --scheduler maglev",
        ] {
            assert_eq!(named(line), [""; 0], "{line}");
        }
        for (line, expected) in [
            (
                "--proxy-mode ipvs --ipvs-scheduler wrr",
                "ipvs.scheduler is \"wrr\", which this proxy lacks: it uses round-robin",
            ),
            ("--scheduler fast", "--scheduler is \"fast\""),
            ("--ipvs-scheduler lc", "selects least-connection"),
            ("--proxy-mode ipvs --ipvs-udp-timeout 5m", "ipvs.udpTimeout"),
            (
                "--feature-gates WinDSR=true,LoadBalancerIPMode=false",
                "gate LoadBalancerIPMode is off",
            ),
        ] {
            let found = named(line);
            assert!(
                matches!(&found[..], [one] if one.contains(expected)),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_file_is_read_as_flags_are_and_its_keys_are_respelt() {
        let kubeadm = include_str!("kubeadm.yaml");
        assert_eq!(named_in_file(kubeadm), [""; 0]);
        let edited = kubeadm
            .replace("clusterCIDR", "clusterCidr")
            .replace("  tcpBeLiberal", "  TCPBeLiberal")
            .replace("detectLocal:", "DetectLocal:");
        let mut found = named_in_file(&(edited + "featureGates: {TopologyAwareHints: false}\n"));
        found.sort();
        let expected = [
            ("DetectLocal in", "did you mean detectLocal?"),
            ("clusterCidr in", "did you mean clusterCIDR?"),
            ("conntrack.TCPBeLiberal in", "did you mean tcpBeLiberal?"),
            ("the feature gate TopologyAwareHints", "on"),
        ];
        assert_eq!(found.len(), expected.len(), "{found:?}");
        for (text, (start, end)) in found.iter().zip(expected) {
            assert!(text.starts_with(start) && text.ends_with(end), "{text}");
        }
    }
}
