//! The kernels that only calls on a caller's tensors use.

use lockstream::eager::{
    self, DType, MhcOptions, MhcWeights, Mode, SparseKeys, Tensor, linear, on_device,
};
use lockstream::{Device, Result};

/// A dense tensor at an address that nothing reads.
fn tensor(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::dense(std::ptr::without_provenance::<u8>(256), dtype, 0, shape)
}

pub fn record_calls(device: &Device) -> Result<()> {
    on_device(device, || {
        record_strided_rows()?;
        record_attention()?;
        record_indexer()?;
        record_decode_projections()?;
        record_mhc()?;
        Ok(())
    })
}

/// For a device with SM120's set, or Hopper's.
pub fn record_native_calls(device: &Device) -> Result<()> {
    on_device(device, || record_index_selection(Mode::Prefill, 512))
}

fn record_strided_rows() -> Result<()> {
    let (weight, scale) = (tensor(DType::E4M3, &[1024, 4096]), tensor(DType::E8M0, &[8, 32]));
    let (mut x, mut out) = (tensor(DType::BF16, &[2, 4096]), tensor(DType::BF16, &[2, 1024]));
    (x.strides[0], out.strides[0]) = (8192, 1025);
    linear(Mode::Decode, &x, None, &weight, &scale, &out).map(drop)
}

/// On DeepGEMM's tensors if `is_fp8`, and else on a checkpoint's.
fn record_projection(mode: Mode, [rows, n, k]: [usize; 3], is_fp8: bool) -> Result<()> {
    let [x_type, scale_type] =
        if is_fp8 { [DType::E4M3, DType::F32] } else { [DType::BF16, DType::E8M0] };
    let (x, x_scale) = (tensor(x_type, &[rows, k]), tensor(DType::F32, &[rows, k / 128]));
    let (weight, scale) = (tensor(DType::E4M3, &[n, k]), tensor(scale_type, &[n / 128, k / 128]));
    let out = tensor(DType::BF16, &[rows, n]);
    linear(mode, &x, is_fp8.then_some(&x_scale), &weight, &scale, &out).map(drop)
}

/// Each of decode's main loops and prologues.
fn record_decode_projections() -> Result<()> {
    let shapes = [[4, 8192, 1024], [1, 4096, 8192], [64, 8192, 4096]];
    shapes.into_iter().try_for_each(|shape| record_projection(Mode::Decode, shape, true))
}

/// Prefill's largest tiles, in the device's kernel set.
pub fn record_prefill_projections(device: &Device) -> Result<()> {
    let record = |is_fp8| record_projection(Mode::Prefill, [4096, 8192, 4096], is_fp8);
    on_device(device, || [true, false].into_iter().try_for_each(record))
}

fn record_mhc() -> Result<()> {
    let (x, residual) = (tensor(DType::BF16, &[8, 4096]), tensor(DType::BF16, &[8, 4, 4096]));
    let (post, comb) = (tensor(DType::F32, &[8, 4, 1]), tensor(DType::F32, &[8, 4, 4]));
    let (gains, options) =
        (tensor(DType::BF16, &[4096]), MhcOptions { norm_eps: 1e-5, ..MhcOptions::default() });
    let [of_layer, of_head] = [(24, 3), (4, 1)].map(|(outputs, scales)| {
        [&[outputs, 4 * 4096][..], &[scales], &[outputs]].map(|shape| tensor(DType::F32, shape))
    });
    let [layer, head] = [(&of_layer, Some(&gains)), (&of_head, None)]
        .map(|([projection, scale, base], norm)| MhcWeights { projection, scale, base, norm });
    for mode in [Mode::Decode, Mode::Prefill] {
        _ = eager::mhc_post_pre(
            mode, &x, &residual, &post, &comb, &layer, options, &residual, &post, &comb, &x,
        )?;
        _ = eager::mhc_head(mode, &residual, &head, options, &x)?;
    }
    eager::mhc_post(&x, &residual, &post, &comb, &residual).map(drop)
}

/// Each form of decode and of prefill, with SGLang's pages.
fn record_attention() -> Result<()> {
    let pages = |size| tensor(DType::U8, &[1024, size, 1, 584]);
    let (window, flat) = ((pages(256), 128), (tensor(DType::BF16, &[8192, 1, 512]), 640));
    let (top_k, all_visible) = (Some((pages(64), 512)), Some((pages(2), 8192)));
    let calls = [
        (Mode::Decode, 1, 16, window, top_k),
        (Mode::Decode, 1, 16, window, all_visible),
        (Mode::Decode, 16, 16, window, None),
        (Mode::Decode, 20, 16, window, top_k),
        (Mode::Decode, 32, 16, window, top_k),
        (Mode::Decode, 16, 64, window, all_visible),
        (Mode::Decode, 128, 16, window, top_k),
        (Mode::Decode, 128, 64, window, top_k),
        (Mode::Prefill, 4096, 16, window, top_k),
        (Mode::Prefill, 4096, 64, window, all_visible),
        (Mode::Prefill, 4096, 16, flat, None),
        (Mode::Prefill, 4096, 64, flat, None),
    ];
    for (mode, rows, heads, keys, extra) in calls {
        let with_indices = |(cache, width)| [cache, tensor(DType::I32, &[rows, 1, width])];
        let (keys, extra) = (with_indices(keys), extra.map(with_indices));
        fn sparse([cache, indices]: &[Tensor; 2]) -> SparseKeys<'_> {
            SparseKeys { cache, indices, lengths: None }
        }
        let (keys, extra) = (sparse(&keys), extra.as_ref().map(sparse));
        let q = tensor(DType::BF16, &[rows, heads, 512]);
        _ = eager::sparse_attention(mode, &q, keys, extra, None, 1.0, &q, None)?;
    }
    Ok(())
}

/// Flash's top-512 and Pro's top-1024; and the largest, on ragged scores.
fn record_indexer() -> Result<()> {
    for (mode, topk) in [(Mode::Decode, 512), (Mode::Decode, 1024), (Mode::Prefill, 512)] {
        record_index_selection(mode, topk)?;
    }
    let (scores, lengths) = (tensor(DType::F32, &[8, 8191]), tensor(DType::I32, &[8]));
    eager::indexer_topk(&scores, &lengths, None, 1, &tensor(DType::I32, &[8, 4096]), None).map(drop)
}

fn record_index_selection(mode: Mode, topk: usize) -> Result<()> {
    let (q, cache) = (tensor(DType::E4M3, &[4, 2, 64, 128]), tensor(DType::U8, &[99, 64, 1, 132]));
    let (weights, lengths) = (tensor(DType::F32, &[8, 64]), tensor(DType::I32, &[4, 2]));
    let (table, logits) = (tensor(DType::I32, &[4, 1024]), tensor(DType::F32, &[8, 8192]));
    let indices = tensor(DType::I32, &[8, topk]);
    _ = eager::indexer_scores(mode, &q, &cache, &weights, &lengths, &table, &logits)?;
    eager::indexer_select(mode, &q, &cache, &weights, &lengths, &table, &indices, None).map(drop)
}
