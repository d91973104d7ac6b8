//! Decides whether two proxies that choose at random behave alike.
//!
//! Neither chance nor a busy machine may make a difference. Before one is reported, both sides
//! make [`CONFIRMING_CONNECTIONS`], and silent connections get [`PATIENCE`] to be answered.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{Node, PATIENCE, SILENCE, program};

use crate::sample::{Sample, Sight, Sights};
use crate::surroundings::Surroundings;
use crate::tolerated::{self, Circumstances};

/// A side stops after this many connections for each different answer that it has had. A further
/// backend with an equal share then goes unseen about once in 300 probes.
const CONNECTIONS_PER_ANSWER: usize = 8;

/// With at most five backends, chance hides one from this many connections less than once in
/// 10^12 times.
const CONFIRMING_CONNECTIONS: usize = 128;

const DIFFERENCES_SHOWN: usize = 12;

pub struct Comparison {
    pub ours: Sights,
    pub theirs: Sights,
    connections: usize,
    /// The documented difference that it took to make the two sides agree.
    excuse: Option<&'static str>,
    pub agrees: bool,
    silences: String,
}

pub fn compare(mut sides: [Sample; 2], circumstances: &Circumstances) -> Result<Comparison> {
    let enough = |side: &Sample| side.answers() * CONNECTIONS_PER_ANSWER;
    let mut least = CONNECTIONS_PER_ANSWER / 2;
    let comparison = loop {
        for side in &mut sides {
            side.grow(|so_far| enough(so_far).max(least))?;
        }
        listen(&mut sides, SILENCE)?;
        let comparison = check_sides(&sides, circumstances);
        let is_settled = comparison.agrees && comparison.excuse != Some(tolerated::RETRIED);
        if is_settled && sides.iter().all(|side| side.connections >= enough(side)) {
            return Ok(comparison);
        }
        if least >= CONFIRMING_CONNECTIONS {
            break comparison;
        }
        least *= 2;
    };

    let mut sights = comparison.ours.iter().chain(&comparison.theirs);
    if !sights.any(|sight| *sight == Sight::Dropped) {
        return Ok(comparison);
    }
    listen(&mut sides, PATIENCE)?;
    let mut comparison = check_sides(&sides, circumstances);
    if !comparison.agrees {
        comparison.silences = describe_silences(&sides[0], circumstances.node)?;
    }
    Ok(comparison)
}

/// What the node's conntrack has for our side's first few silent connections.
fn describe_silences(ours: &Sample, node: &Node) -> Result<String> {
    let mut text = String::new();
    for family in ["ipv4", "ipv6"] {
        text += &node.run(program("conntrack")?.args(["--dump", "--family", family]))?;
    }
    let describe = |(port, has_asked)| {
        let source = format!("sport={port} ");
        let entries = Vec::from_iter(text.lines().filter(|entry| entry.contains(&source)));
        format!("  silent: port {port}, request sent: {has_asked}, {entries:?}\n")
    };
    Ok(ours.silent_ports().take(3).map(describe).collect())
}

fn listen(sides: &mut [Sample; 2], limit: Duration) -> Result<()> {
    let deadline = Instant::now() + limit;
    let left = || deadline.saturating_duration_since(Instant::now());
    sides.iter_mut().try_for_each(|side| side.listen(left()))?;
    // Two slow backends must not look like two drops.
    lab::await_backends()?;
    sides.iter_mut().try_for_each(Sample::finish_answered)
}

fn check_sides([ours, theirs]: &[Sample; 2], circumstances: &Circumstances) -> Comparison {
    let (our_sights, their_sights) = (ours.sights(), theirs.sights());
    let is_same = our_sights == their_sights;
    let excuse = (!is_same)
        .then(|| tolerated::excuse(circumstances, &our_sights, &their_sights))
        .flatten();
    Comparison {
        agrees: is_same || excuse.is_some(),
        excuse,
        silences: String::new(),
        connections: ours.connections + theirs.connections,
        ours: our_sights,
        theirs: their_sights,
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, sights) in [("ebpf-proxy", &self.ours), ("kube-proxy", &self.theirs)] {
            let sights: Vec<_> = sights.iter().map(Sight::to_string).collect();
            writeln!(f, "  {name}: {}", sights.join(", "))?;
        }
        f.write_str(&self.silences)
    }
}

/// The sum of many comparisons. A probe is one client at one target, on both sides.
#[derive(Default)]
pub struct Report {
    pub probes: u64,
    pub differences: Vec<String>,
    /// What `--observe` made of the same connections.
    pub observed_same: u64,
    pub observed_differences: Vec<String>,
    connections: usize,
    answered: u64,
    refused: u64,
    dropped: u64,
    excuses: BTreeMap<&'static str, u64>,
    /// Those of the last story's nodes.
    surroundings: String,
    features: BTreeSet<&'static str>,
}

impl Report {
    pub fn add(&mut self, comparison: &Comparison, describe: impl FnOnce() -> String) {
        self.probes += 1;
        self.connections += comparison.connections;
        match comparison.theirs.first() {
            Some(Sight::Answered { .. }) => self.answered += 1,
            Some(Sight::Refused) => self.refused += 1,
            Some(Sight::Dropped) => self.dropped += 1,
            Some(Sight::Failed(_)) | None => {}
        }
        if let Some(excuse) = comparison.excuse {
            *self.excuses.entry(excuse).or_default() += 1;
        }
        if !comparison.agrees {
            self.differences.push(describe() + &comparison.to_string());
        }
    }

    pub fn note_surroundings(&mut self, nodes: &[Surroundings]) {
        self.surroundings.clear();
        for (index, surroundings) in nodes.iter().enumerate() {
            self.surroundings += &format!("\nnode-{index} has {surroundings}");
            self.features.extend(&surroundings.features);
        }
    }

    pub fn saw_every_outcome(&self) -> bool {
        self.answered * 3 > self.probes && self.refused > 0 && self.dropped > 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} probes ({} answered, {} refused, {} dropped), {} connections, {} kinds of surroundings, {} differences, tolerated: {:?}",
            self.probes,
            self.answered,
            self.refused,
            self.dropped,
            self.connections,
            self.features.len(),
            self.differences.len(),
            self.excuses,
        )?;
        let (same, observed) = (self.observed_same, &self.observed_differences);
        write!(
            f,
            "; observed: {same} the same, {} differences",
            observed.len()
        )?;
        if !self.differences.is_empty() || !observed.is_empty() {
            f.write_str(&self.surroundings)?;
        }
        let mut shown = self
            .differences
            .iter()
            .chain(observed)
            .take(DIFFERENCES_SHOWN);
        shown.try_for_each(|difference| write!(f, "\n{difference}"))
    }
}
