//! Time as the maps store it.

stored! { 4,
    /// Milliseconds of `CLOCK_MONOTONIC`. It wraps after 49 days, so only
    /// moments within 24 days of each other compare correctly.
    pub struct Moment {
        pub millis: u32,
    }
}

pub const SECOND: u32 = 1000;

impl Moment {
    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self {
            millis: (nanos / 1_000_000) as u32,
        }
    }

    #[inline(always)]
    pub const fn plus(self, millis: u32) -> Self {
        Self {
            millis: self.millis.wrapping_add(millis),
        }
    }

    /// Milliseconds since `earlier`: zero if another CPU has read a later clock.
    #[inline(always)]
    pub const fn since(self, earlier: Self) -> u32 {
        let elapsed = self.millis.wrapping_sub(earlier.millis);
        if elapsed.cast_signed() < 0 {
            0
        } else {
            elapsed
        }
    }

    /// Whether `deadline` is still ahead, and by no more than `longest`. The
    /// bound keeps an abandoned deadline from coming back when the clock wraps.
    #[inline(always)]
    pub const fn is_before(self, deadline: Self, longest: u32) -> bool {
        deadline.millis.wrapping_sub(self.millis).wrapping_sub(1) < longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moments_compare_across_the_wrap() {
        let early = Moment {
            millis: u32::MAX - 5,
        };
        let late = early.plus(20);
        assert_eq!((late.since(early), early.since(late)), (20, 0));
        assert!(early.is_before(late, 20));
        assert!(
            !early.is_before(late, 19) && !late.is_before(early, 20) && !late.is_before(late, 20)
        );
    }
}
