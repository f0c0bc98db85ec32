//! A count among trials, with Wilson's 95% interval for its share.

use std::fmt;

use serde::Serialize;

/// The normal distribution's 97.5th percentile.
const Z: f64 = 1.959_963_984_540_054;

#[derive(Serialize)]
pub struct Rate {
    pub count: usize,
    pub of: usize,
    interval: [f64; 2],
}

impl FromIterator<bool> for Rate {
    fn from_iter<I: IntoIterator<Item = bool>>(trials: I) -> Self {
        let (count, of) =
            trials.into_iter().fold((0, 0), |(count, of), hit| (count + usize::from(hit), of + 1));
        Self { count, of, interval: [lower_end(count, of), 1.0 - lower_end(of - count, of)] }
    }
}

fn lower_end(count: usize, of: usize) -> f64 {
    if count == 0 {
        return 0.0;
    }
    let (count, of) = (count as f64, of as f64);
    let spread = Z * (count * (of - count) / of + Z * Z / 4.0).sqrt();
    (count + Z * Z / 2.0 - spread) / (of + Z * Z)
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [low, high] = self.interval.map(|end| 100.0 * end);
        f.pad(&format!("{} of {} ({low:.1} to {high:.1}%)", self.count, self.of))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_wilsons() {
        // The roots in p of (count / of - p)^2 = Z^2 p (1 - p) / of.
        for (count, of, interval) in [
            (81, 263, "25.5 to 36.6"),
            (0, 20, "0.0 to 16.1"),
            (1, 29, "0.6 to 17.2"),
            (29, 29, "88.3 to 100.0"),
            (0, 0, "0.0 to 100.0"),
        ] {
            let rate: Rate = (0..of).map(|trial| trial < count).collect();
            assert_eq!(rate.to_string(), format!("{count} of {of} ({interval}%)"));
        }
    }
}
