//! A reply's tokens as text and DSML tags.
//!
//! Only `｜DSML｜` is a token of its own. The brackets around it are ordinary text, and merge with
//! their neighbours, so text that may lead up to a tag is held back until the next token.

use super::vocabulary::{Piece, unfinished};

pub const DSML: &str = "｜DSML｜";
pub const END_OF_REASONING: &str = "</think>";
/// What the template puts between an answer and the marker of its first tag.
pub const LEAD_IN: &str = "\n\n<";

#[derive(Debug)]
pub enum Item {
    Text(String),
    /// Any other than [`DSML`].
    Marker(String),
    Tag(Tag),
}

#[derive(Debug, Default)]
pub struct Tag {
    /// Up to two line breaks that came before it.
    pub lead: String,
    pub closes: bool,
    /// From the marker to the `>`.
    pub body: String,
    /// Whether it lacks one of its brackets.
    pub damaged: bool,
}

#[derive(Default)]
pub struct Lexer {
    /// The first bytes of a character.
    partial: Vec<u8>,
    held: String,
    tag: Option<Tag>,
    in_quotes: bool,
}

impl Lexer {
    pub fn push(&mut self, piece: Piece) -> Vec<Item> {
        let mut items = Vec::new();
        match piece {
            Piece::Text(bytes) => {
                self.partial.extend(bytes);
                self.read(self.partial.len() - unfinished(&self.partial), &mut items);
            }
            Piece::Marker(marker) => {
                let (held, tag) = self.interrupt(&mut items);
                items.extend(tag.map(Item::Tag));
                if marker == DSML {
                    let (lead, bracket) = held.split_at(held.find('<').unwrap_or(held.len()));
                    let (closes, damaged) = (bracket == "</", bracket.is_empty());
                    self.tag =
                        Some(Tag { lead: lead.into(), closes, damaged, body: String::new() });
                } else {
                    items.extend((!held.is_empty()).then_some(Item::Text(held)));
                    items.push(Item::Marker(marker));
                }
            }
        }
        items
    }

    /// Gives up on what was to come: returns the text held back, and the tag left open.
    pub fn interrupt(&mut self, items: &mut Vec<Item>) -> (String, Option<Tag>) {
        self.read(self.partial.len(), items);
        self.in_quotes = false;
        (std::mem::take(&mut self.held), self.tag.take().map(|tag| Tag { damaged: true, ..tag }))
    }

    fn read(&mut self, bytes: usize, items: &mut Vec<Item>) {
        let bytes: Vec<u8> = self.partial.drain(..bytes).collect();
        for letter in String::from_utf8_lossy(&bytes).chars() {
            let ends_tag = letter == '\n' || (letter == '>' && !self.in_quotes);
            if let Some(mut tag) = self.tag.take_if(|_| ends_tag) {
                tag.damaged |= letter != '>';
                self.in_quotes = false;
                items.push(Item::Tag(tag));
            } else if let Some(tag) = &mut self.tag {
                self.in_quotes ^= letter == '"';
                tag.body.push(letter);
            } else {
                self.held.push(letter);
            }
        }
        let text = self.held.as_str();
        let text = text.strip_suffix("</").or(text.strip_suffix('<')).unwrap_or(text);
        let text = text.strip_suffix("\n\n").or(text.strip_suffix('\n')).unwrap_or(text);
        if !text.is_empty() {
            let held = self.held.split_off(text.len());
            items.push(Item::Text(std::mem::replace(&mut self.held, held)));
        }
    }
}
