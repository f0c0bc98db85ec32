//! The kernels' sources, embedded so that the binary needs no other file.

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../cuda/", $name)))),*]
    };
}

/// Each file's name and text.
pub const SOURCES: &[(&str, &str)] = embed![
    "add_terms.cu",
    "all_reduce.cu",
    "attention.cuh",
    "attention_odds.cu",
    "attention_values.cu",
    "begin_step.cu",
    "cache_rows.cuh",
    "checksum.cu",
    "common.cuh",
    "compress.cu",
    "embed.cu",
    "expert_groups.cu",
    "expert_linear.cu",
    "expert_sum.cu",
    "fill_random.cu",
    "gather_draws.cu",
    "hc.cuh",
    "hc_collapse.cu",
    "hc_gates.cu",
    "hc_project.cu",
    "index_query.cu",
    "indexer_scores.cu",
    "indexer_topk.cu",
    "join_columns.cu",
    "keep_rows.cu",
    "linear.cu",
    "norm.cuh",
    "params.h",
    "product.cuh",
    "ptx.cuh",
    "random.cuh",
    "read_all.cu",
    "rms_norm.cu",
    "rope_table.cu",
    "route.cu",
    "sample.cu",
    "select.cuh",
    "shape_logits.cu",
    "terms.cuh",
    "weight_formats.cuh",
    "widen.cuh",
    "window_rows.cu",
];
