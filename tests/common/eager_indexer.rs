//! The indexer's calls against their definitions, on any device.

use lockstream::Device;
use lockstream::device::KernelSet;
use lockstream::eager::{DType, Mode, Tensor, indexer_scores, indexer_select, indexer_topk};
use lockstream::format::{from_e4m3, to_e4m3};
use lockstream::kernels::cases::Operands;

use super::eager::{Held, run};

pub const MODES: [Mode; 2] = [Mode::Decode, Mode::Prefill];
const POISON: u32 = u32::MAX;
/// Requests draw their whole pages from so many, so long rows have equal scores.
const SHARED_PAGES: usize = 24;

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub next_n: usize,
    pub heads: usize,
    pub page_size: usize,
    /// The columns of the logits. The block table reaches at least as far.
    pub width: usize,
}

/// What DeepGEMM's paged call takes, on the host.
#[derive(Clone)]
pub struct Inputs {
    pub shape: Shape,
    q: Vec<u8>,
    weights: Vec<f32>,
    pub lengths: Vec<i32>,
    pub table: Vec<Vec<i32>>,
    /// Each is padded, as vLLM's are.
    pub pages: Vec<Vec<u8>>,
}

impl Inputs {
    /// Everything that no row sees is NaN, or -1 in the table.
    pub fn new(shape: Shape, lengths: &[i32]) -> Self {
        let Shape { next_n, heads, page_size, width } = shape;
        let random = Operands::new(&Device::cpu(), 1);
        let code = |_| to_e4m3(30.0 * random.normal());
        let page_of = |keys: usize| {
            let mut page = vec![0xff; (132 * page_size).next_multiple_of(576)];
            page[..128 * keys].iter_mut().for_each(|byte| *byte = code(0));
            for scale in page[128 * page_size..][..4 * keys].chunks_mut(4) {
                scale.copy_from_slice(&random.uniform(-0.2, 1.5).to_le_bytes());
            }
            page
        };
        let mut pages = Vec::from_iter((0..SHARED_PAGES).map(|_| page_of(page_size)));
        let table = Vec::from_iter(lengths.chunks(next_n).map(|of_request| {
            let longest = (*of_request.iter().max().unwrap()).clamp(0, width as i32) as usize;
            let whole = (0..longest / page_size).map(|_| random.below(SHARED_PAGES) as i32);
            let mut entries = Vec::from_iter(whole.chain([pages.len() as i32]));
            pages.push(page_of(longest % page_size));
            entries.resize(width.div_ceil(page_size), -1);
            entries
        }));
        pages.push(page_of(page_size));
        let q = Vec::from_iter((0..lengths.len() * heads * 128).map(code));
        let weights = Vec::from_iter((0..lengths.len() * heads).map(|_| random.normal()));
        Self { shape, q, weights, lengths: lengths.to_vec(), table, pages }
    }

    fn count(&self, row: usize) -> usize {
        self.lengths[row].clamp(0, self.shape.width as i32) as usize
    }

    /// Some of the rows, each with a row of the table to itself, as SGLang gives a prompt.
    fn token_by_token(&self, rows: &[usize]) -> Self {
        let Shape { next_n, heads, .. } = self.shape;
        let q = rows.iter().flat_map(|row| &self.q[row * heads * 128..][..heads * 128]);
        let weights = rows.iter().flat_map(|row| &self.weights[row * heads..][..heads]);
        Self {
            shape: Shape { next_n: 1, ..self.shape },
            q: q.copied().collect(),
            weights: weights.copied().collect(),
            lengths: rows.iter().map(|&row| self.lengths[row]).collect(),
            table: rows.iter().map(|row| self.table[row / next_n].clone()).collect(),
            pages: self.pages.clone(),
        }
    }

    /// A logit in float64, and the sum of its terms' sizes.
    fn logit(&self, row: usize, key: usize) -> (f64, f64) {
        let Shape { next_n, heads, page_size, .. } = self.shape;
        let page = usize::try_from(self.table[row / next_n][key / page_size]).ok();
        let page = page.and_then(|page| self.pages.get(page)).or(self.pages.last()).unwrap();
        let values = &page[key % page_size * 128..][..128];
        let scale: f32 =
            bytemuck::pod_read_unaligned(&page[page_size * 128 + key % page_size * 4..][..4]);
        let (mut logit, mut size) = (0.0, 0.0);
        for head in row * heads..(row + 1) * heads {
            let pairs = self.q[head * 128..].iter().zip(values);
            let products = pairs.map(|(&q, &k)| f64::from(from_e4m3(q) * from_e4m3(k)));
            let (dot, bound) = products.fold((0.0, 0.0), |sums, x| (sums.0 + x, sums.1 + x.abs()));
            let factor = f64::from(self.weights[head]) * f64::from(scale);
            logit += factor * f64::max(dot, 0.0);
            size += factor.abs() * bound;
        }
        (logit, size)
    }

    /// `q`, `kv_cache`, `weights`, `context_lens` and `block_table`, whose rows have a gap.
    pub fn upload(&self, device: &Device) -> ([Held; 5], [Tensor; 5]) {
        let Shape { next_n, heads, page_size, .. } = self.shape;
        let (batch, entries) = (self.table.len(), self.table[0].len());
        let table =
            Vec::from_iter(self.table.iter().flat_map(|row| row.iter().chain(&[-7]).copied()));
        let (pages, page_stride) = (self.pages.len(), self.pages[0].len());
        let held = [
            Held::new(device, DType::E4M3, &[batch, next_n, heads, 128], &self.q),
            Held::new(device, DType::U8, &[pages, page_stride], &self.pages.concat()),
            Held::new(device, DType::F32, &[batch * next_n, heads], &self.weights),
            Held::new(device, DType::I32, &[batch, next_n], &self.lengths),
            Held::new(device, DType::I32, &[table.len()], &table),
        ];
        let mut tensors = held.each_ref().map(|held| held.tensor);
        let page_strides = [page_stride as i64, 132, 132, 1];
        tensors[1] = held[1].view(&[pages, page_size, 1, 132], &page_strides, 0);
        tensors[4] = held[4].view(&[batch, entries], &[entries as i64 + 1, 1], 0);
        (held, tensors)
    }

    /// The bits of each row's logits. Fails if any other place is written.
    pub fn logits(&self, device: &Device, mode: Mode) -> Vec<Vec<u32>> {
        let (rows, stride) = (self.lengths.len(), self.shape.width + 3);
        let (_held, [q, cache, weights, lengths, table]) = self.upload(device);
        let out = Held::poisoned(device, DType::F32, &[rows, stride]);
        let logits = out.view(&[rows, self.shape.width], &[stride as i64, 1], 0);
        run(device, indexer_scores(mode, &q, &cache, &weights, &lengths, &table, &logits)).unwrap();
        Vec::from_iter(out.values::<u32>().chunks(stride).enumerate().map(|(row, bits)| {
            let (visible, beyond) = bits.split_at(self.count(row));
            assert!(beyond.iter().all(|&bits| bits == POISON), "{mode:?} wrote past row {row}");
            visible.to_vec()
        }))
    }
}

pub fn logits_follow_their_definition(device: &Device, inputs: &Inputs) {
    for mode in MODES {
        // Products are exact. Their float32 sums lose a few times 2^-24 of the terms' sizes.
        // Hopper's FP8 `wgmma` truncates them to about 14 bits, and on an H200 lost up to 1.2e-5.
        let is_wgmma = mode == Mode::Prefill && device.arithmetic().set == KernelSet::Sm90;
        let bound = if is_wgmma { 4e-5 } else { 1e-6 };
        for (row, logits) in inputs.logits(device, mode).iter().enumerate() {
            assert!(logits.iter().all(|&bits| f32::from_bits(bits).is_finite()), "{mode:?} {row}");
            // Of a long row, a sample and the end.
            let (count, step) = (logits.len(), (logits.len() / 200) | 1);
            for key in (0..count).step_by(step).chain(count.saturating_sub(40)..count) {
                let (got, (want, size)) = (f32::from_bits(logits[key]), inputs.logit(row, key));
                assert!(
                    (f64::from(got) - want).abs() <= bound * size,
                    "{mode:?} {:?}: {got} for {want} at key {key} of row {row}",
                    inputs.shape
                );
            }
        }
    }
}

pub fn lengths_and_pages_out_of_range_stay_within_the_tensors(device: &Device) {
    let shape = Shape { next_n: 1, heads: 8, page_size: 64, width: 150 };
    let mut inputs = Inputs::new(shape, &[i32::MIN, -4, 151, i32::MAX, 150]);
    inputs.table[4] = vec![-1, i32::MAX, inputs.pages.len() as i32];
    logits_follow_their_definition(device, &inputs);

    // Here the table is the shorter.
    let (_held, [q, cache, weights, lengths, mut table]) = inputs.upload(device);
    table.shape[1] = 2;
    for mode in MODES {
        let out = Held::poisoned(device, DType::F32, &[5, 150]);
        run(device, indexer_scores(mode, &q, &cache, &weights, &lengths, &table, &out.tensor))
            .unwrap();
        let written = |row: &[u32]| row.iter().filter(|&&bits| bits != POISON).count();
        assert_eq!(Vec::from_iter(out.values().chunks(150).map(written)), [0, 0, 128, 128, 128]);
    }
    selection_gives_what_its_halves_do(device, &inputs, 20);
}

pub fn a_rows_bits_do_not_depend_on_its_batch(device: &Device, heads: usize, longest: i32) {
    let shape = Shape { next_n: 3, heads, page_size: 64, width: longest as usize };
    let lengths = [longest - 2, longest - 1, longest, 70, 71, 72, longest, 0, longest - 9];
    let mut inputs = Inputs::new(shape, &lengths);
    // Two requests that differ in one late page must not share their keys.
    let late = longest as usize / 64 - 1;
    inputs.table[2] = inputs.table[0].clone();
    inputs.table[2][late] = (inputs.table[0][late] + 1) % SHARED_PAGES as i32;
    for mode in MODES {
        let together = inputs.logits(device, mode);
        for rows in [&[2][..], &[0, 1, 2, 3, 4, 5, 6, 7, 8], &[3, 0, 6, 8, 1, 2, 5]] {
            let apart = inputs.token_by_token(rows).logits(device, mode);
            for (&row, logits) in rows.iter().zip(apart) {
                assert!(logits == together[row], "{mode:?}: row {row} among {rows:?}");
            }
        }
    }
}

/// The positions of the `k` best in ascending order, and then -1.
fn best(scores: &[f32], k: usize) -> Vec<i32> {
    let mut positions = Vec::from_iter(0..scores.len() as i32);
    // The sort is stable, and `None` is the least.
    let rank = |position: i32| Some(scores[position as usize]).filter(|score| !score.is_nan());
    positions.sort_by(|&a, &b| rank(b).partial_cmp(&rank(a)).unwrap());
    positions.truncate(k);
    positions.sort();
    positions.resize(k, -1);
    positions
}

fn physical(positions: &[i32], pages: &[i32], page_size: usize) -> Vec<i32> {
    let page_size = page_size as i64;
    let index = |position: i64| {
        i64::from(pages[(position / page_size) as usize]) * page_size + position % page_size
    };
    let indices = positions.iter().map(|&at| if at < 0 { -1 } else { index(at.into()) });
    indices.map(|index| i32::try_from(index).unwrap_or(-1).max(-1)).collect()
}

/// The scores are `[rows, width]`, `stride` apart and `offset` into their memory.
pub fn top_k_is_exact_with_stable_ties(
    device: &Device,
    [width, stride, offset]: [usize; 3],
    page_size: usize,
    k: usize,
) {
    let random = Operands::new(&Device::cpu(), 2);
    let special = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1e-42];
    let (full, topk) = (width as i32, k as i32);
    let lengths = [full, full - 1, i32::MAX, full, full / 2 + 1, topk + 1, topk, 3, 0, -4];
    let count = |row: usize| lengths[row].clamp(0, full) as usize;
    let rows = Vec::from_iter((0..lengths.len()).map(|row| {
        Vec::from_iter((0..count(row)).map(|position| match row {
            1 => random.below(5) as f32,
            2 => position as f32,
            3 => special[random.below(special.len())],
            5 => f32::NAN,
            _ => random.normal(),
        }))
    }));
    // What lies beyond a row's length would win if it were read. The memory ends with the tensor.
    let mut spread = vec![f32::INFINITY; offset + (rows.len() - 1) * stride + width];
    for (row, scores) in rows.iter().enumerate() {
        spread[offset + row * stride..][..scores.len()].copy_from_slice(scores);
    }
    let pages = width.div_ceil(page_size);
    let table = Vec::from_iter((0..rows.len() / 2 * pages).map(|_| match random.below(9) {
        0 => -1 - random.below(3) as i32,
        1 => i32::MAX / page_size as i32 - 1 + random.below(2 + usize::from(page_size > 1)) as i32,
        _ => random.below(1 << 20) as i32,
    }));

    let memory = Held::new(device, DType::F32, &[spread.len()], &spread);
    let scores = memory.view(&[rows.len(), width], &[stride as i64, 1], offset);
    let counts = Held::new(device, DType::I32, &[rows.len() / 2, 2], &lengths);
    let page_table = Held::new(device, DType::I32, &[rows.len() / 2, pages], &table);
    let unwritten = vec![i32::MIN; rows.len() * k];
    let [indices, raw, plain] =
        [(); 3].map(|()| Held::new(device, DType::I32, &[rows.len(), k], &unwritten));
    let (paged, with_raw) = (Some(&page_table.tensor), Some(&raw.tensor));
    run(device, indexer_topk(&scores, &counts.tensor, paged, page_size, &indices.tensor, with_raw))
        .unwrap();
    let flat = counts.view(&[rows.len()], &[1], 0);
    run(device, indexer_topk(&scores, &flat, None, 0, &plain.tensor, None)).unwrap();
    let [indices, raw, plain] = [indices, raw, plain].map(|held| held.values::<i32>());
    for (row, scores) in rows.iter().enumerate() {
        let (positions, case) = (best(scores, k), format!("row {row} of {width}, top-{k}"));
        assert!(raw[row * k..][..k] == positions && plain[row * k..][..k] == positions, "{case}");
        let due = physical(&positions, &table[row / 2 * pages..], page_size);
        assert!(indices[row * k..][..k] == due, "the page transform of {case}");
    }
}

/// A call with few logits takes the halves themselves, so it is repeated with a wider table.
pub fn selection_gives_what_its_halves_do(device: &Device, inputs: &Inputs, k: usize) {
    assert_selection_matches_logits(device, inputs, k);
    let pages = (1 << 18) / (inputs.lengths.len() * inputs.shape.page_size) + 1;
    if inputs.table[0].len() < pages {
        let mut wide = inputs.clone();
        wide.table.iter_mut().for_each(|row| row.resize(pages, -1));
        assert_selection_matches_logits(device, &wide, k);
    }
}

fn assert_selection_matches_logits(device: &Device, inputs: &Inputs, k: usize) {
    // With no logits, the table alone bounds a length.
    let Shape { next_n, page_size, .. } = inputs.shape;
    let mut inputs = inputs.clone();
    inputs.shape.width = inputs.table[0].len() * page_size;
    for mode in MODES {
        let [indices, raw] = select(device, mode, &inputs.upload(device).1, k);
        for (row, logits) in inputs.logits(device, mode).iter().enumerate() {
            let positions = best(bytemuck::cast_slice(logits), k);
            let case = format!("{mode:?} {:?}: row {row}, top-{k}", inputs.shape);
            assert!(raw[row * k..][..k] == positions, "{case}");
            let due = physical(&positions, &inputs.table[row / next_n], page_size);
            assert!(indices[row * k..][..k] == due, "the page transform of {case}");
        }
    }
}

/// The physical indices, and the raw ones.
pub fn select(device: &Device, mode: Mode, tensors: &[Tensor; 5], k: usize) -> [Vec<i32>; 2] {
    let [q, cache, weights, lengths, table] = tensors;
    let shape = [weights.shape[0] as usize, k];
    let unwritten = vec![i32::MIN; shape[0] * k];
    let [indices, raw] = [(); 2].map(|()| Held::new(device, DType::I32, &shape, &unwritten));
    let (out, raw_out) = (&indices.tensor, Some(&raw.tensor));
    run(device, indexer_select(mode, q, cache, weights, lengths, table, out, raw_out)).unwrap();
    [indices.values(), raw.values()]
}

/// With the widest table, 16 rows' logits fill the workspace, which here cuts a request in two.
pub fn rows_beyond_the_workspace_take_another_turn(device: &Device, mode: Mode) {
    let shape = Shape { next_n: 6, heads: 8, page_size: 128, width: 256 };
    let mut inputs = Inputs::new(shape, &Vec::from_iter(130..148));
    let narrow = select(device, mode, &inputs.upload(device).1, 20);
    inputs.table.iter_mut().for_each(|row| row.resize((1 << 23) / 128, -1));
    assert_eq!(select(device, mode, &inputs.upload(device).1, 20), narrow);
}
