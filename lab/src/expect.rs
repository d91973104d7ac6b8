//! Checks for scenarios. None retries: after a settled change, every connection must be right.
//! An error starts with the line of the scenario that made the check.

use std::collections::BTreeSet;
use std::panic::Location;

use anyhow::{Context, Result, bail, ensure};

use crate::{Answer, Backend, Connection, Host, Outcome, Target, Targets};
use crate::{PATIENCE, in_parallel};

/// Connections to each target. One backend too many, of three, goes unseen once in 400 targets.
const SAMPLES: usize = 15;
/// How many connections a backend may go without, for each that shares the load. Chance alone
/// does that less than once in 10^10 times.
const SAMPLES_PER_BACKEND: usize = 25;

/// The answers behind a passed check, for further checks.
#[derive(Debug)]
pub struct Answers(pub Vec<(Target, Answer)>);

impl Answers {
    /// The backends saw the address of `host`.
    #[track_caller]
    pub fn seen_as(&self, host: &Host) -> Result<()> {
        self.check_sources(host, true).context(Location::caller())
    }

    /// The backends saw some address other than that of `host`.
    #[track_caller]
    pub fn not_seen_as(&self, host: &Host) -> Result<()> {
        self.check_sources(host, false).context(Location::caller())
    }

    fn check_sources(&self, host: &Host, expected: bool) -> Result<()> {
        for (target, Answer { backend, source }) in &self.0 {
            let should = if expected { "should" } else { "should not" };
            ensure!(
                host.ips().contains(source.ip()) == expected,
                "through {target}, {backend} saw {source}, which {should} be {host}"
            );
        }
        Ok(())
    }
}

impl Host {
    /// At each target, every connection is answered, by all of `backends` and by no other.
    #[track_caller]
    pub fn reaches<'a>(
        &self,
        targets: impl Into<Targets>,
        backends: impl IntoIterator<Item = &'a Backend>,
    ) -> Result<Answers> {
        let expected: BTreeSet<_> = backends.into_iter().map(Backend::name).collect();
        self.sample(targets.into(), |target, answers| {
            let mut missing = expected.clone();
            for count in 1..=SAMPLES_PER_BACKEND * expected.len().max(1) {
                let answer = self.probe_here(target, PATIENCE)?.answer();
                let answer = answer.with_context(|| format!("connection {count}"))?;
                let name = answer.backend.as_str();
                ensure!(
                    expected.contains(name),
                    "reached {name}, expected {expected:?}"
                );
                missing.remove(name);
                answers.push((target, answer));
                if count >= SAMPLES && missing.is_empty() {
                    return Ok(());
                }
            }
            bail!("never reached {missing:?}")
        })
    }

    /// Every connection to any of the targets is answered by the same backend, whose name this
    /// returns. Affinity is kept for each family and port, so give targets that share those.
    #[track_caller]
    pub fn sticks(&self, targets: impl Into<Targets>) -> Result<String> {
        let Answers(mut answers) = self.sample(targets.into(), |target, answers| {
            for _ in 0..SAMPLES {
                let answer = self.probe_here(target, PATIENCE)?.answer()?;
                if let Some((_, first)) = answers.first() {
                    let (was, now) = (&first.backend, &answer.backend);
                    ensure!(was == now, "moved from {was} to {now}");
                }
                answers.push((target, answer));
            }
            Ok(())
        })?;
        Ok(answers.swap_remove(0).1.backend)
    }

    #[track_caller]
    fn sample(
        &self,
        targets: Targets,
        visit: impl Fn(Target, &mut Vec<(Target, Answer)>) -> Result<()> + Sync,
    ) -> Result<Answers> {
        self.enter(|| {
            let mut answers = Vec::new();
            for target in targets.not_empty()? {
                visit(target, &mut answers).with_context(|| format!("{self} to {target}"))?;
            }
            Ok(Answers(answers))
        })
        .context(Location::caller())
    }

    /// Each target gives ECONNREFUSED. A timeout or any other error fails.
    #[track_caller]
    pub fn is_refused(&self, targets: impl Into<Targets>) -> Result<()> {
        self.gets(
            targets.into(),
            |host, target| host.probe(target, PATIENCE),
            "a refusal",
            |outcome| *outcome == Outcome::Refused,
        )
    }

    /// Each target stays silent. A refusal fails.
    #[track_caller]
    pub fn is_dropped(&self, targets: impl Into<Targets>) -> Result<()> {
        self.gets(
            targets.into(),
            Self::probe_expecting_silence,
            "silence",
            |outcome| *outcome == Outcome::Silence,
        )
    }

    /// No backend answers at any target, whether it is refused or dropped.
    #[track_caller]
    pub fn cannot_reach(&self, targets: impl Into<Targets>) -> Result<()> {
        self.gets(
            targets.into(),
            Self::probe_expecting_silence,
            "no answer",
            |outcome| !matches!(outcome, Outcome::Answered(_)),
        )
    }

    #[track_caller]
    fn gets(
        &self,
        targets: Targets,
        probe: fn(&Self, Target) -> Result<Outcome>,
        expected: &str,
        is_expected: fn(&Outcome) -> bool,
    ) -> Result<()> {
        let check = |target| {
            let outcome = probe(self, target)?;
            ensure!(
                is_expected(&outcome),
                "{self} to {target}: {outcome}, expected {expected}"
            );
            Ok(())
        };
        let checked = targets
            .not_empty()
            .and_then(|targets| in_parallel(targets, check));
        checked.map(drop).context(Location::caller())
    }
}

impl Connection {
    /// The next question on this connection is answered by `backend`.
    #[track_caller]
    pub fn reaches(&mut self, backend: &Backend) -> Result<()> {
        match self.ask(PATIENCE) {
            Outcome::Answered(answer) if answer.backend == backend.name() => Ok(()),
            outcome => bail!(
                "{}: an open connection to {}: {outcome}, expected {}",
                Location::caller(),
                self.target(),
                backend.name()
            ),
        }
    }
}
