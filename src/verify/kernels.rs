//! The checks that cover every kernel of a model, at its shapes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::device::Device;
use crate::error::Result;
use crate::format::{Family, HC_GATES, HC_MULT, HEAD_DIM, RowFormat, WINDOW, WeightFormat};
use crate::kernels::FEW_ROWS;
use crate::kernels::attention::cases as attention;
use crate::kernels::cases::{Operands, Output, Span, Spans};
use crate::kernels::draft::cases as draft;
use crate::kernels::gemm::cases as gemm;
use crate::kernels::indexer::cases::{self as indexer, Scores};
use crate::kernels::kv_cache::cases as kv_cache;
use crate::kernels::mhc::cases as mhc;
use crate::kernels::moe::cases::{self as moe, RouterCase};
use crate::kernels::sampling::cases as sampling;
use crate::kernels::speculative::cases as speculative;
use crate::models::Config;
use crate::watchdog::panic_message;

/// The CPU must make and dequantise each expert, and a kernel treats them all alike.
const MOST_EXPERTS: usize = 12;

/// Some kernels, run in a step of either family.
pub struct Check<'a> {
    pub kernels: &'static str,
    run: Box<CheckFn<'a>>,
}

type CheckFn<'a> = dyn Fn(&Operands, &CheckStep) -> Vec<Vec<Output>> + 'a;

struct CheckStep {
    family: Family,
    batch: Spans,
    rows: usize,
}

impl Check<'_> {
    /// The largest relative error of a row against the CPU's, or what went wrong.
    pub fn on(&self, device: &Device, seed: u64, longest: usize) -> Result<f64, String> {
        let span = |start, length| Span { start, length };
        let decode = [0, 127, longest / 2 - 1, longest - 1].map(|start| span(start, 1)).to_vec();
        let prefill = vec![span(0, 5), span(longest - 140, 140)];
        let mut largest = 0.0;
        for (family, spans) in [(Family::Decode, decode), (Family::Prefill, prefill)] {
            let rows = spans.iter().map(|span| span.length).sum();
            let step = CheckStep { family, batch: (spans, 2), rows };
            let outputs = |device: &Device| {
                let run = || (self.run)(&Operands::new(device, seed), &step).into_iter().flatten();
                catch_unwind(AssertUnwindSafe(run))
                    .map(Vec::from_iter)
                    .map_err(|cause| panic_message(&*cause).to_owned())
            };
            let cpu = Device::cpu().with_arithmetic(device.arithmetic());
            let (got, want) = (outputs(device)?, outputs(&cpu)?);
            if let Some(Output { name, .. }) = want.iter().find(|output| !output.is_written()) {
                return Err(format!("{family:?}: the reference wrote nothing to `{name}`"));
            }
            let error = Output::compare_all(&got, &want);
            largest = error.map_err(|fault| format!("{family:?}: {fault}"))?.max(largest);
        }
        Ok(largest)
    }
}

pub fn checks(config: &Config) -> Vec<Check<'_>> {
    use RowFormat::{Float32, KeyBf16, KeyFp8, KvFp8};
    use WeightFormat::{Bf16, Fp8, Mxfp4, Nvfp4};
    let Config { hidden_size: hidden, q_lora_rank: rank, vocab_size: vocab, .. } = *config;
    let (heads, inner) = (config.num_attention_heads, config.moe_intermediate_size);
    let (experts, chosen) = (config.n_routed_experts, config.num_experts_per_tok);
    let (groups, low) = (config.o_groups, config.o_groups * config.o_lora_rank);
    let in_place = |_: &Operands, pool| pool;
    vec![
        check("begin_step, embed, gather_rows", move |on, step| {
            [
                kv_cache::step_start(on, &step.batch, hidden),
                sampling::gathered_rows(on, (step.rows, 3, hidden)),
            ]
        }),
        check("rope_table", |on, step| {
            [(false, 0), (true, 3)].map(|(compressed, back)| {
                attention::rotations(on, &step.batch, config.rope_frequencies(compressed), back)
            })
        }),
        check("hc_project, hc_pre_mix, hc_sinkhorn", move |on, step| {
            let shape = (step.rows, hidden, HC_MULT + HC_GATES);
            [mhc::pre_mix(on, shape), mhc::post_mix(on, shape, chosen)]
        }),
        check("mHC and the norm with their neighbours, against their parts", move |on, step| {
            let experts = if step.family == Family::Decode { Nvfp4 } else { Mxfp4 };
            [
                mhc::fused_mixing(on, step.rows, hidden, 4, experts),
                gemm::quantised_norm(on, step.rows, rank, experts),
            ]
        }),
        check("hc_mix, hc_gate_logits", move |on, step| {
            [0, chosen].map(|terms| mhc::mixing(on, (step.rows, hidden, HC_MULT + HC_GATES), terms))
        }),
        check(
            "spare blocks, prefetch_weights, and projections of few rows against many",
            move |on, step| {
                let few = if step.family == Family::Decode { 1 } else { FEW_ROWS };
                let shapes = [(Bf16, experts, hidden), (Fp8, 4 * HEAD_DIM, rank)];
                shapes.map(|shape| gemm::in_every_form(on, shape, &[few]))
            },
        ),
        check("quantise, linear, linear_prefill", move |on, step| {
            let shapes = [
                (Fp8, rank + HEAD_DIM, hidden, 1),
                (Fp8, heads * HEAD_DIM, rank, 1),
                (Fp8, low, heads * HEAD_DIM / groups, groups),
                (Fp8, hidden, low, 1),
                (Bf16, experts, hidden, 1),
            ];
            let project = |(format, outputs, inputs, groups): (_, _, usize, usize)| {
                let weights = on.weights(format, [1, 1, outputs, inputs], 1.0);
                let x = on.values(step.rows, groups * inputs);
                gemm::projection(on, step.family, &x, &weights, format == Bf16)
            };
            let shared = gemm::shared_expert(on, (step.family, step.rows, hidden, inner));
            shapes.map(project).into_iter().chain([shared]).collect::<Vec<_>>()
        }),
        check("the library's dequantise, scaled_linear, hc_post_mix", move |on, step| {
            [
                gemm::scaled_projection(on, step.family, [step.rows, HEAD_DIM, hidden], true),
                mhc::separate_operands(on, step.family, step.rows, hidden),
            ]
        }),
        check("rms_norm, norm_linear", move |on, step| {
            [
                gemm::norm(on, step.rows, rank),
                gemm::normed_projection(on, 3, rank, heads * HEAD_DIM),
            ]
        }),
        check("window_rows, keep_rows", |on, step| {
            let swa_cache = |kind| kv_cache::kept_rows(on, &step.batch, kind);
            [
                kv_cache::window_row(on, step.rows, 1.0),
                swa_cache((KvFp8, WINDOW)),
                swa_cache((Float32(2048), 8)),
            ]
        }),
        check("compress", |on, step| {
            let kinds = [(KvFp8, 4), (KvFp8, 128), (KeyBf16, 4), (KeyFp8, 4)];
            kinds.map(|kind| kv_cache::compressed(on, &step.batch, kind))
        }),
        check("pool_groups and copy_edges, against compress alone", |on, step| {
            // Decode's runs hold no whole group, so they give way to some that begin within one.
            let runs = (
                [(3, 70), (130, 6), (254, 61)]
                    .map(|(start, length)| Span { start, length })
                    .to_vec(),
                1,
            );
            let batch = if step.family == Family::Decode { &runs } else { &step.batch };
            [KvFp8, KeyBf16].map(|format| kv_cache::compressed_in_shards(on, batch, format, 3))
        }),
        check("index_query, indexer_scores, indexer_prefill", move |on, step| {
            let heads = config.index_n_heads;
            let score =
                |format| indexer::score(on, &step.batch, (step.family, heads, format, 0), in_place);
            [indexer::queries(on, step.rows, heads), score(KeyBf16), score(KeyFp8)]
        }),
        check("indexer_topk", |on, step| {
            let top_k =
                |kind| indexer::top_k(on, step.family, &step.batch, config.index_topk, kind);
            [Scores::Normal, Scores::Crowded, Scores::Special].map(top_k)
        }),
        check("indexer_select, against its parts", |on, step| {
            // A row that is not scored, one that goes by mailbox, one of one round and one of two.
            let spans = [2, 4000, 8000, 17_000].map(|keys| Span { start: 4 * keys, length: 1 });
            let lengths = (spans.to_vec(), 1);
            let batch = if step.family == Family::Decode { &lengths } else { &step.batch };
            let shape = |format| (config.index_n_heads, format, config.index_topk);
            [KeyBf16, KeyFp8].map(|format| indexer::fused(on, batch, shape(format)))
        }),
        check("mqa_logits, mqa_logits_prefill, mqa_select, topk_transform", |on, step| {
            let (heads, topk) = (config.index_n_heads, config.index_topk);
            [indexer::on_callers_tensors(on, step.family, &step.batch, heads, topk)]
        }),
        check("attention_decode, attention_prefill", move |on, step| {
            let shape = attention::Case { family: step.family, heads, batch: step.batch.clone() };
            let kinds = [(0, None), (4, Some((config.index_topk, 0.0))), (128, None)];
            let attend = |(ratio, top_k)| {
                let mut outputs = attention::attend(on, &shape, ratio, top_k, in_place);
                if step.family == Family::Decode {
                    // One row, since more might skip the first forms.
                    let longest = &step.batch.0[step.batch.0.len() - 1..];
                    outputs.extend(attention::in_every_form(on, heads, longest, ratio, top_k));
                }
                outputs
            };
            kinds.map(attend)
        }),
        check("attention in draft blocks", move |on, _| {
            [attention::attend_in_blocks(on, heads, &[1, 126, 500], 5)]
        }),
        check("indexed_attention_decode, indexed_attention_prefill", move |on, step| {
            // Each row is attended alone, so a few show as much as a whole prompt.
            let shape = [step.rows.min(8), heads];
            [attention::on_callers_tensors(on, step.family, shape, config.index_topk)]
        }),
        check("route", move |on, step| {
            [false, true].map(|hashed| {
                moe::routing(on, &RouterCase::new(on, step.rows, experts, chosen, hashed))
            })
        }),
        check(
            "repack, route_expert_decode, expert_{groups,prefill,decode,sum}",
            move |on, step| {
                let count = experts.min(MOST_EXPERTS).max(chosen);
                [(Mxfp4, false), (Nvfp4, true)].map(|(format, hashed)| {
                    let experts = on.experts(format, count, hidden, inner);
                    let mut outputs =
                        moe::experts(on, step.family, &experts, step.rows, chosen, false);
                    if step.family == Family::Decode {
                        let router = RouterCase::new(on, 12, count, chosen, hashed);
                        outputs.extend(moe::fused_routing(on, &router, &experts, &[1, 4]));
                    }
                    outputs
                })
            },
        ),
        check("expert_linear", move |on, step| {
            let experts = on.checkpoint_experts(Mxfp4, chosen, hidden, 128);
            [moe::experts(on, step.family, &experts, step.rows, chosen, false)]
        }),
        check("process_logits, sample, sample_draft", move |on, step| {
            [
                sampling::processing(on, vocab),
                sampling::samples(on, vocab, step.family == Family::Decode, step.rows),
            ]
        }),
        check("draft_rows, mtp_norms, take_rows, add_rows, residual_mean", move |on, step| {
            [
                draft::mtp_inputs(on, &step.batch, hidden),
                draft::blocks(on, &step.batch, 5, 256),
                draft::sums(on, 3, hidden, vocab),
            ]
        }),
        check("begin_draft, lookup_drafts, scripted_drafts, place_drafts, accept", |on, step| {
            let is_processed = step.family == Family::Decode;
            [
                speculative::step(on, 40, is_processed, false),
                speculative::lookup(on, &step.batch, 3),
            ]
        }),
        check("checksum", |on, _| [kv_cache::sums(on, &[1280, 37_376, 524_288], false)]),
    ]
}

fn check<'a, O: Into<Vec<Vec<Output>>>>(
    kernels: &'static str,
    run: impl Fn(&Operands, &CheckStep) -> O + 'a,
) -> Check<'a> {
    Check { kernels, run: Box::new(move |on, step| run(on, step).into()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::Checkpoint;

    #[test]
    fn a_check_in_which_neither_side_writes_fails() {
        let unwritten = check("none", |on, _| {
            [vec![Output::of("out", on, &on.poisoned::<f32>(2, 8), crate::kernels::cases::FLOAT32)]]
        });
        let fault = unwritten.on(&Device::cpu(), 0, 512).unwrap_err();
        assert_eq!(fault, "Decode: the reference wrote nothing to `out`");
        assert!(check("none", |_, _| [vec![]]).on(&Device::cpu(), 0, 512).is_err());
    }

    #[test]
    fn every_check_has_something_to_compare() {
        let checkpoint = Checkpoint::open_dummy("demo/model".as_ref()).unwrap();
        for check in checks(checkpoint.config()) {
            assert_eq!(check.on(&Device::cpu(), 0, 512), Ok(0.0), "{}", check.kernels);
        }
    }
}
