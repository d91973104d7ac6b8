//! Replacing full tables with larger ones, while changes go on.
//!
//! A program is bound to its maps, so a larger table means loading the programs again and
//! swapping them in on every hook. Both steps are slow, and run on the `reload` thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::job::Job;
use crate::datapath::attach::Follower;
use crate::datapath::conntrack::{Chore, Chores};
use crate::datapath::nftables::Keeper;
use crate::datapath::writer::{Tables, Writer};
use crate::datapath::{Datapath, Extras, Limits, Maps, PinDir, Programs, Table};

/// How long to wait after a table has failed to grow.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
const SWAP_PATIENCE: Duration = Duration::from_secs(30);

/// Everything that holds the programs or the maps.
#[derive(Clone)]
pub struct Holders {
    pub pins: Arc<PinDir>,
    pub nftables: Arc<Keeper>,
    pub follower: Arc<Follower>,
    pub chores: Chores,
}

/// How a step has ended.
pub enum Progress {
    Loaded(Result<Box<Datapath>>),
    Switched(Result<()>),
}

pub struct Growth {
    holders: Holders,
    limits: Limits,
    /// Whether the programs log their decisions.
    extras: Extras,
    job: Option<Job<Progress>>,
    rests_until: Instant,
    /// A growth has ended, and [`Self::take_readiness`] has yet to say so.
    has_ended: bool,
}

impl Growth {
    pub fn new(holders: Holders, limits: Limits, extras: Extras) -> Self {
        Self {
            holders,
            limits,
            extras,
            job: None,
            rests_until: Instant::now(),
            has_ended: false,
        }
    }

    pub fn is_running(&self) -> bool {
        self.job.is_some()
    }

    /// True once after each growth, or after the rest that follows a failed one.
    pub fn take_readiness(&mut self) -> bool {
        Instant::now() >= self.rests_until && std::mem::take(&mut self.has_ended)
    }

    /// Whether `table` may grow to hold `needed` entries.
    pub fn is_possible(&self, table: Table, needed: usize) -> bool {
        self.limits.grown(table, needed).is_some() && Instant::now() >= self.rests_until
    }

    /// Starts to grow the tables that are nearly full, and one that `needs` more entries than
    /// it can hold. It does nothing while an earlier growth is running.
    pub fn start(
        &mut self,
        needs: Option<(Table, usize)>,
        writer: &mut Writer,
        datapath: &Datapath,
    ) {
        if self.is_running() || Instant::now() < self.rests_until {
            return;
        }
        let larger: BTreeMap<_, _> = (writer.nearly_full().chain(needs))
            .filter_map(|(table, needed)| Some((table, self.limits.grown(table, needed)?)))
            .filter(|(table, size)| *size as usize > writer.usage(*table).1)
            .collect();
        if larger.is_empty() {
            return;
        }
        for (table, size) in &larger {
            tracing::info!("growing the table `{}` to {size} entries", table.name());
        }
        let (pins, maps, extras) = (
            self.holders.pins.clone(),
            datapath.maps.clone(),
            self.extras,
        );
        writer.tables.begin_growth();
        let started = self.run(move || {
            let loaded = (pins.restore(&maps))
                .and_then(|_| Datapath::load_larger(&pins, &maps, &larger, extras));
            Progress::Loaded(loaded.map(Box::new))
        });
        self.end_unless_running(started, &mut writer.tables);
    }

    /// Resolves when a step ends. Pass the result to [`Self::advance`].
    pub async fn progress(&mut self) -> Progress {
        let Some(job) = &mut self.job else {
            return std::future::pending().await;
        };
        let progress = job.result().await;
        self.job = None;
        progress
    }

    pub fn advance(&mut self, progress: Progress, tables: &mut Tables, datapath: &mut Datapath) {
        let result = match progress {
            Progress::Loaded(loaded) => {
                loaded.and_then(|larger| self.switch(*larger, tables, datapath))
            }
            Progress::Switched(result) => result,
        };
        self.end_unless_running(result, tables);
    }

    fn switch(
        &mut self,
        larger: Datapath,
        tables: &mut Tables,
        datapath: &mut Datapath,
    ) -> Result<()> {
        let Holders {
            pins,
            nftables,
            follower,
            chores,
        } = self.holders.clone();
        tables.catch_up(&larger.maps)?;
        let programs = larger.programs.clone();
        let started = pin_changed(&pins, &datapath.maps, &larger.maps).and_then(|()| {
            self.run(move || Progress::Switched(swap_in(programs, &nftables, &follower)))
        });
        if let Err(error) = started {
            // The next agent must not adopt a copy that nobody writes.
            pin_changed(&pins, &larger.maps, &datapath.maps)?;
            return Err(error);
        }
        tables.switch_to(&larger.maps);
        chores.send(Chore::Rebind(larger.maps.clone().into()));
        *datapath = larger;
        Ok(())
    }

    fn run(&mut self, step: impl FnOnce() -> Progress + Send + 'static) -> Result<()> {
        self.job = Some(Job::start("reload", step)?);
        Ok(())
    }

    fn end_unless_running(&mut self, result: Result<()>, tables: &mut Tables) {
        if let Err(error) = result {
            tracing::error!("can't grow the tables: {error:#}");
            self.rests_until = Instant::now() + REST_AFTER_FAILURE;
        }
        if !self.is_running() {
            tables.end_growth();
            self.has_ended = true;
        }
    }
}

fn pin_changed(pins: &PinDir, old: &Maps, new: &Maps) -> Result<()> {
    for ((name, old), (_, new)) in old.named().zip(new.named()) {
        if old.id != new.id {
            pins.pin(new.fd(), &pins.path().join(name))?;
        }
    }
    Ok(())
}

/// Returns once every hook runs `programs`. Until then the smaller maps must be written too.
fn swap_in(programs: Programs, nftables: &Keeper, follower: &Follower) -> Result<()> {
    let is_whole = || nftables.problem().is_none() && follower.is_whole();
    // A hook that was failing before has no program to replace, and may never get one.
    let (was_whole, deadline) = (is_whole(), Instant::now() + SWAP_PATIENCE);
    nftables.switch(programs.clone());
    let switched = follower.switch(programs);
    // Both try again by themselves.
    while was_whole && !is_whole() {
        ensure!(
            Instant::now() < deadline,
            "some hooks keep the earlier programs"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
    switched
}
