//! Keeping the rules in place, and catching FORWARD chains that are made later.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

const LEAST_REST: Duration = Duration::from_millis(500);
/// A check rests this many times as long as it took, so it costs a fixed share of a core.
const REST: u32 = 500;
const LONGEST_REST: Duration = Duration::from_secs(10);

/// Its thread ends when this is dropped. The rules stay.
pub struct ForwardKeeper {
    _stop: Sender<()>,
}

impl ForwardKeeper {
    /// The first check is made before this returns.
    pub fn start(masquerade_mark: u32) -> io::Result<Self> {
        let mut last_error = None;
        let mut check = move || {
            let started = Instant::now();
            let result = super::ensure_forward_accept(masquerade_mark);
            if let Ok(true) = result {
                tracing::info!("added the rules that let Services through iptables' FORWARD chain");
            }
            let error = result.err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("{error}");
            }
            last_error = error;
            (started.elapsed() * REST).clamp(LEAST_REST, LONGEST_REST)
        };
        check();
        let (stop, stopped) = mpsc::channel();
        std::thread::Builder::new()
            .name("iptables".into())
            .spawn(move || {
                let mut rest = LEAST_REST;
                while stopped.recv_timeout(rest) == Err(RecvTimeoutError::Timeout) {
                    rest = check();
                }
            })?;
        Ok(Self { _stop: stop })
    }
}
