//! `lockstream verify`.

mod remote;

use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};

use super::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// How many conversations run at once [default: 32]
    #[arg(long, value_name = "COUNT")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1000))]
    conversations: Option<usize>,
    /// The requests in each conversation [default: 4]
    #[arg(long, value_name = "COUNT")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    turns: Option<usize>,
    /// Chooses the conversations
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The tokens that a conversation grows to, its last reply included [default: 4096]
    #[arg(long, value_name = "TOKENS")]
    context_length: Option<usize>,
    /// The server's secret
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, visible_alias = "model", value_name = "NAME")]
    served_model_name: Option<String>,
    #[command(flatten)]
    remote: remote::Flags,
}

pub fn run(args: &Args) -> Outcome {
    let shared = remote::Shared {
        conversations: args.conversations,
        turns: args.turns,
        seed: args.seed,
        json: args.json,
        context_length: args.context_length,
        api_key: args.api_key.as_deref(),
        model: args.served_model_name.as_deref(),
    };
    remote::run(&args.remote, &shared)
}
