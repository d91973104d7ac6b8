//! The commands of `docs/install.md`, to be run as they are written.

use anyhow::{Context, Result, ensure};

use crate::rig::{Rig, announce};

const INSTALL: &str = include_str!("../../../docs/install.md");
const CHART: &str = include_str!("../../../docs/chart.md");

/// The first step makes the image, which `cargo xtask vm --kubelet` has done.
const FIRST_STEP: usize = 2;

pub struct Manual<'a> {
    rig: &'a Rig,
    next: usize,
}

fn blocks<'a>(text: &'a str, fence: &str) -> Vec<&'a str> {
    let starts = text.split(fence).skip(1);
    starts.filter_map(|rest| rest.split("```").next()).collect()
}

/// Step `number`'s heading and commands.
fn step(number: usize) -> Result<(&'static str, String)> {
    let start = format!("{number}. ");
    let section = (INSTALL.split("\n## ").find(|text| text.starts_with(&start)))
        .with_context(|| format!("the manual has no step {number}"))?;
    let heading = section.lines().next().unwrap_or_default();
    Ok((heading, blocks(section, "```sh\n").concat()))
}

pub fn least_capabilities() -> Result<&'static str> {
    let mut values = blocks(CHART, "```yaml\n").into_iter();
    (values.find(|values| values.contains("capabilities"))).context("the manual lists none")
}

impl<'a> Manual<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        Self {
            rig,
            next: FIRST_STEP,
        }
    }

    /// Runs the next step, which must be the one about `topic`, and returns its output.
    pub fn follow(&mut self, topic: &str) -> Result<String> {
        ensure!(step(self.next)?.0.contains(topic), "the steps have moved");
        self.next += 1;
        self.repeat(self.next - 1)
    }

    pub fn repeat(&self, number: usize) -> Result<String> {
        let (heading, commands) = step(number)?;
        announce(heading);
        self.rig.shell(&commands)
    }

    pub fn require_finished(&self) -> Result<()> {
        let count = blocks(INSTALL, "```sh\n").len();
        ensure!(count == self.next - 1, "some commands were not run");
        Ok(())
    }
}
