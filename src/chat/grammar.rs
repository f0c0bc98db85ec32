//! Grammars, compiled by llguidance over the model's vocabulary.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::Value;

use super::tokenizer::EOS;
use super::tools::MAX_TOOLS;
use super::vocabulary::{Piece, marker_id};
use super::{Fields, Model, Tokenizer, schema};
use crate::error::{Error, Result};

/// llguidance bounds its own work on a grammar, but only once it has read it.
const MAX_GRAMMAR_BYTES: usize = 2 << 20;
/// llguidance follows references by recursion, through up to 50,000 schemas. Those by anchor or by
/// `$id` are beyond the check of their depth.
const COMPILER_STACK_BYTES: usize = 1 << 30;

/// What an answer must look like.
#[derive(Debug, Clone)]
pub enum Format {
    /// Unless it is strict, keywords that no grammar can enforce are passed over.
    Json {
        schema: Value,
        strict: bool,
    },
    Regex(String),
}

impl Format {
    /// Takes SGLang's spelling, in which a schema is a string of JSON.
    pub fn take(fields: &mut Fields) -> Result<Option<Self>> {
        let schema = match fields.take("json_schema")? {
            Some(Value::String(text)) => Some(text.parse().map_err(|error| {
                Error::Request(format!("`json_schema` does not hold JSON: {error}"))
            })?),
            schema => schema,
        };
        let json = schema.map(|schema| Self::Json { schema, strict: true });
        Self::one_of(json, fields.take("regex")?.map(Self::Regex))
    }

    pub fn one_of(first: Option<Self>, second: Option<Self>) -> Result<Option<Self>> {
        if first.is_some() && second.is_some() {
            let message = "give only one of `json_schema`, `regex` and a response format";
            return Err(Error::Request(message.into()));
        }
        Ok(first.or(second))
    }

    /// As an expression of llguidance's Lark syntax.
    pub fn lark(&self) -> Result<String> {
        match self {
            Self::Json { schema, strict } => schema::lark(schema.clone(), *strict),
            Self::Regex(regex) if regex.is_empty() => Ok("\"\"".into()),
            Self::Regex(regex) => Ok(format!("/{}/", regex_to_lark(regex, ""))),
        }
    }
}

/// Holds the vocabulary's trie, which the first request with a grammar builds.
#[derive(Default)]
pub struct Grammars(OnceLock<Result<ParserFactory>>);

/// Compiling can take a second, so this is not for an async thread.
pub fn compile(model: &Model, lark: String) -> Result<Matcher> {
    check_size(lark.len())?;
    let factory = model.grammars.0.get_or_init(|| factory(model)).as_ref().map_err(Error::clone)?;
    let parser = thread::scope(|scope| {
        let create = || factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(refusal);
        let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let compiler = compiler.spawn_scoped(scope, create);
        let compiler = compiler.map_err(|error| Error::Overloaded(error.to_string()))?;
        compiler.join().unwrap_or_else(|_| Err(refusal("llguidance failed on it")))
    })?;
    let mut matcher = Matcher::new(Ok(parser));
    // Some grammars prove empty or too costly only now, while the request can still be refused.
    matcher.compute_mask_or_eos().map_err(refusal)?;
    Ok(matcher)
}

pub fn check_size(bytes: usize) -> Result<()> {
    match bytes {
        ..=MAX_GRAMMAR_BYTES => Ok(()),
        _ => Err(refusal(format!("its grammar is larger than {} MiB", MAX_GRAMMAR_BYTES >> 20))),
    }
}

pub fn refusal(cause: impl Display) -> Error {
    // llguidance goes on to quote the grammar, which the client did not write. A pattern's fault
    // comes after a quotation too.
    let cause = cause.to_string();
    let mut lines = cause.lines();
    let first = lines.next().unwrap_or_default();
    let fault = lines.find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    Error::Request(format!("cannot enforce the schema or pattern: {first:.400}{fault:.200}"))
}

fn factory(model: &Model) -> Result<ParserFactory> {
    let tokenizer = Arc::clone(model.tokenizer_for("a schema or pattern")?);
    let vocab = model.engine.limits().vocab as u32;
    let word = |id| match Piece::of(&tokenizer, id) {
        Piece::Text(bytes) => bytes,
        // No pattern matches this byte, so a marker is allowed only where a grammar names it.
        Piece::Marker(spelling) => [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling.as_bytes()].concat(),
    };
    let info = TokRxInfo::new(vocab, marker_id(&tokenizer, EOS)?);
    let trie = TokTrie::from(&info, &Vec::from_iter((0..vocab).map(word)));
    let words: TokEnv = Arc::new(Words { trie, tokenizer });
    let mut factory = ParserFactory::new_simple(&words).map_err(refusal)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // The row at which a call names its tool has an item for every tool.
    limits.max_items_in_row += MAX_TOOLS;
    Ok(factory)
}

struct Words {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

/// With the real encoder, text that a grammar forces gets the tokens that the model knows it by.
impl TokenizerEnv for Words {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encode = |text: &str| self.tokenizer.encode_plain(text).unwrap_or_default();
        self.trie.tokenize_with_greedy_fallback(bytes, encode)
    }
}
