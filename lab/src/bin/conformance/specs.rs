//! Upstream's specs: which of them run, and running each in a process of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Host, in_parallel, program};

/// A spec with one of these in its name never runs. Others are not even compiled.
const LEFT_OUT: [&str; 6] = [
    // They restart components that run as pods, need SSH, or need the SCTP module.
    "[Disruptive]",
    // They test a cloud's controller and the API server's routes.
    "load balancer cleanup finalizer",
    "static URL paths",
    // Today's API server rejects their Services, which have two families and no ipFamilyPolicy.
    "service with ipv4,v6 cluster ip",
    "service with ipv6,v4 cluster ip",
    // The server in the source never fails, unlike the published image that the spec expects.
    "connection reset issue #74839",
];

/// Upstream waits up to five minutes for a proxy, and far longer for a cloud's load balancer.
const TIME_LIMIT: Duration = Duration::from_secs(12 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    Failed,
    /// The spec skipped itself.
    Skipped,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Passed => "pass",
            Self::Failed => "FAIL",
            Self::Skipped => "skip",
        }
    }

    /// A program that crashed or was killed has printed no verdict.
    fn read(output: &str) -> Self {
        match verdict_lines(output).next() {
            Some(("passed", _)) => Self::Passed,
            Some(("skipped", _)) => Self::Skipped,
            _ => Self::Failed,
        }
    }
}

fn verdict_lines(output: &str) -> impl Iterator<Item = (&str, &str)> {
    (output.lines()).filter_map(|line| line.strip_prefix("lab-verdict\t")?.split_once('\t'))
}

/// The programs that `cargo xtask conformance` builds from upstream's source.
pub struct Suite {
    dir: PathBuf,
}

impl Suite {
    pub fn locate() -> Result<Self> {
        let dir = env::var_os("EBPF_PROXY_E2E").context("run `cargo xtask conformance`")?;
        Ok(Self { dir: dir.into() })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The names of the specs that `focus` selects, in order.
    pub fn list(&self, focus: &[String]) -> Result<Vec<String>> {
        let mut command = Command::new(self.program("e2e.test"));
        // With no kubeconfig at all, it would look for a cluster around this machine.
        let output = command.env_clear().arg("--kubeconfig=/dev/null").output()?;
        ensure!(
            output.status.success(),
            "cannot list the specs: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let mut names: Vec<_> = verdict_lines(&String::from_utf8_lossy(&output.stdout))
            .map(|(_, name)| name.to_owned())
            .filter(|name| !LEFT_OUT.iter().any(|part| name.contains(part)))
            .filter(|name| focus.is_empty() || focus.iter().any(|part| name.contains(part)))
            .collect();
        names.sort();
        Ok(names)
    }

    /// Runs `specs` from `client`, `jobs` at a time. The verdicts keep their order.
    pub fn run_all(
        &self,
        specs: &[String],
        jobs: u8,
        cluster: &Cluster,
        client: &Host,
        logs: &Path,
    ) -> Result<Vec<Verdict>> {
        let home = cluster.scratch_dir()?;
        let taken = AtomicUsize::new(0);
        let next = || {
            specs
                .iter()
                .enumerate()
                .nth(taken.fetch_add(1, Ordering::Relaxed))
        };
        let work = |_| {
            let mut verdicts = Vec::new();
            while let Some((index, spec)) = next() {
                let start = Instant::now();
                let log = logs.join(log_name(spec));
                let verdict = run(client, &mut self.command(spec, cluster, &home)?, &log)?;
                eprintln!(
                    "{} {:4} s  {spec}",
                    verdict.name(),
                    start.elapsed().as_secs()
                );
                if verdict == Verdict::Failed {
                    eprintln!("             {}", log.display());
                }
                verdicts.push((index, verdict));
            }
            Ok(verdicts)
        };
        let mut verdicts = in_parallel(0..jobs, work)?.concat();
        verdicts.sort_by_key(|(index, _)| *index);
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }

    fn command(&self, spec: &str, cluster: &Cluster, home: &Path) -> Result<Command> {
        let mut command = Command::new(self.program("e2e.test"));
        command
            .env_clear()
            .env("HOME", home)
            .args(["--spec", spec, "--ginkgo.v", "--provider=skeleton"])
            .arg("--e2e-verify-service-account=false")
            .arg("--dump-logs-on-failure=false")
            .arg(format!("--num-nodes={}", cluster.nodes().len()))
            .arg("--kubeconfig")
            .arg(cluster.control_plane()?.admin_kubeconfig())
            .arg("--kubectl-path")
            .arg(program("kubectl")?.get_program());
        Ok(command)
    }
}

fn run(client: &Host, command: &mut Command, log: &Path) -> Result<Verdict> {
    fs::write(log, "")?;
    let mut process = client.spawn(command, log)?;
    let deadline = Instant::now() + TIME_LIMIT;
    while process.check_running().is_ok() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(200));
    }
    Ok(Verdict::read(&process.log()))
}

fn log_name(spec: &str) -> String {
    let words = spec.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    format!("{}.log", words.join("-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_printed_pass_is_a_pass() {
        for (output, verdict) in [
            ("STEP: a\nlab-verdict\tpassed\ta\nPASS", Verdict::Passed),
            ("lab-verdict\tskipped\ta\nPASS", Verdict::Skipped),
            ("lab-verdict\tfailed\ta\nFAIL", Verdict::Failed),
            ("Ran 0 of 100 Specs\nPASS", Verdict::Failed),
            ("", Verdict::Failed),
        ] {
            assert_eq!(Verdict::read(output), verdict, "{output}");
        }
    }
}
