//! The table of verdicts, and whether ebpf-proxy did well enough.

use std::fmt;

use lab::Proxy;
use lab::table::markdown;

use crate::specs::Verdict;

/// It expects a Service with the headless label to go unserved. Upstream has withdrawn that rule
/// (kubernetes#134623): the label counts only on EndpointSlices.
const WITHDRAWN: &str = "should implement service.kubernetes.io/headless";

pub struct Run {
    pub proxy: Proxy,
    /// One for each spec.
    pub verdicts: Vec<Verdict>,
}

pub struct Report {
    pub specs: Vec<String>,
    pub runs: Vec<Run>,
}

impl Report {
    /// Each reason to call the whole a failure.
    pub fn shortfalls(&self) -> Vec<String> {
        let mut shortfalls = Vec::new();
        let has_ours = self.runs.iter().any(|run| run.proxy.is_ours());
        for run in &self.runs {
            let name = run.proxy.name();
            if !run.verdicts.contains(&Verdict::Passed) {
                shortfalls.push(format!("{name} passed no spec"));
            }
            if run.proxy.is_ours() || !has_ours {
                let missed = (self.specs.iter().enumerate())
                    .filter(|(index, _)| !self.is_acceptable(run, *index));
                shortfalls.extend(missed.map(|(_, spec)| format!("{name}: {spec}")));
            }
        }
        shortfalls
    }

    fn is_acceptable(&self, run: &Run, index: usize) -> bool {
        let spec = &self.specs[index];
        let kube_proxy: Vec<_> = (self.runs.iter())
            .filter(|peer| {
                run.proxy.is_ours() && matches!(peer.proxy, Proxy::Iptables | Proxy::Nftables)
            })
            .map(|peer| peer.verdicts[index])
            .collect();
        match run.verdicts[index] {
            Verdict::Passed => true,
            _ if run.proxy.is_ours() && spec.ends_with(WITHDRAWN) => true,
            // Or a lab so broken that both proxies fail would count as a success.
            _ if spec.contains("[Conformance]") => false,
            Verdict::Failed if kube_proxy.is_empty() => false,
            _ => !kube_proxy.contains(&Verdict::Passed),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.runs.iter().map(|run| run.proxy.name()).collect();
        let heading: Vec<_> = names.iter().map(String::as_str).chain(["Spec"]).collect();
        let row = |(index, spec): (usize, &String)| {
            let verdicts = self
                .runs
                .iter()
                .map(|run| run.verdicts[index].name().into());
            let mut title = spec.trim_start_matches("[sig-network] ").to_owned();
            if spec.ends_with(WITHDRAWN) {
                title += " (withdrawn upstream: ebpf-proxy follows the newer rule)";
            }
            verdicts.chain([title]).collect()
        };
        let rows: Vec<_> = self.specs.iter().enumerate().map(row).collect();
        writeln!(f, "{}", markdown(&heading, &rows))?;
        for (name, run) in names.iter().zip(&self.runs) {
            let [passed, failed, skipped] = [Verdict::Passed, Verdict::Failed, Verdict::Skipped]
                .map(|kind| run.verdicts.iter().filter(|it| **it == kind).count());
            writeln!(
                f,
                "{name}: {passed} passed, {failed} failed, {skipped} skipped"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Failed, Passed, Skipped};
    use super::*;

    /// For `spec`, beside another that every proxy passes.
    fn shortfalls(spec: &str, ours: Verdict, kube_proxy: Option<Verdict>) -> Vec<String> {
        let run = |proxy, verdict| Run {
            proxy,
            verdicts: vec![Passed, verdict],
        };
        let mut runs = vec![run(Proxy::Conntrack, ours)];
        runs.extend(kube_proxy.map(|verdict| run(Proxy::Iptables, verdict)));
        let specs = vec!["other".into(), spec.into()];
        Report { specs, runs }.shortfalls()
    }

    #[test]
    fn ours_must_pass_what_kube_proxy_passes() {
        for (spec, ours, kube_proxy, is_enough) in [
            ("a", Passed, Some(Failed), true),
            ("a", Failed, Some(Failed), true),
            ("a", Skipped, Some(Skipped), true),
            ("a", Failed, Some(Passed), false),
            ("a", Skipped, Some(Passed), false),
            ("a", Skipped, None, true),
            ("a", Failed, None, false),
            ("a [Conformance]", Failed, Some(Failed), false),
            (WITHDRAWN, Failed, Some(Passed), true),
        ] {
            let expected = Vec::from_iter((!is_enough).then(|| format!("conntrack_only: {spec}")));
            let found = shortfalls(spec, ours, kube_proxy);
            assert_eq!(found, expected, "{ours:?} beside {kube_proxy:?}");
        }
    }

    #[test]
    fn a_run_in_which_nothing_passes_fails() {
        let (proxy, verdicts) = (Proxy::Conntrack, vec![Skipped]);
        let report = Report {
            specs: vec!["a".into()],
            runs: vec![Run { proxy, verdicts }],
        };
        assert_eq!(report.shortfalls(), ["conntrack_only passed no spec"]);
    }
}
