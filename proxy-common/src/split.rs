//! Dividing a port's new connections between its own backends and those of other Services.
//!
//! Each party is a *branch*, with sets of its own under the same port. Branch 0 is the Service itself.

pub const BRANCHES: usize = 8;
/// Shares are parts of this.
pub const WHOLE: u32 = 10_000;

stored! { 8,
    pub struct Branch {
        pub slots: u32,
        /// It takes the draws below this that no earlier branch has taken.
        pub bound: u32,
    }
}

stored! { 64,
    /// Value of `splits`. Its key is that of the first slot of one of the port's own sets.
    pub struct Split {
        pub branches: [Branch; BRANCHES],
    }
}

impl Split {
    /// `targets` are the other branches, each as its percentage and its number of slots. An empty
    /// one's share goes to the Service itself. If that is empty too, the rest divide it.
    pub fn new(own_slots: u32, targets: impl Iterator<Item = (u8, u32)> + Clone) -> Self {
        let share = |(percent, slots): (u8, u32)| (u32::from(percent) * slots.min(1), slots);
        let targets = targets.map(share);
        let given: u32 = targets.clone().map(|(percent, _)| percent).sum();
        let own = 100_u32.saturating_sub(given) * own_slots.min(1);
        let (mut split, mut so_far) = (Self::default(), 0);
        let shares = core::iter::once((own, own_slots)).chain(targets);
        for (branch, (percent, slots)) in split.branches.iter_mut().zip(shares) {
            so_far += percent;
            let bound = (so_far * WHOLE).checked_div(own + given).unwrap_or(0);
            *branch = Branch { slots, bound };
        }
        split
    }

    /// The branch that takes `draw`, which is below [`WHOLE`].
    #[inline(always)]
    pub fn branch_for(&self, draw: u32) -> u8 {
        (self.branches.iter().position(|branch| draw < branch.bound)).unwrap_or(0) as u8
    }

    /// Each branch's part of [`WHOLE`].
    pub fn shares(&self) -> [u32; BRANCHES] {
        let mut taken = 0;
        self.branches.map(|branch| {
            let share = branch.bound.saturating_sub(taken);
            taken += share;
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_branch_takes_its_share_and_an_empty_one_gives_it_back() {
        for (own, targets, expected) in [
            (3, [(20, 1), (5, 9)], [7500, 2000, 500]),
            (3, [(20, 0), (5, 9)], [9500, 0, 500]),
            (3, [(100, 1), (0, 1)], [0, 10_000, 0]),
            (3, [(100, 0), (0, 1)], [10_000, 0, 0]),
            (0, [(30, 1), (10, 1)], [0, 7500, 2500]),
            (0, [(30, 0), (10, 0)], [0, 0, 0]),
        ] {
            let split = Split::new(own, targets.into_iter());
            assert_eq!(split.shares()[..3], expected);
            for (branch, share) in (1..).zip(&expected[1..]) {
                let drawn = (0..WHOLE).filter(|draw| split.branch_for(*draw) == branch);
                assert_eq!(drawn.count() as u32, *share);
            }
        }
    }
}
