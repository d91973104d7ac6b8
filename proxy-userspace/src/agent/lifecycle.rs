//! Starting, feeding and stopping a loop, whether it serves or observes.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};

use super::host;
use crate::config::Config;
use crate::datapath::PinDir;
use crate::model::{Event, Model};

const EVENTS_AT_ONCE: usize = 1024;

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    // A blocked name lookup must not hold up a restart.
    runtime.shutdown_background();
    result
}

pub fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

pub fn claim_pins(config: &Config) -> Result<PinDir> {
    host::check_fitness()?;
    PinDir::claim(&config.pin_dir)
}

pub async fn receive(events: &mut mpsc::Receiver<Event>, model: &mut Model) -> Result<()> {
    let mut batch = Vec::new();
    if events.recv_many(&mut batch, EVENTS_AT_ONCE).await == 0 {
        bail!("the source of Services has stopped");
    }
    batch.into_iter().for_each(|event| model.apply(event));
    Ok(())
}

fn stop_signal() -> Result<impl Future<Output = &'static str>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => "stopping on SIGTERM",
            _ = interrupt.recv() => "stopping on SIGINT",
        }
    })
}

pub fn stop_request(config: &Config) -> Result<impl Future<Output = &'static str> + use<>> {
    let (signal, file_changed) = (stop_signal()?, config.file_changed());
    Ok(async move {
        tokio::select! {
            reason = signal => reason,
            () = file_changed => "stopping, to be restarted with the changed configuration file",
        }
    })
}

/// Does nothing until it is told to stop.
pub async fn pause() -> Result<()> {
    stop_signal()?.await;
    Ok(())
}
