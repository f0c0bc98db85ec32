//! Carries out steps on a device.

use std::collections::VecDeque;

use bytemuck::{cast_slice, pod_read_unaligned};
use lockstream_graphs::{Buffer, Plan};

use super::batch::{Batch, idle_draw};
use super::blueprint::{Blueprint, Exchange, Ladder, Rung};
use super::{Execute, Limits, Options, STEPS_IN_FLIGHT, Step, Token};
use crate::cache::Cache;
use crate::device::{Device, Program, Staging};
use crate::error::{Error, Result};
use crate::format::{Drawn, Family, Row};

/// A model that is ready to run. It allocates nothing more on its device.
pub struct Runner {
    pub cache: Cache,
    device: Device,
    limits: Limits,
    exchange: Exchange,
    prefill: Ladder<Program>,
    decode: Ladder<Program>,
    /// Lanes that no step is using.
    idle: Vec<Lane>,
    /// Steps that are submitted and not collected, oldest first.
    in_flight: VecDeque<(Batch, Lane)>,
}

/// The host memory that one step in flight is copied through.
struct Lane {
    rows: Staging,
    draws: Staging,
    drawn: Staging,
}

impl Runner {
    /// Allocates the scratch arena, compiles the kernels and captures the graphs.
    pub fn new(
        device: &Device,
        blueprint: Blueprint,
        options: &Options,
        limits: Limits,
    ) -> Result<Self> {
        let arena = device.allocate("scratch", blueprint.scratch_bytes())?;
        let Blueprint { cache, exchange, prefill, decode } = blueprint;
        let captured = if options.cuda_graph { usize::MAX } else { 0 };
        let captured_decode = options.cuda_graph_max_bs.map_or(captured, |most| most.min(captured));
        let lane = |_| {
            Ok(Lane {
                rows: Staging::new(device, exchange.rows.buffer().bytes())?,
                draws: Staging::new(device, exchange.draws.buffer().bytes())?,
                drawn: Staging::new(device, exchange.drawn.buffer().bytes())?,
            })
        };
        Ok(Self {
            prefill: bind(device, prefill, &arena, captured)?,
            decode: bind(device, decode, &arena, captured_decode)?,
            idle: (0..STEPS_IN_FLIGHT).map(lane).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
            device: device.clone(),
            cache,
            limits,
            exchange,
        })
    }

    /// Runs a step to its end without drawing, and gives the logits after each of the listed rows.
    pub fn logits(&mut self, step: &Step, rows: &[usize]) -> Result<Vec<Vec<f32>>> {
        let mut batch = Batch::new(step, &self.limits)?;
        if !self.in_flight.is_empty() || rows.iter().any(|&row| row >= batch.rows.len()) {
            return Err(Error::Engine(format!("no logits for rows {rows:?} of this step now")));
        }
        batch.draws = rows.iter().copied().map(idle_draw).collect();
        self.enqueue(batch)?;
        self.finish_oldest()?;
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let logits = self.exchange.logits.view(0..rows.len()).download(&self.device)?;
        Ok(logits.chunks(self.limits.vocab).map(<[f32]>::to_vec).collect())
    }

    /// The CPU has no queue, so it works when a step is collected. Were it to work on submission,
    /// each token would be reported only after the next step.
    fn is_asynchronous(&self) -> bool {
        self.device.gpu().is_some()
    }

    fn enqueue(&mut self, batch: Batch) -> Result<()> {
        let most = self.rung(&batch)?.draws;
        if batch.draws.len() > most {
            let problem = format!("a step has {} draws; its bucket has {most}", batch.draws.len());
            return Err(Error::Engine(problem));
        }
        let full = || Error::Engine(format!("{STEPS_IN_FLIGHT} steps are already in flight"));
        let mut lane = self.idle.pop().ok_or_else(full)?;
        if self.is_asynchronous() {
            self.launch(&batch, &mut lane)?;
        }
        self.in_flight.push_back((batch, lane));
        Ok(())
    }

    fn rung(&self, batch: &Batch) -> Result<&Rung<Program>> {
        if batch.family == Family::Decode { &self.decode } else { &self.prefill }
            .fit(batch.rows.len())
    }

    fn launch(&self, batch: &Batch, lane: &mut Lane) -> Result<()> {
        let rung = self.rung(batch)?;
        let (mut rows, mut draws) = (batch.rows.clone(), batch.draws.clone());
        rows.resize(rung.rows, Row::PADDING);
        draws.resize(rung.draws, idle_draw(0));
        lane.rows.send(cast_slice(&rows), self.exchange.rows.view(0..rung.rows).buffer_mut())?;
        lane.draws
            .send(cast_slice(&draws), self.exchange.draws.view(0..rung.draws).buffer_mut())?;
        rung.forward.run()?;
        rung.sample.run()?;
        lane.drawn.fetch(self.exchange.drawn.view(0..rung.draws).buffer())
    }

    fn finish_oldest(&mut self) -> Result<Vec<Option<Token>>> {
        let none = || Error::Engine("no step is in flight".into());
        let (batch, mut lane) = self.in_flight.pop_front().ok_or_else(none)?;
        if !self.is_asynchronous() {
            self.launch(&batch, &mut lane)?;
        }
        let results = lane.drawn.wait()?.chunks_exact(size_of::<Drawn>()).map(pod_read_unaligned);
        let tokens = (batch.draws.iter().zip(results))
            .map(|(draw, drawn)| token(&drawn, draw.top_logprobs as usize))
            .collect();
        self.idle.push(lane);
        Ok(tokens)
    }
}

impl Execute for Runner {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.enqueue(Batch::new(step, &self.limits)?)
    }

    fn collect(&mut self) -> Result<Vec<Option<Token>>> {
        self.finish_oldest()
    }
}

/// Readies a family's plans, as graphs up to `captured` rows and for eager runs above.
fn bind(
    device: &Device,
    plans: Ladder<Plan>,
    arena: &Buffer,
    captured: usize,
) -> Result<Ladder<Program>> {
    let rung = |Rung { rows, draws, forward, sample }| {
        let bind = |plan| device.bind(plan, arena, rows <= captured);
        Ok(Rung { rows, draws, forward: bind(forward)?, sample: bind(sample)? })
    };
    let rungs = plans.rungs.into_iter().map(rung).collect::<Result<_>>()?;
    Ok(Ladder { buckets: plans.buckets, rungs })
}

fn token(drawn: &Drawn, alternatives: usize) -> Option<Token> {
    let top = drawn.top_tokens.iter().map(|&id| id as u32).zip(drawn.top_logprobs);
    Some(Token {
        id: drawn.token.try_into().ok()?,
        logprob: drawn.logprob,
        top: top.take(alternatives).collect(),
    })
}
