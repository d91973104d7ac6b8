//! Summaries of samples.

/// The sample with `fraction` of them at or below it, by nearest rank. NaN if there are none.
pub fn quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (fraction * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.max(1) - 1).copied().unwrap_or(f64::NAN)
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// Samples taken in rounds. Series that are compared took each round at nearly the same time.
#[derive(Clone, Default)]
pub struct Series(pub Vec<Vec<f64>>);

impl Series {
    /// A round for each sample.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        Self(samples.into_iter().map(|sample| vec![sample]).collect())
    }

    pub fn samples(&self) -> Vec<f64> {
        self.0.concat()
    }

    pub fn median(&self) -> f64 {
        median(&self.samples())
    }

    /// Each round's median over the same round's in `base`, which cancels the machine's drift.
    pub fn ratios(&self, base: &Self) -> Vec<f64> {
        let rounds = self.0.iter().zip(&base.0);
        rounds
            .map(|(own, base)| median(own) / median(base))
            .collect()
    }

    pub fn ratio(&self, base: &Self) -> f64 {
        median(&self.ratios(base))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_go_by_nearest_rank() {
        let samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        let found = [0.0, 0.5, 0.99, 1.0].map(|fraction| quantile(&samples, fraction));
        assert_eq!(found, [1.0, 100.0, 198.0, 200.0]);
        assert!(median(&[]).is_nan());
    }

    #[test]
    fn a_ratio_ignores_drift_and_one_disturbed_round() {
        let base = Series::of([10.0, 40.0, 20.0]);
        assert_eq!(Series::of([15.0, 60.0, 900.0]).ratio(&base), 1.5);
    }
}
