//! The body of an answer, read as its bytes arrive.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use flate2::write::GzDecoder;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, timeout_at};

use super::failure::Failure;
use crate::metrics::Metrics;

/// etcd stores no object above 1.5 MiB by default, which is a few times that as JSON.
const MAX_OBJECT_BYTES: usize = 32 << 20;

pub struct BodyReader {
    body: Body,
    gzip: Option<Box<GzDecoder<Vec<u8>>>>,
    /// Received, and not yet in the buffer.
    received: Bytes,
    buffer: BytesMut,
    patience: Duration,
    /// Silence before this time is normal.
    quiet_until: Instant,
    metrics: Arc<Metrics>,
}

impl BodyReader {
    pub fn new(body: Body, is_gzip: bool, patience: Duration, metrics: Arc<Metrics>) -> Self {
        Self {
            body,
            gzip: is_gzip.then(|| Box::new(GzDecoder::new(Vec::new()))),
            received: Bytes::new(),
            buffer: BytesMut::new(),
            patience,
            quiet_until: Instant::now(),
            metrics,
        }
    }

    pub fn allow_silence_until(&mut self, time: Instant) {
        self.quiet_until = time;
    }

    /// For a small answer.
    pub async fn whole<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        while self.fill().await? {}
        Ok(serde_json::from_slice(&self.buffer)?)
    }

    /// `None` at the end of the body.
    pub async fn line(&mut self) -> Result<Option<BytesMut>, Failure> {
        let mut searched = 0;
        loop {
            if let Some(offset) = memchr::memchr(b'\n', &self.buffer[searched..]) {
                return Ok(Some(self.buffer.split_to(searched + offset + 1)));
            }
            searched = self.buffer.len();
            if !self.fill().await? {
                return if searched == 0 {
                    Ok(None)
                } else {
                    Err(Failure::Broken("the watch ends mid-event".into()))
                };
            }
        }
    }

    /// Adds to the buffer. False at the end of the body.
    pub async fn fill(&mut self) -> Result<bool, Failure> {
        if self.buffer.len() > MAX_OBJECT_BYTES {
            return Err(Failure::Broken(format!(
                "an object is larger than {} MiB",
                MAX_OBJECT_BYTES >> 20
            )));
        }
        if self.received.is_empty() && !self.receive().await? {
            if let Some(mut gzip) = self.gzip.take() {
                gzip.try_finish().map_err(invalid_gzip)?;
            }
            return Ok(false);
        }
        match &mut self.gzip {
            // One write inflates a few tens of kilobytes, however well the answer has compressed.
            Some(gzip) if !self.received.is_empty() => {
                let taken = gzip.write(&self.received).map_err(invalid_gzip)?;
                if taken == 0 {
                    return Err(invalid_gzip("there is more after its end"));
                }
                self.received.advance(taken);
                gzip.flush().map_err(invalid_gzip)?;
                self.buffer.extend_from_slice(gzip.get_ref());
                gzip.get_mut().clear();
            }
            _ => (self.buffer).extend_from_slice(&std::mem::take(&mut self.received)),
        }
        Ok(true)
    }

    /// False at the end of the body.
    async fn receive(&mut self) -> Result<bool, Failure> {
        let deadline = self.quiet_until.max(Instant::now()) + self.patience;
        let frame = timeout_at(deadline, self.body.frame()).await;
        let frame = frame.map_err(|_| Failure::Unreachable("the server has gone silent".into()))?;
        let frame = frame
            .transpose()
            .map_err(|error| Failure::of_read(&error))?;
        self.metrics.api.contact();
        let Some(frame) = frame else { return Ok(false) };
        self.received = frame.into_data().unwrap_or_default();
        Ok(true)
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
    pub async fn take(&mut self, token: u8) -> Result<bool, Failure> {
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

    pub async fn expect(&mut self, token: u8) -> Result<(), Failure> {
        let found = self.take(token).await?;
        found
            .then_some(())
            .ok_or_else(|| Failure::Broken("the answer is not a JSON list".into()))
    }

    /// Takes one JSON value with `parse`, which also returns its length.
    pub async fn value<T>(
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

fn invalid_gzip(cause: impl std::fmt::Display) -> Failure {
    Failure::Broken(format!("invalid gzip: {cause}"))
}

/// The JSON value at the start of `json`, and its length.
pub fn prefix<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<(T, usize)> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let value = T::deserialize(&mut deserializer)?;
    Ok((value, deserializer.into_iter::<IgnoredAny>().byte_offset()))
}
