//! Keeping the rules in place, and catching FORWARD chains that are made later.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use crate::pace::{self, Pace};

const CHECKS: Pace = Pace {
    factor: 500,
    shortest: Duration::from_millis(500),
    longest: Duration::from_secs(10),
};

/// Its thread ends when this is dropped. The rules stay.
pub struct ForwardKeeper {
    _stop: Sender<()>,
}

impl ForwardKeeper {
    /// The first check is made before this returns.
    pub fn start(masquerade_mark: u32) -> io::Result<Self> {
        let mut last_error = None;
        let mut check = move || {
            let (result, cost) = pace::with_cost(|| super::ensure_forward_accept(masquerade_mark));
            if let Ok(true) = result {
                tracing::info!("added the rules that let Services through iptables' FORWARD chain");
            }
            let error = result.err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("{error}");
            }
            last_error = error;
            CHECKS.rest(cost)
        };
        check();
        let (stop, stopped) = mpsc::channel();
        std::thread::Builder::new()
            .name("iptables".into())
            .spawn(move || {
                let mut rest = CHECKS.shortest;
                while stopped.recv_timeout(rest) == Err(RecvTimeoutError::Timeout) {
                    rest = check();
                }
            })?;
        Ok(Self { _stop: stop })
    }
}
