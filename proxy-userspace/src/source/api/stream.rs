//! Lists and watches, decoded as their bytes arrive, so that only one object is in memory as JSON.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::failure::Failure;
use crate::metrics::Metrics;
use crate::model::{Event, Printable, Resource};
use crate::source::decode::{Decoded, decode, key, object_id};
use crate::source::schema::{Header, Identity};

/// etcd stores no object above 1.5 MiB by default, which is a few times that as JSON.
const MAX_OBJECT_BYTES: usize = 32 << 20;

pub struct BodyReader {
    body: Body,
    buffer: BytesMut,
    patience: Duration,
    /// Silence before this time is normal.
    quiet_until: Instant,
    metrics: Arc<Metrics>,
}

impl BodyReader {
    pub fn new(body: Body, patience: Duration, metrics: Arc<Metrics>) -> Self {
        Self {
            body,
            buffer: BytesMut::new(),
            patience,
            quiet_until: Instant::now(),
            metrics,
        }
    }

    /// Adds to the buffer. False at the end of the body.
    async fn fill(&mut self) -> Result<bool, Failure> {
        if self.buffer.len() > MAX_OBJECT_BYTES {
            return Err(Failure::Broken(format!(
                "an object is larger than {} MiB",
                MAX_OBJECT_BYTES >> 20
            )));
        }
        let deadline = self.quiet_until.max(Instant::now()) + self.patience;
        let frame = timeout_at(deadline, self.body.frame()).await;
        let frame = frame.map_err(|_| Failure::Unreachable("the server has gone silent".into()))?;
        let frame = frame
            .transpose()
            .map_err(|error| Failure::of_read(&error))?;
        self.metrics.api.contact();
        let Some(frame) = frame else { return Ok(false) };
        if let Some(data) = frame.data_ref() {
            self.buffer.extend_from_slice(data);
        }
        Ok(true)
    }

    /// For a small answer.
    pub async fn whole<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        while self.fill().await? {}
        Ok(serde_json::from_slice(&self.buffer)?)
    }

    /// Doubles the buffer, so that parsing a large object again and again costs linear time.
    async fn grow(&mut self) -> Result<(), Failure> {
        let before = self.buffer.len();
        while self.buffer.len() <= before * 2 && self.fill().await? {}
        if self.buffer.len() == before {
            Err(Failure::Broken("the answer ends early".into()))
        } else {
            Ok(())
        }
    }

    /// Takes the next byte that isn't white space, if it is `token`.
    async fn take(&mut self, token: u8) -> Result<bool, Failure> {
        loop {
            self.buffer
                .advance(self.buffer.len() - self.buffer.trim_ascii_start().len());
            match self.buffer.first() {
                None => self.grow().await?,
                Some(&byte) => {
                    self.buffer.advance(usize::from(byte == token));
                    return Ok(byte == token);
                }
            }
        }
    }

    async fn expect(&mut self, token: u8) -> Result<(), Failure> {
        let found = self.take(token).await?;
        found
            .then_some(())
            .ok_or_else(|| Failure::Broken("the answer is not a JSON list".into()))
    }

    /// Takes one JSON value with `parse`, which also returns its length.
    async fn value<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> serde_json::Result<(T, usize)>,
    ) -> Result<T, Failure> {
        loop {
            match parse(&self.buffer) {
                // In a list something always follows a value. Without it, a number may go on.
                Ok((value, length)) if length < self.buffer.len() => {
                    self.buffer.advance(length);
                    return Ok(value);
                }
                Err(error) if !error.is_eof() => return Err(error.into()),
                _ => self.grow().await?,
            }
        }
    }
}

fn prefix<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<(T, usize)> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let value = T::deserialize(&mut deserializer)?;
    Ok((value, deserializer.into_iter::<IgnoredAny>().byte_offset()))
}

/// Decodes the object at the start of `json`. One that is valid JSON but not what its kind should
/// be is reported, and stops nothing. It has no event if even its name is unreadable.
fn object(resource: Resource, json: &[u8]) -> serde_json::Result<(Option<Event>, usize)> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let kind = resource.plural();
    match decode(resource, &mut deserializer) {
        Ok(Decoded {
            name, event, flaws, ..
        }) => {
            if let Some(flaw) = flaws.first() {
                warn!("part of {kind} {name} is skipped: {flaw}");
            }
            Ok((
                Some(event),
                deserializer.into_iter::<IgnoredAny>().byte_offset(),
            ))
        }
        Err(error) if error.is_eof() => Err(error),
        Err(error) => {
            let (IgnoredAny, length) = prefix(json)?;
            let identity = identity(&json[..length]);
            let name = key(
                &identity.namespace,
                &identity.name.clone().unwrap_or_else(|| "?".into()),
            );
            warn!(
                "can't read {kind} {name}, so it stays as it was: {}",
                Printable(&error.to_string())
            );
            Ok((
                object_id(resource, &identity).map(Event::Unreadable),
                length,
            ))
        }
    }
}

fn identity(json: &[u8]) -> Identity {
    serde_json::from_slice::<Header>(json)
        .unwrap_or_default()
        .metadata
}

pub enum ListPart {
    Metadata(Identity),
    Item(Option<Event>),
}

enum Place {
    Start,
    Fields,
    Items,
    End,
}

pub struct ListReader {
    body: BodyReader,
    resource: Resource,
    place: Place,
    saw_items: bool,
}

impl ListReader {
    pub fn new(body: BodyReader, resource: Resource) -> Self {
        Self {
            body,
            resource,
            place: Place::Start,
            saw_items: false,
        }
    }

    /// `None` only after the whole list.
    pub async fn next(&mut self) -> Result<Option<ListPart>, Failure> {
        loop {
            match self.place {
                Place::Start => {
                    self.body.expect(b'{').await?;
                    self.place = Place::Fields;
                }
                Place::Fields if self.body.take(b'}').await? => self.place = Place::End,
                Place::Fields => {
                    if let Some(metadata) = self.field().await? {
                        return Ok(Some(ListPart::Metadata(metadata)));
                    }
                }
                Place::Items if self.body.take(b']').await? => self.place = Place::Fields,
                Place::Items => {
                    self.body.take(b',').await?;
                    let resource = self.resource;
                    return Ok(Some(ListPart::Item(
                        self.body.value(|json| object(resource, json)).await?,
                    )));
                }
                // Some other JSON answer must not pass for an empty cluster.
                Place::End if !self.saw_items => {
                    return Err(Failure::Broken("the answer has no items".into()));
                }
                Place::End => {
                    // Reading to the end lets the watch use the same connection.
                    while self.body.fill().await? {}
                    return Ok(None);
                }
            }
        }
    }

    async fn field(&mut self) -> Result<Option<Identity>, Failure> {
        self.body.take(b',').await?;
        let name: String = self.body.value(prefix).await?;
        self.body.expect(b':').await?;
        self.saw_items |= name == "items";
        match name.as_str() {
            "metadata" => return self.body.value(prefix).await.map(Some),
            "items" if self.body.take(b'[').await? => self.place = Place::Items,
            "items" => self.body.value(prefix::<()>).await?,
            _ => _ = self.body.value(prefix::<IgnoredAny>).await?,
        }
        Ok(None)
    }
}

/// One line of a watch. A bookmark has no event.
pub struct Change {
    pub event: Option<Event>,
    pub version: String,
}

pub struct WatchReader {
    body: BodyReader,
    resource: Resource,
}

impl WatchReader {
    /// The server was asked to end the watch at `due`, so silence beyond that means it hangs.
    pub fn new(body: BodyReader, resource: Resource, due: Instant) -> Self {
        Self {
            body: BodyReader {
                quiet_until: due,
                ..body
            },
            resource,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Change>, Failure> {
        let mut searched = 0;
        loop {
            let buffer = &mut self.body.buffer;
            if let Some(offset) = memchr::memchr(b'\n', &buffer[searched..]) {
                let line = buffer.split_to(searched + offset + 1);
                return self.change(&line).map(Some);
            }
            searched = buffer.len();
            if !self.body.fill().await? {
                return if searched == 0 {
                    Ok(None)
                } else {
                    Err(Failure::Broken("the watch ends mid-event".into()))
                };
            }
        }
    }

    fn change(&self, line: &[u8]) -> Result<Change, Failure> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let line: Line = serde_json::from_slice(line)?;
        let json = line.object.get().as_bytes();
        let identity = identity(json);
        let event = match line.r#type {
            "ADDED" | "MODIFIED" => object(self.resource, json)?.0,
            "DELETED" => object_id(self.resource, &identity).map(Event::Delete),
            "ERROR" => {
                return Err(Failure::Refused {
                    status: serde_json::from_slice(json)?,
                    retry_after: None,
                });
            }
            _ => None,
        };
        Ok(Change {
            event,
            version: identity.resource_version,
        })
    }
}
