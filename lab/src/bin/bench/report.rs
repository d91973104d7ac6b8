//! Results: printed as they come, and saved as JSON, Markdown and charts.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use lab::table::markdown;
use serde::Serialize;

use crate::chart;
use crate::table::{Table, figure};

pub const MIB: f64 = (1 << 20) as f64;

/// Says what is being done, apart from the results.
pub fn progress(step: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("[{:4.0} s] {step}", START.elapsed().as_secs_f64());
}

#[derive(Serialize)]
struct Target {
    name: String,
    measured: f64,
    limit: f64,
    met: bool,
}

#[derive(Serialize)]
pub struct Report {
    machine: String,
    arguments: Vec<String>,
    tables: Vec<Table>,
    targets: Vec<Target>,
    #[serde(skip)]
    folder: PathBuf,
}

impl Report {
    pub fn new(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let model = (cpus.lines())
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .map_or(env::consts::ARCH, |(_, model)| model);
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let cores = thread::available_parallelism()?;
        Ok(Self {
            machine: format!("{cores} cores of {model}, Linux {}", kernel.trim()),
            arguments: env::args().skip(1).collect(),
            tables: Vec::new(),
            targets: Vec::new(),
            folder: folder.into(),
        })
    }

    /// Saves at once, so that a run that is cut short leaves what it had.
    pub fn table(&mut self, table: Table) -> Result<()> {
        println!("\n{}", table.markdown());
        fs::write(
            self.folder.join(format!("{}.svg", table.id)),
            chart::bars(&table),
        )?;
        self.tables.push(table);
        self.save()
    }

    /// Records a figure that should be at most `limit`.
    pub fn target(&mut self, name: impl Into<String>, measured: f64, limit: f64) -> Result<()> {
        let met = measured <= limit;
        self.targets.push(Target {
            name: name.into(),
            measured,
            limit,
            met,
        });
        self.save()
    }

    pub fn conclude(&self) {
        println!("\n{}\n{}", self.targets_markdown(), self.machine);
        println!(
            "results.json, results.md and the charts are in {}",
            self.folder.display()
        );
    }

    fn targets_markdown(&self) -> String {
        let row = |target: &Target| {
            let verdict = if target.met { "pass" } else { "MISS" };
            let measured = format!("{:.3}", target.measured);
            vec![
                verdict.into(),
                target.name.clone(),
                measured,
                figure(target.limit),
            ]
        };
        let rows: Vec<_> = self.targets.iter().map(row).collect();
        let table = markdown(&["", "Target", "Measured", "At most"], &rows);
        format!("### Targets\n\n{table}")
    }

    fn save(&self) -> Result<()> {
        let mut sections = vec![format!("{}.\n", self.machine), self.targets_markdown()];
        sections.extend(self.tables.iter().map(Table::markdown));
        fs::write(self.folder.join("results.md"), sections.join("\n"))?;
        let json = serde_json::to_string_pretty(self)?;
        Ok(fs::write(self.folder.join("results.json"), json)?)
    }
}
