//! The ways in which a list or a watch fails.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::StatusDetails;
use serde::Deserialize;

use crate::model::Printable;

#[derive(Debug)]
pub enum Failure {
    /// The server answered with an error.
    Refused {
        status: Status,
        retry_after: Option<Duration>,
    },
    /// An answer ended before its time, or made no sense.
    Broken(String),
    /// There was no answer, or nothing more of it for too long.
    Unreachable(String),
}

/// The body of an error from the API server.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: u16,
    pub message: String,
    pub details: Option<Box<StatusDetails>>,
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } => Some(status.code),
            _ => None,
        }
    }

    pub fn of_read(error: &(dyn Error + 'static)) -> Self {
        let timed_out = causes(error)
            .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
            .any(|error| {
                !matches!(
                    error.kind(),
                    std::io::ErrorKind::ConnectionReset | std::io::ErrorKind::UnexpectedEof
                )
            });
        if timed_out {
            Self::Unreachable(root_cause(error))
        } else {
            Self::Broken(root_cause(error))
        }
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The layers above it only say "service error" and "client error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::Broken(format!("invalid JSON: {error}"))
    }
}

impl From<kube::core::request::Error> for Failure {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { status, .. } => {
                write!(f, "status {}: {}", status.code, Printable(&status.message))
            }
            Self::Broken(cause) | Self::Unreachable(cause) => Printable(cause).fmt(f),
        }
    }
}

impl Error for Failure {}
