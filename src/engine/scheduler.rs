//! Decides what each step holds. It has no I/O, clock or thread, so a seed replays any history.
//!
//! Requests are admitted in order of arrival, each with the pages for its prompt and its whole
//! reply, so a running request never waits for memory. A step is planned before the one ahead of
//! it has given its tokens. A request that ends early may therefore be named by a step that is
//! still in flight; it keeps its slot and pages until that step is collected.

use std::collections::{BTreeMap, VecDeque};

use super::{Event, Finish, Input, Limits, Request, Run, STEPS_IN_FLIGHT, Step, Token};
use crate::cache::{Lease, Page, Pool, Slot};
use crate::error::{Error, Result};
use crate::format::{Family, PAGE_TOKENS};

/// Names a request. A later arrival has a higher number.
pub(super) type RequestId = u64;

pub(super) struct Scheduler {
    limits: Limits,
    slots: Pool<Slot>,
    pages: Pool<Page>,
    waiting: BTreeMap<RequestId, Request>,
    running: BTreeMap<RequestId, Sequence>,
    /// For each step that is not yet collected, oldest first, whose runs it holds.
    in_flight: VecDeque<Vec<Member>>,
    last_family: Family,
    events: Vec<(RequestId, Event)>,
}

/// An admitted request.
struct Sequence {
    request: Request,
    slot: Lease<Slot>,
    pages: Lease<Page>,
    reply_limit: usize,
    /// Positions that steps have been planned for.
    planned: usize,
    /// Tokens that have been reported.
    replied: usize,
    steps_in_flight: usize,
    /// Finished, failed or cancelled: nothing more is planned or reported.
    ended: bool,
}

struct Member {
    id: RequestId,
    draws: bool,
}

impl Scheduler {
    /// Refuses limits under which a valid request could wait for ever.
    pub fn new(limits: Limits) -> Result<Self> {
        let Limits { context, slots, pages, prefill_tokens, prefill_draws, .. } = limits;
        let count = |name: &str, value: usize| {
            u32::try_from(value).ok().filter(|&value| value > 0).ok_or_else(|| {
                Error::Options(format!("`{name}` is {value}, but must be from 1 to {}", u32::MAX))
            })
        };
        count("prefill_tokens", prefill_tokens)?;
        count("prefill_draws", prefill_draws)?;
        if pages < context.div_ceil(PAGE_TOKENS) {
            return Err(Error::Options(format!(
                "a context of {context} tokens needs {} pages, but the pool has {pages}",
                context.div_ceil(PAGE_TOKENS)
            )));
        }
        Ok(Self {
            limits,
            slots: Pool::new(count("slots", slots)?),
            pages: Pool::new(count("pages", pages)?),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            in_flight: VecDeque::new(),
            last_family: Family::Decode,
            events: Vec::new(),
        })
    }

    /// Queues a request that has passed validation against the same limits.
    pub fn add(&mut self, id: RequestId, request: Request) {
        if request.max_new_tokens == Some(0) {
            self.events.push((id, Event::Finished(Finish::Length)));
        } else {
            self.waiting.insert(id, request);
        }
    }

    /// Ends a request without an event. One that has already ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.remove(&id);
        if let Some(sequence) = self.running.get_mut(&id) {
            sequence.ended = true;
            self.release_if_done(id);
        }
    }

    /// The next step to submit, or `None` if there is no work or no room for another in flight.
    pub fn plan(&mut self) -> Option<Step> {
        if self.in_flight.len() == STEPS_IN_FLIGHT {
            return None;
        }
        self.admit();
        // Taking turns keeps a long prompt from stalling replies, and the other way round.
        let turns = match self.last_family {
            Family::Prefill => [Family::Decode, Family::Prefill],
            Family::Decode => [Family::Prefill, Family::Decode],
        };
        turns.into_iter().find_map(|family| self.plan_family(family))
    }

    /// Takes the draws of the oldest step in flight.
    pub fn complete(&mut self, draws: Vec<Option<Token>>) -> Result<()> {
        let members = self.in_flight.pop_front().expect("a step is in flight");
        let expected = members.iter().filter(|member| member.draws).count();
        if draws.len() != expected {
            return Err(Error::Engine(format!(
                "a step gave {} draws, but {expected} were planned",
                draws.len()
            )));
        }
        for (member, draw) in members.iter().filter(|member| member.draws).zip(draws) {
            let sequence = self.running.get_mut(&member.id).expect("a step keeps its requests");
            sequence.accept(draw, |event| self.events.push((member.id, event)));
        }
        for Member { id, .. } in members {
            self.running.get_mut(&id).expect("a step keeps its requests").steps_in_flight -= 1;
            self.release_if_done(id);
        }
        Ok(())
    }

    /// What has happened to requests since the last call, in order.
    pub fn take_events(&mut self) -> Vec<(RequestId, Event)> {
        std::mem::take(&mut self.events)
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Checks that every slot and page is either free or held by one running request.
    pub fn audit(&self) -> Result<()> {
        self.slots.audit(self.running.values().map(|sequence| &sequence.slot))?;
        self.pages.audit(self.running.values().map(|sequence| &sequence.pages))
    }

    /// Stops at the first request that does not fit, so that small ones cannot starve it.
    fn admit(&mut self) {
        while self.slots.free() > 0
            && let Some(first) = self.waiting.first_entry()
        {
            let prompt = first.get().prompt.len();
            let reply_limit = first.get().max_new_tokens.unwrap_or(self.limits.context - prompt);
            let Some(pages) = self.pages.lease((prompt + reply_limit).div_ceil(PAGE_TOKENS)) else {
                return;
            };
            let (id, request) = first.remove_entry();
            let sequence = Sequence {
                request,
                slot: self.slots.lease(1).expect("a slot is free"),
                pages,
                reply_limit,
                planned: 0,
                replied: 0,
                steps_in_flight: 0,
                ended: false,
            };
            self.running.insert(id, sequence);
        }
    }

    fn plan_family(&mut self, family: Family) -> Option<Step> {
        let (mut tokens_left, mut draws_left) = match family {
            Family::Prefill => (self.limits.prefill_tokens, self.limits.prefill_draws),
            Family::Decode => (self.limits.slots, self.limits.slots),
        };
        let (mut runs, mut members) = (Vec::new(), Vec::new());
        for (&id, sequence) in &mut self.running {
            if sequence.next_family() != Some(family) {
                continue;
            }
            if tokens_left == 0 || draws_left == 0 {
                break;
            }
            let run = sequence.advance(tokens_left);
            let draws = run.draw.is_some();
            tokens_left -= sequence.planned - run.start;
            draws_left -= usize::from(draws);
            members.push(Member { id, draws });
            runs.push(run);
        }
        if runs.is_empty() {
            return None;
        }
        self.in_flight.push_back(members);
        self.last_family = family;
        Some(Step { family, runs })
    }

    fn release_if_done(&mut self, id: RequestId) {
        let sequence = &self.running[&id];
        if sequence.ended
            && sequence.steps_in_flight == 0
            && let Some(Sequence { slot, pages, .. }) = self.running.remove(&id)
        {
            self.slots.release(slot);
            self.pages.release(pages);
        }
    }
}

impl Sequence {
    /// The kind of step that this request needs next, if any.
    fn next_family(&self) -> Option<Family> {
        let prompt = self.request.prompt.len();
        // The reply's last token is drawn but never fed back.
        if self.ended || self.planned == prompt + self.reply_limit - 1 {
            None
        } else if self.planned < prompt {
            Some(Family::Prefill)
        } else {
            Some(Family::Decode)
        }
    }

    /// Plans the next `most_tokens` of the prompt or, after the prompt, the latest draw.
    fn advance(&mut self, most_tokens: usize) -> Run {
        let prompt = &self.request.prompt;
        let start = self.planned;
        let (input, end) = if start < prompt.len() {
            let end = prompt.len().min(start + most_tokens);
            (Input::Tokens(prompt[start..end].to_vec()), end)
        } else {
            (Input::LastDrawn, start + 1)
        };
        self.planned = end;
        self.steps_in_flight += 1;
        Run {
            slot: self.slot.units()[0],
            start,
            input,
            pages: self.pages.units()[start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)].to_vec(),
            draw: (end >= prompt.len()).then_some(self.request.sampling),
        }
    }

    /// Reports a draw, and the end of the reply if this is it.
    fn accept(&mut self, draw: Option<Token>, mut report: impl FnMut(Event)) {
        if self.ended {
            return;
        }
        let Some(token) = draw else {
            self.ended = true;
            return report(Event::Failed(Error::Engine(format!(
                "the model gave non-finite logits at position {}",
                self.request.prompt.len() + self.replied - 1
            ))));
        };
        self.replied += 1;
        let finish = if self.request.stop_ids.contains(&token.id) {
            Some(Finish::Stop)
        } else {
            (self.replied == self.reply_limit).then_some(Finish::Length)
        };
        report(Event::Token(token));
        if let Some(finish) = finish {
            self.ended = true;
            report(Event::Finished(finish));
        }
    }
}

#[cfg(test)]
mod tests;
