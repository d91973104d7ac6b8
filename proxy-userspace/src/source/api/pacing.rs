//! When requests may be sent, so that neither one agent nor all of them flood the API server.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::config::RateLimit;

/// Ten agents list each second, until the window is at its longest.
const WINDOW_PER_NODE: Duration = Duration::from_millis(100);
/// The mean time between kube-proxy's tries, once it has backed off as far as it goes.
const LONGEST_WINDOW: Duration = Duration::from_secs(45);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// In a small cluster. It adds to the time for which a recovered cluster's changes go unseen.
const LOWEST_CEILING: Duration = Duration::from_secs(2);
/// The API server asks for about half of this at most. A wrong header must not stop us for hours.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// A token bucket.
pub struct RateLimiter {
    interval: Duration,
    /// How long the bucket takes to fill, from when it has one token.
    refill: Duration,
    full_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(limit: RateLimit) -> Self {
        // A negative rate means no limit.
        let interval = Duration::try_from_secs_f64(limit.qps.recip()).unwrap_or_default();
        Self {
            interval,
            refill: interval * limit.burst.saturating_sub(1),
            full_at: Mutex::new(Instant::now()),
        }
    }

    pub async fn acquire(&self) {
        let wait = self.reserve(Instant::now());
        if !wait.is_zero() {
            sleep(wait).await;
        }
    }

    /// Takes the next token, and says how long until it is there.
    fn reserve(&self, now: Instant) -> Duration {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        let missing = full_at.saturating_duration_since(now);
        *full_at = now + missing + self.interval;
        missing.saturating_sub(self.refill)
    }
}

/// How far the agents of a cluster spread out what an outage makes them all do. The more nodes
/// there are, the wider the window, so that a small cluster still recovers at once.
pub struct Spread {
    nodes: AtomicU32,
    /// Our place in the window, from 0 to 1. Services and slices share it, to arrive together.
    place: f64,
}

impl Spread {
    pub fn new(place: f64) -> Self {
        Self {
            nodes: AtomicU32::new(0),
            place,
        }
    }

    pub fn set_nodes(&self, count: u32) {
        self.nodes.store(count, Relaxed);
    }

    /// Zero until they have been counted.
    pub fn nodes(&self) -> u32 {
        self.nodes.load(Relaxed)
    }

    /// How long to wait before listing a large resource again.
    pub fn list_delay(&self) -> Duration {
        self.window().mul_f64(self.place)
    }

    /// The longest wait between two tries.
    pub fn backoff_ceiling(&self) -> Duration {
        (self.window() / 3).max(LOWEST_CEILING)
    }

    fn window(&self) -> Duration {
        (WINDOW_PER_NODE * self.nodes.load(Relaxed)).min(LONGEST_WINDOW)
    }
}

/// Waits that double from one failure to the next. The first is zero.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn next(&mut self, ceiling: Duration) -> Duration {
        let wait = jittered(self.0);
        self.0 = (self.0 * 2).clamp(FIRST_BACKOFF, ceiling);
        wait
    }

    /// Whether there have been too many failures in a row to be routine.
    pub fn is_long(&self) -> bool {
        self.0 >= LOWEST_CEILING
    }
}

/// From half of `time` to all of it.
pub fn jittered(time: Duration) -> Duration {
    time.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// No less than was asked for. Agents that were refused together don't come back together.
pub fn retry_after(asked: Duration) -> Duration {
    asked
        .min(MAX_RETRY_AFTER)
        .mul_f64(1.0 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_goes_at_once_and_the_rest_at_the_rate() {
        for (qps, burst, expected) in [
            (5.0, 3, [0, 0, 0, 200, 400]),
            (0.5, 1, [0, 2000, 4000, 6000, 8000]),
            (-1.0, 1, [0; 5]),
        ] {
            let limiter = RateLimiter::new(RateLimit { qps, burst });
            // A long rest fills the bucket, and no more than that.
            for now in [0, 100].map(|seconds| Instant::now() + Duration::from_secs(seconds)) {
                let waits = expected.map(|_| limiter.reserve(now).as_millis());
                assert_eq!(waits, expected, "at {qps}");
            }
        }
    }

    #[test]
    fn the_window_and_the_backoff_grow_with_the_cluster() {
        fastrand::seed(1);
        for (nodes, window, ceiling) in [(0, 0, 2), (30, 3, 2), (300, 30, 10), (5000, 45, 15)] {
            let spread = Spread::new(0.5);
            spread.set_nodes(nodes);
            assert_eq!(spread.list_delay(), Duration::from_secs(window) / 2);

            let (mut backoff, ceiling) = (Backoff::default(), Duration::from_secs(ceiling));
            let waits = Vec::from_iter((0..200).map(|_| backoff.next(spread.backoff_ceiling())));
            let (least, most) = (waits[10..].iter().min(), waits.iter().max());
            assert_eq!(waits[0], Duration::ZERO);
            assert!((ceiling / 2..ceiling * 6 / 10).contains(least.unwrap()));
            assert!((ceiling * 9 / 10..=ceiling).contains(most.unwrap()));
        }
    }

    #[test]
    fn retry_after_is_never_cut_short_within_its_limit() {
        fastrand::seed(1);
        for (asked, least) in [(1, 1), (32, 32), (u64::MAX, 60)] {
            let least = Duration::from_secs(least);
            for _ in 0..100 {
                assert!((least..least * 3 / 2).contains(&retry_after(Duration::from_secs(asked))));
            }
        }
    }
}
