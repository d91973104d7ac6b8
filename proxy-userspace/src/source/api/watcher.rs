//! Follows one resource for ever: list, watch, and recover.
//!
//! A list costs the server far more than a watch, so an interrupted watch is resumed if it can be.
//! But once etcd has been restored from a snapshot, our version belongs to a history that the server
//! no longer has, and it accepts a watch from there all the same. Until it reaches that number
//! again, its current version shows the restore. From then on only a replay does: the server must
//! send the last change that we saw once more, with the same version and content.

use std::collections::HashMap;
use std::time::Duration;

use kube::core::params::ListParams;
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::connection::Connection;
use super::failure::Failure;
use super::pacing::{Backoff, jittered, retry_after};
use super::selection::Selection;
use super::stream::{ListPart, ListReader, Revision, Summary, WatchReader};
use crate::model::{Event, Resource};

/// Watches are short so that a hung one shows within a minute: this, and then [`WATCH_PATIENCE`].
const WATCH_SECONDS: std::ops::RangeInclusive<u32> = 35..=45;
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
/// Only a watch that has lasted this long shows that the trouble is over.
const STEADY_WATCH: Duration = Duration::from_secs(4);
/// A server that has the change sends it at once. One that doesn't may send nothing.
const REPLAY_PATIENCE: Duration = Duration::from_secs(3);
/// Too short to restore etcd, start a server, and write as much as the restore has lost.
const BRIEF_CUT: Duration = Duration::from_secs(2);
/// A busy server may queue a large list for a good while.
const LIST_PATIENCE: Duration = Duration::from_secs(50);
const PAGE_SIZE: u32 = 2000;
/// Soon at first, since a server that has just started may not know our rights yet.
const ABSENT_RESOURCE_INTERVAL: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(5)..=Duration::from_secs(300);
const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(60);
/// For each [`REPEAT_WARNING_AFTER`], in case every message differs.
const MAX_WARNINGS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// From the server's cache, which is cheap and works while etcd doesn't, but may lag.
    ListCached,
    /// From etcd, which is right even when it is older than what we have seen.
    ListConsistent,
    Watch,
    /// After a failure: wait until a server answers, and check that it has reached our version.
    Verify,
    /// Watch from just before the last change, and go on only if that comes again.
    Replay,
}

impl Step {
    fn is_list(self) -> bool {
        matches!(self, Self::ListCached | Self::ListConsistent)
    }
}

pub struct Watcher {
    connection: Connection,
    selection: Selection,
    events: Sender<Event>,
    step: Step,
    /// The newest version seen, which may be a bookmark's. Empty before the first list.
    version: String,
    /// `None` when only a list can bring us up to date.
    last_change: Option<Revision>,
    /// When a server ended or refused the watch. `None` if it just fell silent, at some time before.
    cut_at: Option<Instant>,
    backoff: Backoff,
    absent_interval: Duration,
    /// The causes logged in this outage, and when.
    warned: HashMap<String, Instant>,
}

impl Watcher {
    pub fn new(connection: Connection, selection: Selection, events: Sender<Event>) -> Self {
        Self {
            connection,
            selection,
            events,
            step: Step::ListCached,
            version: String::new(),
            last_change: None,
            cut_at: None,
            backoff: Backoff::default(),
            absent_interval: *ABSENT_RESOURCE_INTERVAL.start(),
            warned: HashMap::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let outcome = match self.step {
                Step::ListCached | Step::ListConsistent => self.list().await,
                Step::Watch => self.watch().await,
                Step::Verify => self.verify().await,
                Step::Replay => self.replay().await,
            };
            let next = match outcome {
                Ok(next) => next,
                Err(failure) => self.recover(failure).await,
            };
            if next.is_list() && !self.step.is_list() && self.selection.is_large() {
                // Whatever makes us list has probably made every other node's agent list too.
                let delay = self.connection.cluster.spread.list_delay();
                info!("listing {} again in {delay:.1?}", self.kind());
                sleep(delay).await;
            }
            self.step = next;
        }
    }

    async fn list(&mut self) -> Result<Step, Failure> {
        let resource = self.selection.resource;
        let cached = self.step == Step::ListCached;
        let mut params = if cached {
            ListParams::default().match_any()
        } else {
            ListParams::default().limit(PAGE_SIZE)
        };
        (self.last_change, self.cut_at) = (None, None);
        let mut newest = None;
        self.emit(Event::ListStarted(resource)).await;
        loop {
            let body = self
                .connection
                .send(self.selection.list(params.clone())?, LIST_PATIENCE)
                .await?;
            let mut page = ListReader::new(body, resource);
            page.newest = newest;
            let mut metadata = None;
            while let Some(part) = page.next().await? {
                match part {
                    ListPart::Metadata(found)
                        if cached && self.is_ahead_of(&found.resource_version) =>
                    {
                        return Ok(Step::ListConsistent);
                    }
                    ListPart::Metadata(found) => metadata = Some(found),
                    ListPart::Item(Some(event)) => self.emit(event).await,
                    ListPart::Item(None) => {}
                }
            }
            let metadata = metadata.filter(|metadata| !metadata.resource_version.is_empty());
            let metadata = metadata
                .ok_or_else(|| Failure::Broken("the list has no resourceVersion".into()))?;
            newest = page.newest;
            if metadata.r#continue.is_empty() {
                self.last_change = newest;
                self.version = metadata.resource_version;
                self.emit(Event::ListFinished(resource)).await;
                return Ok(Step::Watch);
            }
            params = ListParams::default()
                .limit(PAGE_SIZE)
                .continue_token(&metadata.r#continue);
        }
    }

    async fn watch(&mut self) -> Result<Step, Failure> {
        let watch = self.open(&self.version.clone()).await?;
        self.follow(watch).await
    }

    async fn open(&mut self, version: &str) -> Result<WatchReader, Failure> {
        let seconds = fastrand::u32(WATCH_SECONDS);
        let due = Instant::now() + Duration::from_secs(seconds.into());
        let request = self.selection.watch(version, seconds)?;
        let body = self.connection.send_now(request, WATCH_PATIENCE).await?;
        Ok(WatchReader::new(body, self.selection.resource, due))
    }

    async fn follow(&mut self, mut watch: WatchReader) -> Result<Step, Failure> {
        if !std::mem::take(&mut self.warned).is_empty() {
            let server = self.connection.server();
            info!("watching {} again, on {server}", self.kind());
        }
        self.absent_interval = *ABSENT_RESOURCE_INTERVAL.start();
        let started = Instant::now();
        let outcome = self.relay(&mut watch).await;
        if started.elapsed() > STEADY_WATCH {
            self.backoff = Backoff::default();
        }
        match outcome {
            Ok(()) if Instant::now() + Duration::from_secs(1) >= watch.due => Ok(Step::Watch),
            Ok(()) => Err(Failure::Broken("the watch ended early".into())),
            Err(failure) => Err(failure),
        }
    }

    async fn relay(&mut self, watch: &mut WatchReader) -> Result<(), Failure> {
        while let Some(change) = watch.next().await? {
            self.last_change = change.revision().or(self.last_change.take());
            if let Some(event) = change.event {
                self.emit(event).await;
            }
            if !change.version.is_empty() {
                self.version = change.version;
            }
        }
        Ok(())
    }

    async fn verify(&mut self) -> Result<Step, Failure> {
        let request = self.selection.current_version()?;
        let mut body = self.connection.send(request, WATCH_PATIENCE).await?;
        let current = body.whole::<Summary>().await?.metadata.resource_version;
        Ok(
            if current.is_none_or(|current| self.is_ahead_of(&current)) {
                Step::ListConsistent
            } else if self.cut_at.is_some_and(|time| time.elapsed() < BRIEF_CUT) {
                Step::Watch
            } else {
                Step::Replay
            },
        )
    }

    async fn replay(&mut self) -> Result<Step, Failure> {
        let Some(version) = self.last_change.as_ref().map(|change| change.version) else {
            return Ok(Step::ListCached);
        };
        let replayed = async {
            let mut watch = self.open(&version.saturating_sub(1).to_string()).await?;
            let is_same = timeout(REPLAY_PATIENCE, self.repeats_last_change(&mut watch)).await;
            Ok::<_, Failure>(is_same.unwrap_or(Ok(false))?.then_some(watch))
        };
        match replayed.await {
            Ok(Some(watch)) => {
                // The histories agree up to that change. Our bookmarks since then prove nothing.
                (self.step, self.version) = (Step::Watch, version.to_string());
                self.follow(watch).await
            }
            Err(failure) if failure.code() != Some(410) => Err(failure),
            _ => Ok(Step::ListCached),
        }
    }

    async fn repeats_last_change(&self, watch: &mut WatchReader) -> Result<bool, Failure> {
        let last = self.last_change.as_ref();
        while let Some(change) = watch.next().await? {
            match change.revision().zip(last) {
                Some((again, last)) if again == *last => return Ok(true),
                // One transaction in etcd can write several objects.
                Some((again, last)) if again.version == last.version => {}
                _ => return Ok(false),
            }
        }
        Err(Failure::Broken("the watch ended early".into()))
    }

    /// Waits as long as the failure calls for, and picks the step to go on with.
    async fn recover(&mut self, failure: Failure) -> Step {
        if self.selection.fall_back(&failure) {
            debug!(
                "asking for {} as of an older server: {failure}",
                self.kind()
            );
            return self.step;
        }
        let code = failure.code();
        if self.selection.resource == Resource::ServiceCidrs && matches!(code, Some(403 | 404)) {
            return self.go_without(&failure).await;
        }

        let was_watching = self.step == Step::Watch;
        if was_watching {
            self.cut_at = (!matches!(failure, Failure::Unreachable(_))).then(Instant::now);
        }
        let next = match code {
            // We have waited for our turn, and the server says when to come back.
            Some(429) if self.step.is_list() => self.step,
            Some(410) if was_watching => Step::ListCached,
            _ if self.version.is_empty() || !self.selection.is_namespaced() => Step::ListCached,
            _ => Step::Verify,
        };

        let cluster = self.connection.cluster.clone();
        let servers = cluster.servers().len() as u32;
        let routine = was_watching && (matches!(failure, Failure::Broken(_)) || code == Some(410));
        if routine && !self.backoff.is_long() {
            debug!("the watch of {} was interrupted: {failure}", self.kind());
        } else {
            self.report(&failure);
            // A new TLS handshake would only add to a busy server's load.
            if code != Some(429) || servers > 1 {
                self.connection.start_over();
            }
        }

        let mut pause = self.backoff.next(cluster.spread.backoff_ceiling()) / servers;
        if let Failure::Refused {
            retry_after: Some(asked),
            ..
        } = failure
        {
            pause = pause.max(retry_after(asked));
        }
        sleep(pause).await;
        next
    }

    /// Older clusters have no ServiceCIDRs, and their role for proxies doesn't grant them.
    async fn go_without(&mut self, failure: &Failure) -> Step {
        if failure.code() == Some(403) && !self.version.is_empty() {
            // They were there, and probably still are.
            self.report(failure);
        } else {
            debug!("going without {}: {failure}", self.kind());
            self.version.clear();
            self.emit(Event::ListStarted(self.selection.resource)).await;
            self.emit(Event::ListFinished(self.selection.resource))
                .await;
        }
        sleep(jittered(self.absent_interval)).await;
        self.absent_interval = (self.absent_interval * 2).min(*ABSENT_RESOURCE_INTERVAL.end());
        Step::ListCached
    }

    fn report(&mut self, failure: &Failure) {
        let cause = format!("{}: {failure}", self.connection.server());
        self.warned
            .retain(|_, time| time.elapsed() < REPEAT_WARNING_AFTER);
        if self.warned.len() < MAX_WARNINGS && !self.warned.contains_key(&cause) {
            self.warned.insert(cause.clone(), Instant::now());
            warn!(
                "can't follow {}, and will keep trying: {cause}",
                self.kind()
            );
        }
        self.connection.cluster.metrics.api.set_last_error(cause);
    }

    fn kind(&self) -> &'static str {
        self.selection.resource.plural()
    }

    fn is_ahead_of(&self, version: &str) -> bool {
        matches!((self.version.parse::<u128>(), version.parse::<u128>()), (Ok(ours), Ok(theirs)) if ours > theirs)
    }

    fn emit(&self, event: Event) -> impl Future<Output = ()> + use<'_> {
        // With the receiver gone, this task is about to be dropped.
        futures::FutureExt::map(self.events.send(event), drop)
    }
}
