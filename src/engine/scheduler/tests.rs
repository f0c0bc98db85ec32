use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::engine::mock::{LIMITS, Mock, NON_FINITE_SEED, reply_alone, request};
use crate::engine::{Execute, Sampling};

/// A scheduler on a mock, moved one decision at a time, with a record of all that it did.
struct Rig {
    scheduler: Scheduler,
    mock: Mock,
    steps: Vec<Step>,
    outcomes: Vec<Outcome>,
}

struct Outcome {
    request: Request,
    tokens: Vec<Token>,
    end: Option<Result<Finish>>,
    cancelled: bool,
}

impl Rig {
    fn new(limits: Limits, requests: impl IntoIterator<Item = Request>) -> Self {
        let (scheduler, mock) = (Scheduler::new(limits).unwrap(), Mock::new(limits));
        let mut rig = Self { scheduler, mock, steps: Vec::new(), outcomes: Vec::new() };
        requests.into_iter().for_each(|request| rig.add(request));
        rig
    }

    fn add(&mut self, request: Request) {
        self.scheduler.add(self.outcomes.len() as RequestId, request.clone());
        self.outcomes.push(Outcome { request, tokens: Vec::new(), end: None, cancelled: false });
        self.record_events();
    }

    fn cancel(&mut self, index: usize) {
        self.scheduler.cancel(index as RequestId);
        self.outcomes[index].cancelled = true;
    }

    fn submit(&mut self) -> bool {
        let Some(step) = self.scheduler.plan() else { return false };
        self.mock.submit(&step).unwrap();
        self.steps.push(step);
        true
    }

    fn collect(&mut self) {
        self.scheduler.complete(self.mock.collect().unwrap()).unwrap();
        self.record_events();
    }

    fn record_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            let outcome = &mut self.outcomes[id as usize];
            assert!(outcome.end.is_none() && !outcome.cancelled, "{event:?} follows the end");
            match event {
                Event::Prefilled(_) => {}
                Event::Token(token) => outcome.tokens.push(token),
                Event::Finished(finish) => outcome.end = Some(Ok(finish)),
                Event::Failed(error) => outcome.end = Some(Err(error)),
            }
        }
    }

    /// Runs until idle, then checks every reply and both pools.
    fn finish(mut self) -> Self {
        while !self.scheduler.is_idle() {
            while self.submit() {}
            self.collect();
        }
        let limits = self.scheduler.limits;
        for Outcome { request, tokens, end, cancelled } in &self.outcomes {
            let (due, finish) = reply_alone(request, limits);
            match end {
                Some(end) => assert_eq!((tokens, end.clone().ok()), (&due, finish)),
                None => assert!(*cancelled && due.starts_with(tokens)),
            }
        }
        self.scheduler.audit().unwrap();
        assert_eq!(self.free(), (limits.slots, limits.pages));
        self
    }

    fn free(&self) -> (usize, usize) {
        (self.scheduler.slots.free(), self.scheduler.pages.free())
    }

    /// The steps so far: `P` and the length of each chunk, or `D` and the size of the batch.
    fn history(&self) -> String {
        let describe = |step: &Step| {
            let chunks = step.runs.iter().filter_map(|run| match &run.input {
                Input::Tokens(tokens) => Some(tokens.len().to_string()),
                Input::LastDrawn => None,
            });
            match step.family {
                Family::Prefill => format!("P{}", chunks.collect::<Vec<_>>().join("+")),
                Family::Decode => format!("D{}", step.runs.len()),
            }
        };
        self.steps.iter().map(describe).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn a_long_prompt_takes_turns_with_running_replies() {
    let rig = Rig::new(LIMITS, [request(10, 5), request(200, 2)]).finish();
    assert_eq!(rig.history(), "P10+54 D1 P64 D1 P64 D1 P18 D2");
}

#[test]
fn prompts_share_a_step_up_to_its_draws() {
    let rig = Rig::new(LIMITS, [request(3, 1), request(4, 1), request(5, 1)]).finish();
    assert_eq!(rig.history(), "P3+4 P5");
}

#[test]
fn a_request_that_fits_does_not_overtake_one_that_waits_for_pages() {
    let limits = Limits { pages: 4, prefill_tokens: 1024, ..LIMITS };
    let rig = Rig::new(limits, [request(600, 2), request(300, 1), request(5, 1)]).finish();
    assert_eq!(rig.history(), "P600 D1 P300+5");
}

#[test]
fn the_next_step_is_planned_before_its_input_is_known() {
    let mut rig = Rig::new(LIMITS, [request(3, 9)]);
    while rig.submit() {}
    assert_eq!(rig.history(), "P3 D1");
}

#[test]
fn a_reply_without_a_limit_fills_the_context_and_no_more() {
    let unlimited = Request { max_new_tokens: None, ..request(5, 0) };
    let rig = Rig::new(Limits { context: 8, ..LIMITS }, [unlimited]).finish();
    assert_eq!(rig.history(), "P5 D1 D1");
}

#[test]
fn a_request_for_no_tokens_finishes_without_a_step() {
    let mut rig = Rig::new(LIMITS, [request(5, 0)]);
    assert!(matches!(rig.outcomes[0].end, Some(Ok(Finish::Length))));
    assert!(!rig.submit());
}

#[test]
fn a_stopped_request_keeps_its_memory_until_its_surplus_step_is_collected() {
    let any_id_stops = Request { stop_ids: (0..LIMITS.vocab as u32).collect(), ..request(5, 300) };
    let mut rig = Rig::new(LIMITS, [any_id_stops]);
    while rig.submit() {}
    rig.collect();
    assert!(matches!(rig.outcomes[0].end, Some(Ok(Finish::Stop))));
    assert_eq!(rig.free(), (LIMITS.slots - 1, LIMITS.pages - 2));
    assert_eq!(rig.finish().history(), "P5 D1");
}

#[test]
fn cancelled_requests_get_no_further_step() {
    let mut rig = Rig::new(Limits { slots: 1, ..LIMITS }, [request(200, 9), request(5, 9)]);
    rig.submit();
    rig.cancel(0);
    rig.cancel(1);
    assert_eq!(rig.finish().history(), "P64");
}

#[test]
fn non_finite_logits_fail_their_own_request_only() {
    let sampling = Sampling { seed: NON_FINITE_SEED, ..Sampling::GREEDY };
    let rig = Rig::new(LIMITS, [Request { sampling, ..request(6, 9) }, request(6, 9)]).finish();
    let error = rig.outcomes[0].end.clone().unwrap().unwrap_err();
    assert_eq!(error.to_string(), "the model gave non-finite logits at position 7");
    assert_eq!(rig.outcomes[1].tokens.len(), 9);
}

#[test]
fn a_step_that_gives_too_few_draws_is_an_error() {
    let mut rig = Rig::new(LIMITS, [request(5, 9)]);
    rig.submit();
    let error = rig.scheduler.complete(Vec::new()).unwrap_err();
    assert_eq!(error.to_string(), "a step gave 0 draws, but 1 were planned");
}

#[test]
fn limits_that_could_stall_a_request_are_refused() {
    for (limits, wanted) in [
        (Limits { slots: 0, ..LIMITS }, "`slots` is 0"),
        (Limits { prefill_tokens: 0, ..LIMITS }, "`prefill_tokens` is 0"),
        (Limits { prefill_draws: 0, ..LIMITS }, "`prefill_draws` is 0"),
        (Limits { context: 2049, ..LIMITS }, "needs 9 pages, but the pool has 8"),
    ] {
        let message = Scheduler::new(limits).err().unwrap().to_string();
        assert!(message.contains(wanted), "{message}");
    }
}

#[derive(Debug, Clone)]
enum Action {
    Add(Request),
    Cancel(prop::sample::Index),
    Submit,
    Collect,
}

/// A length from 1 to `most`: often tiny, and often just short of a page boundary or of `most`.
fn length(most: usize) -> impl Strategy<Value = usize> + Clone {
    let near = |edge: usize| edge.saturating_sub(6)..edge + 2;
    prop_oneof![1..8usize, near(PAGE_TOKENS), near(2 * PAGE_TOKENS), near(most), 1..=most]
        .prop_map(move |length| length.clamp(1, most))
}

prop_compose! {
    fn any_limits()(
        longest_prompt in length(3 * PAGE_TOKENS),
        slots in 1..6usize,
        spare_pages in 0..8usize,
        prefill_tokens in length(600),
        prefill_draws in 1..5usize,
    ) -> Limits {
        let context = longest_prompt + 1;
        let pages = context.div_ceil(PAGE_TOKENS) + spare_pages;
        Limits { context, slots, pages, prefill_tokens, prefill_draws, ..LIMITS }
    }
}

prop_compose! {
    fn any_request(limits: Limits)(
        prompt_tokens in length(limits.context - 1),
        first_id in 0..limits.vocab,
        max_new_tokens in prop::option::weighted(0.9, 0..24usize),
        stop_ids in vec(0..limits.vocab as u32, 0..6),
        seed in prop_oneof![5 => any::<u64>(), 1 => Just(NON_FINITE_SEED)],
    ) -> Request {
        Request {
            score_from: None, cache_salt: String::new(), rendezvous: None,
            prompt: (0..limits.vocab as u32).cycle().skip(first_id).take(prompt_tokens).collect(),
            sampling: Sampling { seed, ..Sampling::GREEDY },
            max_new_tokens: max_new_tokens.map(|most| most.min(limits.context - prompt_tokens)),
            stop_ids,
        }
    }
}

fn any_history() -> impl Strategy<Value = (Limits, Vec<Action>)> {
    any_limits().prop_flat_map(|limits| {
        let action = prop_oneof![
            2 => any_request(limits).prop_map(Action::Add),
            1 => any::<prop::sample::Index>().prop_map(Action::Cancel),
            6 => Just(Action::Submit),
            5 => Just(Action::Collect),
        ];
        (Just(limits), vec(action, 0..150))
    })
}

proptest! {
    #[test]
    fn any_history_gives_each_request_the_tokens_it_gets_alone((limits, actions) in any_history()) {
        let mut rig = Rig::new(limits, []);
        for action in actions {
            match action {
                Action::Add(request) => rig.add(request),
                Action::Cancel(index) if !rig.outcomes.is_empty() => {
                    rig.cancel(index.index(rig.outcomes.len()));
                }
                Action::Submit => _ = rig.submit(),
                Action::Collect if rig.scheduler.steps_in_flight() > 0 => rig.collect(),
                Action::Cancel(_) | Action::Collect => {}
            }
            rig.scheduler.audit().unwrap();
        }
        rig.finish();
    }
}
