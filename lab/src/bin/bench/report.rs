//! Results: printed as they come, and saved as JSON, Markdown and charts.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use lab::table::markdown;
use serde::Serialize;

use crate::chart;
use crate::stats::{Series, median, quantile};

/// Fewer samples than this have no 99th percentile worth printing.
const SAMPLES_FOR_P99: usize = 15;

pub const MIB: f64 = (1 << 20) as f64;

/// Says what is being done, apart from the results.
pub fn progress(step: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("[{:4.0} s] {step}", START.elapsed().as_secs_f64());
}

/// One quantity for several contenders.
#[derive(Serialize)]
pub struct Table {
    pub id: String,
    pub title: String,
    pub unit: &'static str,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub label: String,
    pub samples: usize,
    pub median: f64,
    pub p99: Option<f64>,
    /// To the floor, which is the first row unless the title says otherwise.
    pub ratio: Option<f64>,
    /// The quartiles of the rounds' ratios.
    pub spread: Option<[f64; 2]>,
}

impl Table {
    pub fn new(id: &str, title: impl Into<String>, unit: &'static str) -> Self {
        Self {
            id: id.into(),
            title: title.into(),
            unit,
            rows: Vec::new(),
        }
    }

    pub fn add(&mut self, label: impl Into<String>, series: &Series, floor: Option<&Series>) {
        let samples = series.samples();
        let ratios = floor.map(|floor| series.ratios(floor));
        self.rows.push(Row {
            label: label.into(),
            samples: samples.len(),
            median: median(&samples),
            p99: (samples.len() >= SAMPLES_FOR_P99).then(|| quantile(&samples, 0.99)),
            ratio: ratios.as_deref().map(median),
            spread: (ratios.filter(|ratios| ratios.len() > 2))
                .map(|ratios| [0.25, 0.75].map(|fraction| quantile(&ratios, fraction))),
        });
    }

    pub fn add_value(&mut self, label: impl Into<String>, value: f64) {
        self.add(label, &Series::of([value]), None);
    }

    fn markdown(&self) -> String {
        let columns = |row: &Row| {
            [
                Some(row.label.clone()),
                Some(figure(row.median)),
                row.p99.map(figure),
                row.ratio.map(figure),
                row.spread
                    .map(|[low, high]| format!("{} to {}", figure(low), figure(high))),
            ]
        };
        let rows: Vec<_> = self.rows.iter().map(columns).collect();
        let heading = ["", self.unit, "p99", "× floor", "quartiles"];
        let used = || (0..heading.len()).filter(|at| rows.iter().any(|row| row[*at].is_some()));
        let kept: Vec<_> = (rows.iter())
            .map(|row| {
                used()
                    .map(|at| row[at].clone().unwrap_or_default())
                    .collect()
            })
            .collect();
        let heading: Vec<_> = used().map(|at| heading[at]).collect();
        format!("### {}\n\n{}", self.title, markdown(&heading, &kept))
    }
}

/// Three significant digits, or all of a large number's.
pub fn figure(value: f64) -> String {
    match value {
        100.0.. => format!("{value:.0}"),
        10.0.. if value.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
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
