//! `verify` passes a sound engine, and names what a planted fault needs.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use lockstream::internals::verify::{Line, Outcome, Settings, verify};
use lockstream::internals::*;

use super::rig::{Spot, components, model};
use crate::SITE;

fn run(options: Options, soak: Duration) -> Vec<Line> {
    let settings = Settings { conversations: Some(4), turns: 2, seed: 1, soak };
    let (options, mut lines) = (Options { device: SITE.device, ..options }, Vec::new());
    verify(&model(), &options, settings, &|_, _, _| (), &mut |line| lines.push(line)).unwrap();
    lines.iter().for_each(|line| println!("{line:?}"));
    lines
}

fn failures(lines: &[Line]) -> Vec<&str> {
    let failed = lines.iter().filter(|line| line.outcome == Outcome::Failed);
    failed.map(|line| line.check.as_str()).collect()
}

fn line<'a>(lines: &'a [Line], check: &str) -> &'a Line {
    lines.iter().find(|line| line.check == check).unwrap()
}

/// Options under which `fault` is called with the bytes of a page's index keys.
fn with_fault(
    fault: impl Fn(Point, Spot<'_>, std::ops::Range<usize>) + Send + Sync + 'static,
) -> Options {
    let keys = [false, true].map(|fp8| {
        components(fp8).into_iter().find(|(_, own, _)| own.name == "index keys").unwrap().2
    });
    let probe = Probe::new(move |point, areas, area, units| {
        let bytes = keys.iter().find(|keys| keys.end <= areas.layout().page_bytes()).unwrap();
        fault(point, Spot { areas, area, units }, bytes.clone());
    });
    Options { probe: Some(probe), ..Options::default() }
}

pub fn verify_passes_a_sound_engine_and_soaks_it() {
    let lines =
        run(Options { multi_stream: false, ..Options::default() }, Duration::from_millis(1));
    assert_eq!(failures(&lines), [""; 0]);
    assert_eq!(line(&lines, "streams").outcome, Outcome::Skipped);
    for check in ["batching", "device cache", "host cache", "disaggregation"] {
        assert_eq!(line(&lines, check).outcome, Outcome::Passed, "{check}");
    }
    assert!(line(&lines, "soak").detail.contains("8 hand-overs"));
}

/// A mirror on the host that is sized for FP8 keys loses the last half of bf16 keys. This one does so
/// only on a prefill worker, so that no single feature fails.
pub fn verify_narrows_a_wrong_row_size_to_the_features_that_it_needs() {
    let (fp8_page, lending) = (pool_page(true), AtomicBool::new(false));
    let options = with_fault(move |point, spot, keys| match (point, spot.area) {
        // A new engine begins by telling of all its free snapshots.
        (Point::Free, Area::Snapshots) if spot.units.len() == spot.areas.rows(spot.area).rows() => {
            lending.store(false, SeqCst);
        }
        (Point::Lend, _) => lending.store(true, SeqCst),
        (Point::Filled, Area::HostPages) if lending.load(SeqCst) => {
            let lost = spot.areas.layout().page_bytes() - fp8_page;
            spot.change_each(keys.end - lost..keys.end, |bytes| bytes.fill(0));
        }
        _ => {}
    });
    let lines = run(options, Duration::ZERO);
    assert_eq!(failures(&lines)[..2], ["all together", "smallest set that fails"]);
    assert!(
        line(&lines, "all together").difference.as_ref().is_some_and(|own| own.got != own.plain)
    );
    assert_eq!(
        line(&lines, "smallest set that fails").detail,
        "device cache + host cache + disaggregation, with bf16 index keys and not with FP8"
    );
}

fn pool_page(fp8_index_keys: bool) -> usize {
    Options { fp8_index_keys, ..Options::default() }.cache_layout(model().config()).page_bytes()
}

pub fn verify_names_the_place_of_a_stray_write() {
    let options = with_fault(|point, spot, keys| {
        if point == Point::Step && spot.units.len() > 2 {
            Spot { units: &spot.units[..1], ..spot }.invert(keys, 0x80);
        }
    });
    let lines =
        run(Options { prefix_cache: false, multi_stream: false, ..options }, Duration::ZERO);
    assert!(failures(&lines).contains(&"batching"));
    let found = &line(&lines, "all, with the canary").detail;
    assert!(found.contains("layer 1's index keys in the finished page"), "{found}");
}
