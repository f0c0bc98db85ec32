//! A checkpoint's `tokenizer.json`.

use deepseek_recipe_encoding::{PromptTokenizer, RenderedPrompt, TokenizerEncoder};

use crate::error::{Error, Result};

pub const EOS: &str = "<｜end▁of▁sentence｜>";
const SLICE_BYTES: usize = 32 << 10;

pub struct Tokenizer {
    full: tokenizers::Tokenizer,
    /// Gives marker ids only where the template put a marker.
    prompts: PromptTokenizer,
    /// No token stands for more bytes of text than this.
    longest_token: usize,
}

impl Tokenizer {
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let invalid = |error| Error::Checkpoint(format!("tokenizer.json: {error}"));
        // In parallel, a long prompt would occupy the thread pool that the CPU device computes on.
        tokenizers::parallelism::set_parallelism(false);
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let mut full = tokenizers::Tokenizer::from_bytes(json).map_err(invalid)?;
        // A file saved after fine-tuning may carry these, and they would alter prompts silently.
        full.with_padding(None).with_truncation(None).map_err(invalid)?;
        let longest_token = full.get_vocab(true).keys().map(String::len).fold(1, usize::max);
        Ok(Self { prompts: PromptTokenizer::new(&full), full, longest_token })
    }

    pub(super) fn id(&self, token: &str) -> Option<u32> {
        self.full.token_to_id(token)
    }

    /// A token as `tokenizer.json` spells it, and whether it is one of the added ones.
    pub(super) fn spelling(&self, id: u32) -> Option<(String, bool)> {
        let added = self.full.get_added_vocabulary().get_added_tokens_decoder();
        Some((self.full.id_to_token(id)?, added.contains_key(&id)))
    }

    /// Encodes a raw prompt, in which the spelling of a marker is that marker.
    pub fn encode(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.check_size(text, context)?;
        Ok(self.full.encode_fast(text, true).map_err(cannot_encode)?.get_ids().to_vec())
    }

    /// Encodes a conversation. The spelling of a marker inside a message stays text.
    pub(super) fn encode_chat(&self, chat: &RenderedPrompt, context: usize) -> Result<Vec<u32>> {
        self.check_size(&chat.prompt, context)?;
        self.prompts.encode_ids(&chat.prompt, &chat.special_ranges).map_err(cannot_encode)
    }

    /// Encodes text in which nothing is a marker.
    pub(super) fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.prompts.encode_ids(text, &[]).map_err(cannot_encode)
    }

    /// An id beyond the tokenizer's vocabulary has no text.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.full
            .decode(ids, skip_special_tokens)
            .map_err(|error| Error::Engine(format!("cannot decode the reply: {error}")))
    }

    /// Encoding takes hundreds of bytes a token, so text that is far too long is refused first.
    ///
    /// It is counted slice by slice for as long as its tokens so far say that it will not fit.
    /// Text that fits costs a slice, and the rest no more than a full context.
    fn check_size(&self, text: &str, context: usize) -> Result<()> {
        let too_long = |prompt| Err(Error::ContextLength { limit: context, prompt, output: 1 });
        if text.len() / self.longest_token > context {
            return too_long(text.len() / self.longest_token);
        }
        let (mut read, mut tokens) = (0, 0);
        while text.len() - read > SLICE_BYTES && tokens + text.len() - read > context {
            let end = text.floor_char_boundary(read + SLICE_BYTES);
            let slice = self.full.encode_fast(&text[read..end], false).map_err(cannot_encode)?;
            // A cut may have split the longest token into its bytes.
            (read, tokens) = (end, tokens + slice.len().saturating_sub(self.longest_token));
            if tokens > context {
                return too_long(tokens + (text.len() - read) / self.longest_token);
            }
            if tokens as f64 / read as f64 * text.len() as f64 <= context as f64 {
                break;
            }
        }
        Ok(())
    }
}

fn cannot_encode(error: impl std::fmt::Display) -> Error {
    Error::Request(format!("tokenizer.json cannot encode the prompt: {error}"))
}
