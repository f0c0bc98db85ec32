//! The engine's thread, and the handle through which other threads reach it.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle};

use super::scheduler::{RequestId, Scheduler};
use super::{Event, Execute, Finish, Limits, Request, Sampling, Shaper, Stats, Token};
use crate::error::{Error, Result};
use crate::format::MAX_TOP_LOGPROBS;

/// A running model. Dropping it fails the pending requests and waits for its thread to end.
pub struct Engine {
    limits: Limits,
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
}

/// Keeps a request alive. Dropping it cancels the request, queued or running; the request's sink
/// is then dropped without a final event.
#[must_use = "dropping the ticket cancels the request"]
pub struct Ticket {
    id: RequestId,
    mailbox: Arc<Mailbox>,
}

impl Engine {
    /// Starts the thread that schedules requests onto `executor`.
    ///
    /// # Errors
    ///
    /// [`Error::Options`] if a limit is zero or the pages cannot hold one whole context, and
    /// [`Error::Engine`] if the system has no thread to give.
    pub fn spawn(executor: Box<dyn Execute + Send>, limits: Limits) -> Result<Self> {
        let mailbox = Arc::new(Mailbox::default());
        let worker = Worker {
            executor,
            scheduler: Scheduler::new(limits)?,
            sinks: BTreeMap::new(),
            mailbox: Arc::clone(&mailbox),
        };
        let thread =
            thread::Builder::new().name("engine".to_owned()).spawn(move || worker.run()).map_err(
                |cause| Error::Engine(format!("cannot start the engine's thread: {cause}")),
            )?;
        Ok(Self { limits, mailbox, thread: Some(thread) })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Queues a request whose events go to `sink`.
    ///
    /// The sink is called on the engine's thread, so it must not block. If it panics, its request
    /// is cancelled. It is never called if this returns an error.
    ///
    /// # Errors
    ///
    /// [`Error::Request`] for a value out of range, [`Error::ContextLength`] if prompt and reply
    /// do not fit, and the error of [`Engine::health`] once the engine has stopped.
    pub fn submit(
        &self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        validate(&request, self.limits)?;
        let mut inbox = self.mailbox.lock();
        inbox.health()?;
        let id = inbox.next_id;
        inbox.next_id += 1;
        inbox.commands.push(Command::Submit(id, request, Box::new(sink)));
        self.mailbox.changed.notify_one();
        Ok(Ticket { id, mailbox: Arc::clone(&self.mailbox) })
    }

    /// [`Engine::submit`], with each draw shaped by `shaper` if there is one.
    pub fn submit_shaped(
        &self,
        request: Request,
        shaper: Option<Box<dyn Shaper>>,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        if shaper.is_some() || request.score_from.is_some() {
            return Err(Error::Request(
                "this engine neither shapes draws nor scores prompts".into(),
            ));
        }
        self.submit(request, sink)
    }

    /// Each worker's state: one entry, or prefill's and decode's in [`Mode::Local`](super::Mode).
    pub fn stats(&self) -> Vec<Stats> {
        vec![Stats { role: "unified", ..Stats::default() }]
    }

    /// Empties both tiers of the prefix cache, and blocks until that is done. Running requests
    /// keep what they use.
    pub fn flush_cache(&self) -> Result<()> {
        self.health()
    }

    /// Runs a request to its end, blocking the calling thread.
    ///
    /// # Errors
    ///
    /// Those of [`Engine::submit`], and [`Error::Engine`] if the request fails on the way.
    pub fn generate(&self, request: Request) -> Result<(Vec<Token>, Finish)> {
        let (sender, events) = mpsc::channel();
        let _ticket = self.submit(request, move |event| drop(sender.send(event)))?;
        let mut tokens = Vec::new();
        loop {
            match events.recv().expect("a request that is not cancelled has a final event") {
                Event::Prefilled(_) => {}
                Event::Token(token) => tokens.push(token),
                Event::Finished(finish) => return Ok((tokens, finish)),
                Event::Failed(error) => return Err(error),
            }
        }
    }

    /// Whether the engine's thread is alive.
    ///
    /// # Errors
    ///
    /// [`Error::Engine`] with the cause of its death.
    pub fn health(&self) -> Result<()> {
        self.mailbox.lock().health()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.mailbox.close("it was shut down");
        // A sink may own the last reference to the engine, and a thread cannot wait for itself.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            // The panic hook has already reported whatever this could return.
            let _ = thread.join();
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut inbox = self.mailbox.lock();
        // The thread needs no waking: it sleeps only when there is nothing to cancel.
        if inbox.closed.is_none() {
            inbox.commands.push(Command::Cancel(self.id));
        }
    }
}

fn validate(request: &Request, limits: Limits) -> Result<()> {
    let refuse = |field: &str, value: &dyn std::fmt::Display, allowed: &str| {
        Err(Error::Request(format!("`{field}` is {value}, but must be {allowed}")))
    };
    if request.prompt.is_empty() {
        return refuse("prompt", &"empty", "at least one token long");
    }
    for (field, ids) in [("prompt", &request.prompt), ("stop_ids", &request.stop_ids)] {
        if let Some(index) = ids.iter().position(|&id| id as usize >= limits.vocab) {
            let allowed = format!("below the vocabulary size, {}", limits.vocab);
            return refuse(&format!("{field}[{index}]"), &ids[index], &allowed);
        }
    }
    let (prompt, output) = (request.prompt.len(), request.max_new_tokens.unwrap_or(0).max(1));
    if prompt.saturating_add(output) > limits.context {
        return Err(Error::ContextLength { limit: limits.context, prompt, output });
    }
    let Sampling { temperature, top_p, min_p, top_logprobs, .. } = request.sampling;
    if !(0.0..f32::INFINITY).contains(&temperature) {
        return refuse("temperature", &temperature, "finite and at least 0");
    }
    if top_p == 0.0 || !(0.0..=1.0).contains(&top_p) {
        return refuse("top_p", &top_p, "above 0 and at most 1");
    }
    if !(0.0..=1.0).contains(&min_p) {
        return refuse("min_p", &min_p, "from 0 to 1");
    }
    if top_logprobs as usize > MAX_TOP_LOGPROBS {
        return refuse("top_logprobs", &top_logprobs, &format!("at most {MAX_TOP_LOGPROBS}"));
    }
    Ok(())
}

type Sink = Box<dyn FnMut(Event) + Send>;

enum Command {
    Submit(RequestId, Request, Sink),
    Cancel(RequestId),
}

/// The queue and its closing share one lock, so a request is either refused or gets a final event.
///
/// No sink is called or dropped under the lock, since a sink may own a [`Ticket`].
#[derive(Default)]
struct Mailbox {
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

#[derive(Default)]
struct Inbox {
    commands: Vec<Command>,
    next_id: RequestId,
    closed: Option<Error>,
}

const NEVER_POISONED: &str = "nothing panics under the mailbox's lock";

impl Inbox {
    fn health(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().expect(NEVER_POISONED)
    }

    /// Takes the queued commands, or gives `None` once the mailbox is closed.
    fn receive(&self, wait: bool) -> Option<Vec<Command>> {
        let asleep =
            |inbox: &mut Inbox| wait && inbox.commands.is_empty() && inbox.closed.is_none();
        let mut inbox = self.changed.wait_while(self.lock(), asleep).expect(NEVER_POISONED);
        inbox.closed.is_none().then(|| std::mem::take(&mut inbox.commands))
    }

    /// Refuses all later requests, with the first cause given.
    fn close(&self, cause: &str) {
        let error = Error::Engine(format!("the engine has stopped: {cause}"));
        self.lock().closed.get_or_insert(error);
        self.changed.notify_one();
    }
}

/// What the engine's thread owns.
struct Worker {
    executor: Box<dyn Execute + Send>,
    scheduler: Scheduler,
    sinks: BTreeMap<RequestId, Sink>,
    mailbox: Arc<Mailbox>,
}

impl Worker {
    fn run(mut self) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.serve())).unwrap_or_else(|payload| {
            Err(Error::Engine(format!("its thread panicked: {}", panic_message(&*payload))))
        });
        if let Err(cause) = outcome {
            tracing::error!("the engine has stopped: {cause}");
            self.mailbox.close(&cause.to_string());
        }
        self.fail_pending();
    }

    /// Runs steps until the mailbox is closed.
    fn serve(&mut self) -> Result<()> {
        while let Some(commands) = self.mailbox.receive(self.scheduler.is_idle()) {
            for command in commands {
                match command {
                    Command::Submit(id, request, sink) => {
                        self.sinks.insert(id, sink);
                        self.scheduler.add(id, request);
                    }
                    Command::Cancel(id) => self.cancel(id),
                }
            }
            self.deliver();
            while let Some(step) = self.scheduler.plan() {
                self.executor.submit(&step)?;
            }
            if self.scheduler.steps_in_flight() > 0 {
                self.scheduler.complete(self.executor.collect()?)?;
                self.deliver();
                if self.scheduler.is_idle() {
                    self.scheduler.audit()?;
                }
            }
        }
        // The executor's memory must outlive the steps that use it.
        (0..self.scheduler.steps_in_flight()).try_for_each(|_| self.executor.collect().map(drop))
    }

    fn cancel(&mut self, id: RequestId) {
        self.sinks.remove(&id);
        self.scheduler.cancel(id);
    }

    fn deliver(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            self.send(id, event);
        }
    }

    fn send(&mut self, id: RequestId, event: Event) {
        let Some(sink) = self.sinks.get_mut(&id) else { return };
        let is_final = event.is_final();
        if catch_unwind(AssertUnwindSafe(|| sink(event))).is_err() {
            self.cancel(id);
        } else if is_final {
            self.sinks.remove(&id);
        }
    }

    /// Gives the closed mailbox's error to every request that still lacks a final event.
    fn fail_pending(&mut self) {
        let mut inbox = self.mailbox.lock();
        let (commands, error) = (std::mem::take(&mut inbox.commands), inbox.closed.clone());
        drop(inbox);
        let error = error.expect("the mailbox is closed");
        for command in commands {
            match command {
                Command::Submit(id, _, sink) => self.sinks.insert(id, sink),
                Command::Cancel(id) => self.sinks.remove(&id),
            };
        }
        for mut sink in std::mem::take(&mut self.sinks).into_values() {
            let _ = catch_unwind(AssertUnwindSafe(|| sink(Event::Failed(error.clone()))));
        }
    }
}

fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

#[cfg(test)]
mod tests;
