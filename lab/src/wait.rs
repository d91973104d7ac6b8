//! Waiting on conditions, and doing several slow things at once.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::Result;

/// How long an answer that must come may take. Only a failure waits this long.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// How long to listen before concluding that a packet was dropped. All links are virtual: the
/// kernel answers a SYN before the call that sent it returns.
pub const SILENCE: Duration = Duration::from_millis(300);

/// Retries `attempt` until it succeeds, for a minute at most.
pub fn eventually<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(Duration::from_secs(60), attempt)
}

/// Retries `attempt` until it succeeds, and returns its last error once `limit` has passed.
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() >= limit => {
                return Err(error.context(format!("still failing after {limit:?}")));
            }
            // Quick at first, and cheap when the wait turns out to be long.
            Err(_) => thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)),
            ),
        }
    }
}

/// Runs `job` for each item on a thread of its own. The results keep the items' order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    job: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let job = &job;
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(move || job(item)))
            .collect();
        threads.into_iter().map(join).collect()
    })
}

/// Repeats `job` in the background, `pause` apart, from before `story` starts until after it ends
/// (for ten minutes at most), and returns what each repetition gave.
pub fn meanwhile<T: Send>(
    pause: Duration,
    mut job: impl FnMut() -> T + Send,
    story: impl FnOnce() -> Result<()>,
) -> Result<Vec<T>> {
    let deadline = Instant::now() + Duration::from_secs(600);
    let mut results = vec![job()];
    thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let background = scope.spawn(move || {
            loop {
                let is_last = ended.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
                results.push(job());
                if is_last || Instant::now() > deadline {
                    return results;
                }
            }
        });
        let outcome = story();
        drop(running);
        outcome.map(|()| join(background))
    })
}

pub(crate) fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}
