//! Spacing out repeated work, so that it costs a fixed share of a core at any size.

use std::time::Duration;

use nix::time::ClockId;

/// The rest after each run is `factor` times the run's CPU time, within the two bounds.
pub struct Pace {
    pub factor: u32,
    pub shortest: Duration,
    pub longest: Duration,
}

impl Pace {
    pub fn rest(&self, cost: Duration) -> Duration {
        (cost * self.factor).clamp(self.shortest, self.longest)
    }
}

/// Runs `work`, and returns the CPU time that it took too. Time on the clock would count the wait
/// for a core or a lock, and so put the next run off on a busy node.
pub fn with_cost<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let before = thread_time();
    (work(), thread_time() - before)
}

fn thread_time() -> Duration {
    let time = ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    time.expect("Linux has this clock").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_is_not_a_cost() {
        let wait = Duration::from_millis(200);
        let ((), cost) = with_cost(|| std::thread::sleep(wait));
        assert!(cost < wait, "{cost:?}");
    }

    #[test]
    fn a_rest_follows_the_cost_within_its_bounds() {
        let pace = Pace {
            factor: 50,
            shortest: Duration::from_millis(200),
            longest: Duration::from_secs(10),
        };
        let rests = [1, 20, 1000].map(|ms| pace.rest(Duration::from_millis(ms)).as_millis());
        assert_eq!(rests, [200, 1000, 10_000]);
    }
}
