//! The `lockstream` program, run as its users run it, on the CPU.

mod chat;
mod cli;
mod completions;
mod demo;
mod errors;
mod generate;
mod hub;
mod messages;
mod operations;
mod program;
mod responses;
