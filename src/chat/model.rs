//! A running engine with what it takes to talk to it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll};

use futures::Stream;
use tokio::sync::mpsc;

use super::grammar::Grammars;
use super::tokenizer::EOS;
use super::{TemplateKwargs, Tokenizer};
use crate::engine::{Engine, Event, Request, Shaper, Ticket};
use crate::error::{Error, Result};

pub struct Model {
    /// What clients call it.
    pub name: String,
    pub engine: Engine,
    /// Without one, prompts and replies are token ids only.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// The ids that end a reply unless it asks for `ignore_eos`.
    pub eos_ids: Vec<u32>,
    /// For chats that do not say whether, or how hard, to think.
    pub defaults: TemplateKwargs,
    pub tool_calls: Arc<CallCounts>,
    pub(super) grammars: Grammars,
}

/// Replies whose markup was not as the template has it, since the start.
#[derive(Debug, Default)]
pub struct CallCounts {
    /// With a call that could not be passed on as good.
    pub malformed: AtomicU64,
    /// With good calls in a damaged wrapper.
    pub repaired: AtomicU64,
    /// With a marker, such as beginning-of-sentence, that was left out of the text.
    pub stray_markers: AtomicU64,
}

impl Model {
    /// `eos_ids` are the configuration's; the tokenizer's own end-of-sentence id joins them.
    pub fn new(name: &str, engine: Engine, tokenizer: Option<Tokenizer>, eos_ids: &[u32]) -> Self {
        let mut eos_ids = eos_ids.to_vec();
        eos_ids.extend(tokenizer.as_ref().and_then(|tokenizer| tokenizer.id(EOS)));
        eos_ids.dedup();
        let tokenizer = tokenizer.map(Arc::new);
        Self {
            name: name.into(),
            engine,
            tokenizer,
            eos_ids,
            defaults: TemplateKwargs::default(),
            tool_calls: Arc::default(),
            grammars: Grammars::default(),
        }
    }

    /// The tokenizer, or the refusal of `feature`, which needs one.
    pub fn tokenizer_for(&self, feature: &str) -> Result<&Arc<Tokenizer>> {
        self.tokenizer.as_ref().ok_or_else(|| {
            Error::Request(format!(
                "{feature} needs a tokenizer, and this checkpoint has no tokenizer.json; \
                 it serves `input_ids` on /generate"
            ))
        })
    }

    pub fn submit(&self, request: Request, shaper: Option<Box<dyn Shaper>>) -> Result<Events> {
        // The engine never waits for a reader. The reply's length bounds the queue.
        let (sender, receiver) = mpsc::unbounded_channel();
        let ticket =
            self.engine.submit_shaped(request, shaper, move |event| drop(sender.send(event)))?;
        Ok(Events { receiver, ended: false, _ticket: ticket })
    }
}

/// A request's tokens, and then always [`Event::Finished`] or [`Event::Failed`].
///
/// Dropping it cancels the request.
pub struct Events {
    receiver: mpsc::UnboundedReceiver<Event>,
    ended: bool,
    _ticket: Ticket,
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let event = std::task::ready!(self.receiver.poll_recv(context)).unwrap_or_else(|| {
            Event::Failed(Error::Engine("the engine stopped before the reply was complete".into()))
        });
        self.ended = event.is_final();
        Poll::Ready(Some(event))
    }
}
