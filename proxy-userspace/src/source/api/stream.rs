//! Lists and watches, decoded as their bytes arrive, so that only one object is in memory as JSON.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::time::Instant;
use tracing::warn;

use super::body::{BodyReader, prefix};
use super::failure::{Failure, Status};
use crate::model::{Event, Printable, Resource};
use crate::source::decode::{Decoded, decode, key, object_id};
use crate::source::schema::{Header, Identity};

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

/// Finds an object's version without a second pass over all of it. A server writes it before any
/// label or reference that has the same key.
fn version_of(json: &[u8]) -> Option<u64> {
    const KEY: &[u8] = b"\"resourceVersion\":";
    let rest = &json[memchr::memmem::find(json, KEY)? + KEY.len()..];
    prefix::<String>(rest).ok()?.0.parse().ok()
}

/// What an object became at one version of the server's history.
#[derive(PartialEq)]
pub struct Revision {
    pub version: u64,
    pub event: Event,
}

/// A list that is read for its metadata alone.
#[derive(Deserialize)]
pub struct Summary {
    pub metadata: ListMeta,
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
    /// The item that was written last, of those so far.
    pub newest: Option<Revision>,
}

impl ListReader {
    pub fn new(body: BodyReader, resource: Resource) -> Self {
        Self {
            body,
            resource,
            place: Place::Start,
            saw_items: false,
            newest: None,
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
                    return Ok(Some(ListPart::Item(self.item().await?)));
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

    async fn item(&mut self) -> Result<Option<Event>, Failure> {
        let resource = self.resource;
        let parse = |json: &[u8]| {
            let (event, length) = object(resource, json)?;
            Ok(((event, version_of(&json[..length])), length))
        };
        let (event, version) = self.body.value(parse).await?;
        if version > self.newest.as_ref().map(|newest| newest.version)
            && let Some((version, event)) = version.zip(event.clone())
        {
            self.newest = Some(Revision { version, event });
        }
        Ok(event)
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

impl Change {
    pub fn revision(&self) -> Option<Revision> {
        Some(Revision {
            version: self.version.parse().ok()?,
            event: self.event.clone()?,
        })
    }
}

pub struct WatchReader {
    body: BodyReader,
    resource: Resource,
    pub due: Instant,
}

impl WatchReader {
    /// The server was asked to end the watch at `due`, so silence beyond that means it hangs.
    pub fn new(mut body: BodyReader, resource: Resource, due: Instant) -> Self {
        body.allow_silence_until(due);
        Self {
            body,
            resource,
            due,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Change>, Failure> {
        let line = self.body.line().await?;
        line.map(|line| self.change(&line)).transpose()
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
                let status: Status = serde_json::from_slice(json)?;
                let details = status.details.as_ref();
                let seconds = details.and_then(|details| details.retry_after_seconds);
                return Err(Failure::Refused {
                    retry_after: seconds.map(|seconds| Duration::from_secs(seconds.max(0) as u64)),
                    status,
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
