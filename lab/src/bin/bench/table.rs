//! A table of results.

use lab::table::markdown;
use serde::Serialize;

use crate::stats::{Series, median, quantile};

/// Fewer samples than this have no 99th percentile worth printing.
const SAMPLES_FOR_P99: usize = 15;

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

    pub fn markdown(&self) -> String {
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
