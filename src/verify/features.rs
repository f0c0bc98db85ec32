//! What might change a reply, and the options that turn each on.

use std::collections::BTreeSet;
use std::fmt;

use crate::engine::{HostTier, Mode, Options, Totals};
use crate::format::PAGE_TOKENS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Batching,
    Graphs,
    Streams,
    DependentLaunch,
    DeviceCache,
    HostCache,
    Preemption,
    Disaggregation,
}

use Feature::*;

/// Features that are on together. With none, a request runs alone, cold, eager and on one stream.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Features(BTreeSet<Feature>);

impl Feature {
    pub(super) const ALL: [Self; 8] = [
        Batching,
        Graphs,
        Streams,
        DependentLaunch,
        DeviceCache,
        HostCache,
        Preemption,
        Disaggregation,
    ];

    fn needs(self) -> Option<Self> {
        match self {
            HostCache => Some(DeviceCache),
            Preemption => Some(Batching),
            _ => None,
        }
    }

    /// Why it is not tried, given the operator's options.
    pub(super) fn excuse(self, options: &Options, on_gpu: bool) -> Option<&'static str> {
        match self {
            Graphs | DependentLaunch if !on_gpu => Some("it needs a GPU"),
            Graphs if !options.cuda_graph => Some("--disable-cuda-graph"),
            Streams if !options.multi_stream => Some("--disable-multi-stream"),
            DependentLaunch if !options.dependent_launch => Some("--disable-dependent-launch"),
            DeviceCache | HostCache if !options.prefix_cache => Some("--disable-radix-cache"),
            Batching | Preemption if options.max_running_requests == Some(1) => {
                Some("--max-running-requests 1")
            }
            _ => None,
        }
    }

    /// What it counts when it is in play, if it may fail to come into play.
    pub(super) fn evidence(self, totals: &Totals) -> Option<(u64, &'static str)> {
        match self {
            DeviceCache => Some((totals.cached_tokens, "tokens cached")),
            HostCache => Some((totals.loaded_tokens, "tokens loaded")),
            Preemption => Some((totals.preemptions, "pre-emptions")),
            Disaggregation => Some((totals.handovers, "hand-overs")),
            Batching | Graphs | Streams | DependentLaunch => None,
        }
    }
}

impl Features {
    /// These, and those that they cannot do without.
    pub fn of(features: impl IntoIterator<Item = Feature>) -> Self {
        Self(features.into_iter().flat_map(|own| own.needs().into_iter().chain([own])).collect())
    }

    /// Without `feature`, and without those that need it.
    pub fn without(&self, feature: Feature) -> Self {
        Self(self.iter().filter(|&own| own != feature && own.needs() != Some(feature)).collect())
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Feature> {
        self.0.iter().copied()
    }

    /// The operator's options with exactly these features, for so many conversations of at most
    /// `pages`. The host tier and pre-emption get a pool that is too small.
    pub fn options(&self, own: &Options, conversations: usize, pages: usize) -> Options {
        let has = |feature| self.0.contains(&feature);
        let running = own.max_running_requests.unwrap_or(conversations).min(conversations);
        let all = conversations * pages;
        let pool = if has(HostCache) || has(Preemption) { pages + all / 10 } else { all };
        let mut options = Options {
            context_length: Some(pages * PAGE_TOKENS),
            max_total_tokens: Some(pool * PAGE_TOKENS),
            max_running_requests: Some(if has(Batching) { running } else { 1 }),
            max_queued_requests: conversations,
            cuda_graph: has(Graphs),
            multi_stream: has(Streams),
            dependent_launch: has(DependentLaunch),
            prefix_cache: has(DeviceCache),
            snapshot_ratio: Some(1.0),
            host_tier: has(HostCache).then_some(HostTier::Ratio(all as f64 / pool as f64)),
            ..own.clone()
        };
        options.disaggregation.mode = if has(Disaggregation) { Mode::Local } else { Mode::Unified };
        options
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Batching => "batching",
            Graphs => "graphs",
            Streams => "streams",
            DependentLaunch => "dependent launch",
            DeviceCache => "device cache",
            HostCache => "host cache",
            Preemption => "pre-emption",
            Disaggregation => "disaggregation",
        })
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.iter().map(|feature| feature.to_string()).collect();
        f.write_str(&if names.is_empty() { "no feature".into() } else { names.join(" + ") })
    }
}
