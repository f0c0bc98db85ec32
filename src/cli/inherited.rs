//! SGLang's flags that set nothing here. Those that ask for what is always so are accepted, so
//! that a launch line carries over, and the rest are refused with the reason.

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, Error, FromArgMatches};

/// A flag's spellings, the values that are accepted, and why no other is.
type Rule = (&'static str, &'static [&'static str], &'static str);

/// The value of a flag that is given without one.
const BARE: &str = "";
const ONE_SPLIT: &str = "a model is split only by --tp-size, over the cards of one machine";
const OWN_KERNELS: &str = "there is one implementation, which is Lockstream's own";
const NO_DRAFTS: &str = "speculative decoding is not built";
const SWITCH: &str = "it takes no value";

const RULES: &[Rule] = &[
    ("trust-remote-code", &[BARE], SWITCH),
    ("enable-metrics", &[BARE], SWITCH),
    ("enable-cache-report", &[BARE], SWITCH),
    ("enable-deterministic-inference", &[BARE], SWITCH),
    ("disaggregation-enable-kv-checksum", &[BARE], SWITCH),
    ("disable-custom-all-reduce", &[BARE], SWITCH),
    ("log-requests", &[BARE], SWITCH),
    ("tool-call-parser", &["deepseekv4", "deepseek_v4", "auto"], "calls are read as DeepSeek-V4's"),
    ("reasoning-parser", &["deepseek-v4", "deepseek_v4", "auto"], "it is read as DeepSeek-V4's"),
    ("page-size", &["256"], "the kernels fix the size of a page"),
    ("kv-cache-dtype", &["auto", "fp8_e4m3"], "rows are FP8 with a bf16 rotary part"),
    ("quantization", &["fp8", "mxfp4", "modelopt_fp4"], "weights keep the checkpoint's format"),
    ("hicache-write-policy", &["write_through"], "every cached page is copied to the host"),
    ("schedule-policy", &["fcfs"], "requests are admitted in the order of their arrival"),
    ("grammar-backend", &["llguidance"], "no other is built in"),
    ("ep-size ep expert-parallel-size", &["1"], ONE_SPLIT),
    ("pp-size pipeline-parallel-size", &["1"], ONE_SPLIT),
    ("nnodes", &["1"], ONE_SPLIT),
    ("node-rank", &["0"], ONE_SPLIT),
    ("dist-init-addr", &[], ONE_SPLIT),
    ("enable-dp-attention", &[], ONE_SPLIT),
    ("dp-size dp data-parallel-size", &["1"], "start several servers behind a router"),
    ("moe-runner-backend", &["auto"], OWN_KERNELS),
    ("moe-a2a-backend", &["none"], ONE_SPLIT),
    ("attention-backend", &[], OWN_KERNELS),
    ("sampling-backend", &[], OWN_KERNELS),
    ("hicache-io-backend", &[], OWN_KERNELS),
    ("hicache-mem-layout", &[], OWN_KERNELS),
    ("enable-torch-compile", &[], OWN_KERNELS),
    ("hicache-storage-backend", &[], "the prefix cache has no tier below host memory"),
    ("disaggregation-ib-device", &[], "NIXL takes its devices from UCX_NET_DEVICES"),
    ("speculative-algorithm", &[], NO_DRAFTS),
    ("speculative-num-steps", &[], NO_DRAFTS),
    ("speculative-eagle-topk", &[], NO_DRAFTS),
    ("speculative-num-draft-tokens", &[], NO_DRAFTS),
    ("chat-template", &[], "DeepSeek-V4's encoding is built in"),
    ("tokenizer-path", &[], "tokenizer.json is read from the folder of --model-path"),
    ("random-seed", &[], "each request has a `seed` of its own"),
    ("allow-auto-truncate", &[], "a prompt that is too long gets a 400, on which agents compact"),
];

pub struct Inherited;

fn name(spellings: &str) -> &str {
    spellings.split_once(' ').map_or(spellings, |(first, _)| first)
}

impl Args for Inherited {
    fn augment_args(command: Command) -> Command {
        command.args(RULES.iter().map(|&(spellings, ..)| {
            let flag = Arg::new(name(spellings)).long(name(spellings)).hide(true);
            flag.aliases(spellings.split(' ').skip(1)).num_args(0..=1).default_missing_value(BARE)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Inherited {
    /// Refuses all the flags at once, so that one edit mends a launch line.
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let refusal = |&(spellings, accepted, reason): &Rule| {
            let value = matches.get_one::<String>(name(spellings))?.as_str();
            let given = format!("--{} {value}", name(spellings));
            let way_out = match accepted.first() {
                Some(&only) if only != BARE => format!("Give {only}, or leave it out"),
                _ => "Leave it out".into(),
            };
            let refusal = format!("{} cannot be honoured: {reason}. {way_out}", given.trim_end());
            (!accepted.contains(&value)).then_some(refusal)
        };
        match RULES.iter().filter_map(refusal).collect::<Vec<_>>() {
            refusals if refusals.is_empty() => Ok(Self),
            refusals => Err(Error::raw(ErrorKind::InvalidValue, refusals.join("\n       "))),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}

/// Launch scripts tune SGLang through its variables, and their owners should know that none applies.
pub fn warn_of_variables() {
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"SGLANG_") {
            tracing::warn!("the variable {} has no effect on Lockstream", name.display());
        }
    }
}
