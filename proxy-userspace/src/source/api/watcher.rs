//! Follows one resource for ever: list, watch, and recover.
//!
//! A watch resumed at a version that the server has never reached, as after etcd is restored from
//! a snapshot, is accepted and then stays silent. A restore takes the API down, so a watch is
//! resumed only if the API was never seen to be down, and otherwise the resource is listed again.

use std::collections::HashMap;
use std::time::Duration;

use http::Request;
use kube::core::params::{ListParams, WatchParams};
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::connection::Connection;
use super::failure::Failure;
use super::stream::{ListPart, ListReader, WatchReader};
use crate::model::{Event, Resource};

/// Watches are short so that a hung one shows within a minute: this, and then [`WATCH_PATIENCE`].
const WATCH_SECONDS: std::ops::RangeInclusive<u32> = 35..=45;
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
/// A busy server may queue a large list for a good while.
const LIST_PATIENCE: Duration = Duration::from_secs(50);
const PAGE_SIZE: u32 = 2000;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// Low, because it adds to the time for which a recovered cluster's changes go unseen.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3);
const ABSENT_RESOURCE_INTERVAL: Duration = Duration::from_secs(60);
const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(60);
/// For each [`REPEAT_WARNING_AFTER`], in case every message differs.
const MAX_WARNINGS: usize = 8;

/// The objects of one resource that concern us.
pub struct Selection {
    resource: Resource,
    url: kube::core::Request,
    labels: Option<String>,
    fields: Option<String>,
}

impl Selection {
    pub fn new(resource: Resource, node_name: &str) -> Self {
        let (group, labels, fields) = match resource {
            Resource::Services => (
                "api/v1",
                // Other proxies' Services too: their addresses must not be taken for unallocated.
                None,
                Some("spec.clusterIP!=None".into()),
            ),
            Resource::Slices => (
                "apis/discovery.k8s.io/v1",
                Some("!service.kubernetes.io/headless"),
                None,
            ),
            Resource::Node => ("api/v1", None, Some(format!("metadata.name={node_name}"))),
            Resource::ServiceCidrs => ("apis/networking.k8s.io/v1", None, None),
        };
        let url = kube::core::Request::new(format!("/{group}/{}", resource.plural()));
        Self {
            resource,
            url,
            labels: labels.map(Into::into),
            fields,
        }
    }

    pub fn list(&self, params: ListParams) -> Result<Request<Vec<u8>>, Failure> {
        let params = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..params
        };
        Ok(self.url.list(&params)?)
    }

    fn watch(&self, version: &str, seconds: u32) -> Result<Request<Vec<u8>>, Failure> {
        let params = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..WatchParams::default().timeout(seconds)
        };
        Ok(self.url.watch(&params, version)?)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// From the server's cache, which is cheap and works while etcd doesn't, but may lag.
    ListCached,
    /// From etcd, which is right even when it is older than what we have seen.
    ListConsistent,
    Watch,
    /// The watch was cut short. Check that the server still has our version before resuming.
    Verify,
}

pub struct Watcher {
    connection: Connection,
    selection: Selection,
    events: Sender<Event>,
    /// The newest version seen. Empty before the first list.
    version: String,
    backoff: Duration,
    /// The causes logged in this outage, and when.
    warned: HashMap<String, Instant>,
}

impl Watcher {
    pub fn new(connection: Connection, selection: Selection, events: Sender<Event>) -> Self {
        Self {
            connection,
            selection,
            events,
            version: String::new(),
            backoff: Duration::ZERO,
            warned: HashMap::new(),
        }
    }

    pub async fn run(mut self) {
        let mut step = Step::ListCached;
        loop {
            let outcome = match step {
                Step::ListCached | Step::ListConsistent => self.list(step).await,
                Step::Watch => self.watch().await,
                Step::Verify => self.verify().await,
            };
            step = match outcome {
                Ok(next) => next,
                Err(failure) => self.recover(step, failure).await,
            };
        }
    }

    async fn list(&mut self, step: Step) -> Result<Step, Failure> {
        let resource = self.selection.resource;
        let cached = step == Step::ListCached;
        let mut params = if cached {
            ListParams::default().match_any()
        } else {
            ListParams::default().limit(PAGE_SIZE)
        };
        self.emit(Event::ListStarted(resource)).await;
        loop {
            let body = self
                .connection
                .send(self.selection.list(params.clone())?, LIST_PATIENCE)
                .await?;
            let mut page = ListReader::new(body, resource);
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
            if metadata.r#continue.is_empty() {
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
        let seconds = fastrand::u32(WATCH_SECONDS);
        let started = Instant::now();
        let due = started + Duration::from_secs(seconds.into());
        let body = self
            .connection
            .send(
                self.selection.watch(&self.version, seconds)?,
                WATCH_PATIENCE,
            )
            .await?;
        if !std::mem::take(&mut self.warned).is_empty() {
            info!(
                "watching {} again, on {}",
                self.selection.resource.plural(),
                self.connection.server()
            );
        }
        let outcome = self
            .relay(WatchReader::new(body, self.selection.resource, due))
            .await;
        // Only a watch that lasted shows that the trouble is over.
        if started.elapsed() > 2 * MAX_BACKOFF {
            self.backoff = Duration::ZERO;
        }
        match outcome {
            Ok(()) if Instant::now() + Duration::from_secs(1) >= due => Ok(Step::Watch),
            Ok(()) => Err(Failure::Broken("the watch ended early".into())),
            Err(failure) => Err(failure),
        }
    }

    async fn relay(&mut self, mut watch: WatchReader) -> Result<(), Failure> {
        while let Some(change) = watch.next().await? {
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
        // Without selectors the server stops at the first object.
        let request = self.selection.url.list(&ListParams::default().limit(1))?;
        let mut page = ListReader::new(
            self.connection.send(request, WATCH_PATIENCE).await?,
            self.selection.resource,
        );
        let mut next = Step::ListConsistent;
        while let Some(part) = page.next().await? {
            if matches!(part, ListPart::Metadata(found) if !self.is_ahead_of(&found.resource_version))
            {
                next = Step::Watch;
            }
        }
        Ok(next)
    }

    /// Waits as long as the failure calls for, and picks the step to go on with.
    async fn recover(&mut self, step: Step, failure: Failure) -> Step {
        let resource = self.selection.resource;
        let next = match (step, &failure, failure.code()) {
            // Older clusters have no ServiceCIDRs, and their role for proxies doesn't grant them.
            (_, _, Some(403 | 404))
                if resource == Resource::ServiceCidrs && self.version.is_empty() =>
            {
                debug!("going without {}: {failure}", resource.plural());
                self.emit(Event::ListStarted(resource)).await;
                self.emit(Event::ListFinished(resource)).await;
                sleep(ABSENT_RESOURCE_INTERVAL).await;
                return Step::ListCached;
            }
            // The API is up, and a list would only add to its load or be refused too.
            (Step::Watch | Step::Verify, _, Some(401 | 403 | 429)) => Step::Verify,
            (Step::Watch, Failure::Broken(_), _) => Step::Verify,
            _ => Step::ListCached,
        };

        let routine = step == Step::Watch
            && (matches!(failure, Failure::Broken(_)) || failure.code() == Some(410));
        if routine && self.backoff < MAX_BACKOFF {
            debug!(
                "the watch of {} was interrupted: {failure}",
                resource.plural()
            );
        } else {
            self.report(&failure);
            self.connection.start_over();
        }

        // Jitter keeps a cluster's nodes from coming back all at once.
        let round = self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        let mut pause = round / self.connection.cluster.servers().len() as u32;
        if let Failure::Refused {
            retry_after: Some(asked),
            ..
        } = failure
        {
            pause = pause.max(asked.min(MAX_RETRY_AFTER));
        }
        self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
        sleep(pause).await;
        next
    }

    fn report(&mut self, failure: &Failure) {
        let cause = format!("{}: {failure}", self.connection.server());
        self.warned
            .retain(|_, time| time.elapsed() < REPEAT_WARNING_AFTER);
        if self.warned.len() < MAX_WARNINGS && !self.warned.contains_key(&cause) {
            self.warned.insert(cause.clone(), Instant::now());
            warn!(
                "can't follow {}, and will keep trying: {cause}",
                self.selection.resource.plural()
            );
        }
        self.connection.cluster.metrics.api.set_last_error(cause);
    }

    fn is_ahead_of(&self, version: &str) -> bool {
        matches!((self.version.parse::<u128>(), version.parse::<u128>()), (Ok(ours), Ok(theirs)) if ours > theirs)
    }

    fn emit(&self, event: Event) -> impl Future<Output = ()> + use<'_> {
        // With the receiver gone, this task is about to be dropped.
        futures::FutureExt::map(self.events.send(event), drop)
    }
}
