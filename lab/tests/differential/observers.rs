//! `--observe` beside each kube-proxy. It must find a difference just when the twins differ.

use std::time::Duration;

use anyhow::Result;
use lab::{Launch, Observer, Spec, in_parallel};

use crate::compare::Report;
use crate::side::Side;

/// Every proxy has caught up before the observers start.
const GRACE: Duration = Duration::from_millis(100);

/// `told` takes the place of the cluster's own Services.
pub fn start<'a>(
    side: &'a Side,
    launches: &[Launch],
    told: Option<&[Spec]>,
) -> Result<Vec<Observer<'a>>> {
    in_parallel(
        side.cluster.nodes().iter().zip(launches),
        |(node, launch)| {
            let mut launch = launch.clone();
            let source = told.map(|specs| Observer::misinformed(&side.cluster, node, specs));
            launch.flags.extend(source.transpose()?);
            let observer = Observer::start(&side.cluster, node, launch, GRACE)?;
            observer.await_grace();
            Ok(observer)
        },
    )
}

pub fn collect(observers: Vec<Observer>, when: &str, report: &mut Report) -> Result<()> {
    for found in in_parallel(&observers, Observer::findings)? {
        report.observed_same += found["same"].as_u64().unwrap_or_default();
        for difference in found["differences"].as_array().into_iter().flatten() {
            let node = &found["node"];
            (report.observed_differences).push(format!("{when}: observed on {node}: {difference}"));
        }
    }
    Ok(())
}
