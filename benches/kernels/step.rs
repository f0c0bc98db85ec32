//! Whole steps of what one rank of four holds, on random weights, from the rows' upload to the
//! drawn tokens' download. There is no all-reduce.

use std::time::Duration;

use lockstream::internals::*;

use crate::common::session::{Session, limits};
use crate::timing::{Bench, Card, Work};

const PROMPT: usize = 8192;
const SLOTS: usize = 64;

pub fn run(bench: &mut Bench) {
    let mut rank = None;
    for batch in [1, 8, SLOTS] {
        let mut steps = 0;
        bench.measure(&format!("step_decode/tp4/b{batch}"), Work::Tokens(batch), |card| {
            let session = rank.get_or_insert_with(|| after_prompts(card));
            // Positions go round one page, so that steps complete entries as often as in a reply.
            let run = |slot| run_of(card, session, slot, PROMPT + steps % PAGE_TOKENS, 1);
            let step = Step { family: Family::Decode, runs: (0..batch).map(run).collect() };
            steps += 1;
            time(card, session, &step)
        });
    }
    bench.measure(&format!("step_prefill/tp4/t{PROMPT}"), Work::Tokens(PROMPT), |card| {
        prefill(card, rank.get_or_insert_with(|| after_prompts(card)))
    });
}

/// A run of random tokens. They differ from slot to slot, and so spread evenly over the experts.
fn run_of(card: &Card, session: &Session, slot: usize, start: usize, length: usize) -> Run {
    let tokens = (0..length).map(|_| card.on.below(session.limits.vocab) as u32).collect();
    session.run(slot, start, Input::Tokens(tokens), Some(Sampling::GREEDY))
}

fn time(card: &Card, session: &mut Session, step: &Step) -> Duration {
    let time = card.time(20, || session.runner.submit(step));
    assert!(session.runner.collect().unwrap().iter().all(Option::is_some), "logits must be finite");
    time
}

fn prefill(card: &Card, session: &mut Session) -> Duration {
    let runs = vec![run_of(card, session, 0, 0, PROMPT)];
    time(card, session, &Step { family: Family::Prefill, runs })
}

/// The model, with its own copy of one prompt's state in every slot.
fn after_prompts(card: &Card) -> Session {
    let (device, checkpoint) =
        (&card.on.device, Checkpoint::open_dummy("configs/flash-quarter".as_ref()).unwrap());
    let sizes = Limits {
        prefill_draws: 16,
        ..limits(checkpoint.config(), SLOTS, PROMPT + PAGE_TOKENS, PROMPT)
    };
    let mut session = Session::new(device, &checkpoint, &Options::default(), sizes);
    prefill(card, &mut session);

    let cache = &session.runner.cache;
    let spread = |pool: &Matrix<u8>, unit_of: &dyn Fn(usize) -> usize| {
        let unit = |slot| pool.view(unit_of(slot)..unit_of(slot) + 1);
        let state = unit(0).download(device).unwrap();
        (1..SLOTS).for_each(|slot| device.write(unit(slot).buffer_mut(), &state).unwrap());
    };
    spread(&cache.slots, &|slot| slot);
    let width = cache.page_table.cols();
    (0..width).for_each(|index| spread(&cache.pages, &|slot| session.page(slot, index)));
    let table: Vec<i32> =
        (0..SLOTS * width).map(|i| session.page(i / width, i % width) as i32).collect();
    device
        .write(session.runner.cache.page_table.buffer_mut(), bytemuck::cast_slice(&table))
        .unwrap();
    session
}
