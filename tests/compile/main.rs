//! Every kernel that the real model uses, built for both architectures. Needs NVRTC, nvdisasm and no
//! GPU.

mod eager;
mod params;
mod sass;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use half::bf16;
use lockstream::Recording;
use lockstream::device::{
    Arithmetic, Capacity, Compiled, KernelSet, KernelSpec, MAX_SHARED_BYTES, Nvrtc,
    SM90_SHARED_BYTES, shared_bytes_of,
};
use lockstream::engine::rehearse;
use lockstream::engine::{Budget, Options};
use lockstream::executor::ExecutorOptions;
use lockstream::format::WeightFormat;
use lockstream::kernels::gemm::{Primitive, try_primitive};
use lockstream::kernels::kv_cache::checksum;
use lockstream::kernels::memory::read_all;
use lockstream::kernels::speculative::scripted_drafts;
use lockstream::kernels::{
    BlockLayout, CacheRows, Experts, INDEX_DIM, IndexQueries, Paged, ROPE_DIM, Routing, RowFormat,
    Weights, indexer_scores, routed_experts,
};
use lockstream::models::{Checkpoint, Config, DraftModel};
use lockstream::speculative::Algorithm;
use lockstream::{Device, Family, Result};
use rayon::prelude::*;

use sass::Sass;

/// An H200, and an RTX PRO 6000: the multiprocessors, which tiles follow; the kernel sets; and the
/// numbers of ranks.
const GPUS: [(&str, usize, &[KernelSet], &[usize]); 2] = [
    ("sm_90a", 132, &[KernelSet::Portable, KernelSet::Sm90], &[1, 2, 4, 8]),
    ("sm_120f", 188, &[KernelSet::Portable, KernelSet::Native], &[1, 2, 4, 8]),
];

/// The kernels that a step spends its time in.
const PRODUCTS: [&str; 21] = [
    "linear",
    "linear_prefill",
    "linear_sm90",
    "scaled_linear",
    "norm_linear",
    "expert_linear",
    "expert_prefill",
    "expert_prefill_sm90",
    "expert_decode",
    "route_expert_decode",
    "hc_project",
    "indexer_scores",
    "indexer_select",
    "indexer_prefill",
    "mqa_logits",
    "mqa_logits_prefill",
    "mqa_select",
    "attention_decode",
    "attention_prefill",
    "indexed_attention_decode",
    "indexed_attention_prefill",
];

/// Every bucket of a rank of Pro on two machines, where the experts' width alternates by layer.
fn record_pro(gpu: &Device) {
    let mut config = Checkpoint::open_dummy(Path::new("configs/pro")).unwrap().config().clone();
    config.num_hidden_layers = 5;
    config.compress_ratios.truncate(5);
    let (checkpoint, mut options) = (Checkpoint::dummy(config), Options::default());
    (options.parallelism.ranks, options.parallelism.nodes.count) = (16, 2);
    let device = gpu.with_arithmetic(Arithmetic::of(KernelSet::Native));
    let capacity = Capacity { total: 96 << 30, free: 96 << 30 };
    let limits = Budget::new(&device, capacity, &checkpoint, &options).unwrap().limits;
    rehearse(&device, &checkpoint, &options, limits, &|_| ()).unwrap();
}

/// DSpark on a rank of four. It shares most of its kernels with the model and MTP.
fn record_dspark(gpu: &Device, flash: &Config) {
    let config = Config { draft_model: Some(DraftModel::dspark_for(flash)), ..flash.clone() };
    let (checkpoint, mut options) = (Checkpoint::dummy(config), Options::default());
    options.parallelism.ranks = 4;
    let device = gpu.with_arithmetic(Arithmetic::of(KernelSet::Native));
    let capacity = Capacity { total: 96 << 30, free: 96 << 30 };
    let limits = Budget::new(&device, capacity, &checkpoint, &options).unwrap().limits;
    rehearse(&device, &checkpoint, &options, limits, &|_| ()).unwrap();
}

/// The kernels of every bucket of Flash, with both formats of experts and of
/// index keys.
fn real_kernels(multiprocessors: usize, sets: &[KernelSet], ranks: &[usize]) -> Vec<KernelSpec> {
    let gpu = Device::dry_gpu(multiprocessors);
    let mut config = Checkpoint::open_dummy(Path::new("configs/flash")).unwrap().config().clone();
    // The first five layers have every kind of attention and of routing.
    config.num_hidden_layers = 5;
    config.compress_ratios.truncate(5);
    for (&set, other_formats) in sets.iter().flat_map(|set| [(set, false), (set, true)]) {
        let device = gpu.with_arithmetic(Arithmetic { set, fp4_activations: other_formats });
        config.nvfp4_experts = other_formats;
        let checkpoint = Checkpoint::dummy(config.clone());
        let mut options = Options {
            executor: ExecutorOptions { fp8_index_keys: other_formats, ..Default::default() },
            ..Options::default()
        };
        if other_formats {
            options.speculation.algorithm = Algorithm::PromptLookup;
        }
        let capacity = Capacity { total: 96 << 30, free: 96 << 30 };
        for &ranks in ranks {
            options.parallelism.ranks = ranks;
            let limits = Budget::new(&device, capacity, &checkpoint, &options).unwrap().limits;
            rehearse(&device, &checkpoint, &options, limits, &|_| ()).unwrap();
        }
    }
    if sets.contains(&KernelSet::Native) {
        record_pro(&gpu);
        record_dspark(&gpu, &config);
        eager::record_native_calls(&gpu.with_arithmetic(Arithmetic::of(KernelSet::Native)))
            .unwrap();
    }
    if sets.contains(&KernelSet::Sm90) {
        eager::record_native_calls(&gpu.with_arithmetic(Arithmetic::of(KernelSet::Sm90))).unwrap();
    }
    record_what_only_benchmarks_use(&gpu).unwrap();
    record_what_only_the_library_uses(&gpu).unwrap();
    record_what_only_kv_transfers_use(&gpu).unwrap();
    eager::record_calls(&gpu).unwrap();
    for &set in sets {
        eager::record_prefill_projections(&gpu.with_arithmetic(Arithmetic::of(set))).unwrap();
        record_experts_in_a_checkpoints_order(
            &gpu.with_arithmetic(Arithmetic::of(set)),
            Family::Prefill,
            4096,
        )
        .unwrap();
        let set = if set == KernelSet::Native { set } else { KernelSet::Emulation };
        let mut rec = Recording::new(&gpu, Family::Prefill).unwrap();
        Primitive::ALL.iter().for_each(|&primitive| {
            _ = try_primitive(&mut rec, &gpu, (primitive, set, false)).unwrap()
        });
    }
    gpu.kernels().unwrap().specs()
}

fn record_experts_in_a_checkpoints_order(
    device: &Device,
    family: Family,
    rows: usize,
) -> Result<()> {
    let mut rec = Recording::<bf16>::new(device, family)?;
    let stack = |shape| Weights::zeros(device, "experts", WeightFormat::Mxfp4, shape);
    let experts = Experts::new(stack([256, 2, 2048, 4096])?, stack([256, 1, 4096, 2048])?, 10.0);
    let routing = Routing::new(rec.scratch("ids", rows, 6), rec.scratch("shares", rows, 6));
    let (x, mut out) = (rec.scratch("x", rows, 4096), rec.scratch("out", rows, 4096));
    routed_experts(&mut rec, &x, &routing, &experts, &mut out)
}

fn record_what_only_benchmarks_use(device: &Device) -> Result<()> {
    record_experts_in_a_checkpoints_order(device, Family::Decode, 1)?;
    let mut rec = Recording::<bf16>::new(device, Family::Decode)?;
    let (out, mut folds) = (rec.scratch::<bf16>("out", 1, 4096), rec.scratch("folds", 1, 1));
    let (samples, scripts) = (rec.scratch("samples", 1, 1), rec.scratch("scripts", 1, 1));
    let mut drafts = rec.scratch("drafts", 1, 1);
    scripted_drafts(&mut rec, &samples, &scripts, &mut drafts)?;
    read_all(&mut rec, out.buffer(), &mut folds)
}

fn record_what_only_the_library_uses(device: &Device) -> Result<()> {
    let mut rec = Recording::<bf16>::new(device, Family::Decode)?;
    let (rows, table) = (rec.scratch("rows", 1, 1), rec.scratch("table", 1, 1));
    let (heads, weights) = (rec.scratch("heads", 1, 64 * INDEX_DIM), rec.scratch("weights", 1, 64));
    let (rope, mut scores) = (rec.scratch("rope", 1, ROPE_DIM), rec.scratch("scores", 1, 64));
    for format in [RowFormat::KeyBf16, RowFormat::KeyFp8] {
        let layout = BlockLayout::new(format, 64);
        let pages = CacheRows::new(&rec.scratch("pool", 1, layout.bytes()), 0, layout)?;
        let (queries, keys) =
            (IndexQueries::new(&heads, &weights, &rope), Paged::new(&table, &pages));
        indexer_scores(&mut rec, &rows, queries, keys, 0, &mut scores)?;
    }
    Ok(())
}

fn record_what_only_kv_transfers_use(device: &Device) -> Result<()> {
    let mut rec = Recording::<bf16>::new(device, Family::Decode)?;
    let (pool, units) = (rec.scratch("pool", 1, 128), rec.scratch("units", 1, 1));
    let (components, mut sums) = (rec.scratch("components", 1, 1), rec.scratch("sums", 1, 1));
    checksum(&mut rec, &pool, &units, &components, &mut sums)
}

/// The number before `unit` in the assembler's report; zero if it says nothing of it.
fn reported(log: &str, unit: &str) -> usize {
    let before = log.split_once(unit).and_then(|(text, _)| text.split_whitespace().last());
    before.map_or(0, |number| number.parse().unwrap())
}

/// The instruction that a kernel of the native set, or of Hopper's, is there for, as the disassembler
/// spells it.
fn intended_instruction(spec: &KernelSpec) -> Option<&'static str> {
    if let Some(encodings) = spec.config["encodings"].as_object() {
        let mut encodings = encodings.values();
        let has_fp4 =
            encodings.any(|one| one["primitives"] == "Native" && one["format"] == "Nvfp4");
        return has_fp4.then_some("F2FP.SATFINITE.E2M1.F32");
    }
    let config = spec.config.get("gemm").unwrap_or(&spec.config);
    match spec.name {
        "linear_sm90" if config["fp8_x"] == true => return Some("QGMMA"),
        "expert_prefill_sm90" if config["format"] == "Mxfp4" => return Some("QGMMA"),
        "linear_sm90" | "expert_prefill_sm90" => return Some("HGMMA"),
        name if name.ends_with("_sm90") => return Some("GMMA"),
        name if PRODUCTS.contains(&name) && config["primitives"] == "Sm90" => return Some("GMMA"),
        _ => {}
    }
    config.get("primitives").filter(|&set| set == "Native")?;
    match (spec.name, config.get("primitive").or(config.get("format"))?.as_str()?) {
        (_, "ToE2m1") => Some("F2FP.SATFINITE.E2M1.F32"),
        (_, "KeyFp8" | "E4m3") => Some("QMMA.16832.F32.E4M3.E4M3"),
        (_, "Fp8" | "Mxfp8") => Some("QMMA.SF.16832.F32.E4M3.E4M3.E8"),
        (_, "Mxfp4") => Some("QMMA.SF.16832.F32.E2M1.E4M3.E8"),
        (_, "Nvfp4") => Some("OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"),
        _ => panic!("{spec} has no use for the native set"),
    }
}

/// The assembler's report on a kernel, and its machine code.
struct Built {
    log: String,
    listing: String,
}

/// Builds and disassembles a kernel, unless an earlier run left the result under the kernel's key.
fn build(nvrtc: &Nvrtc, spec: &KernelSpec, architecture: &str) -> Result<Built> {
    let kept = kept_folder(architecture).join(nvrtc.cache_key(spec, architecture));
    if let Some((log, listing)) =
        std::fs::read_to_string(&kept).unwrap_or_default().split_once('\0')
    {
        return Ok(Built { log: log.into(), listing: listing.into() });
    }
    let Compiled { cubin, log } = nvrtc.compile(spec, architecture)?;
    let log = format!("{log}\n{} bytes dynamic", shared_bytes_of(&cubin));
    let file = tempfile::NamedTempFile::new_in(kept_folder(architecture)).unwrap();
    std::fs::write(&file, cubin).unwrap();
    let output = Command::new("nvdisasm")
        .args(["-c", "-ndf"])
        .arg(file.path())
        .output()
        .expect("nvdisasm runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let listing = sass::listing(&String::from_utf8(output.stdout).unwrap());
    std::fs::write(&file, format!("{log}\0{listing}")).unwrap();
    file.persist(kept).unwrap();
    Ok(Built { log, listing })
}

fn kept_folder(architecture: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(architecture)
}

fn faults(spec: &KernelSpec, Built { log, listing }: &Built, is_sm120: bool) -> Vec<String> {
    let is_product = spec.parts().any(|part| PRODUCTS.contains(&part.name));
    let shared = reported(log, " bytes dynamic") + reported(log, " bytes smem");
    let (registers, spilled) = (reported(log, " registers"), reported(log, " bytes spill stores"));
    let missing = intended_instruction(spec)
        .filter(|&wanted| !listing.contains(wanted) || listing.contains("HMMA"));
    let sources = Vec::from_iter(spec.parts().map(|part| part.file().contents_utf8().unwrap()));
    // Each architecture has the argument at a place of its own in constant bank 0.
    let pointers = params::pointers_of(&sources, if is_sm120 { 0x380 } else { 0x210 });
    let code = Sass::parse(listing);
    [
        (shared > if listing.contains("GMMA") { SM90_SHARED_BYTES } else { MAX_SHARED_BYTES })
            .then(|| format!("takes {shared} bytes of shared memory")),
        (registers == 0).then(|| format!("has no report:\n{log}")),
        (registers * spec.threads() > 1 << 16)
            .then(|| format!("takes {registers} registers a thread")),
        (is_sm120 && is_product && spilled > 0).then(|| format!("spills {spilled} bytes")),
        log.contains("warning").then(|| format!("draws a warning:\n{log}")),
        log.contains("are serialized").then(|| format!("waits for each wgmma:\n{log}")),
        (is_product && !listing.contains("MMA.")).then(|| "has no mma".into()),
        missing.map(|wanted| format!("does not do its work with {wanted}")),
        code.unset_reads().into_iter().next(),
        code.early_accesses(&pointers).into_iter().next(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Without this, a kernel that had lost its native form would have no instruction to lack.
#[test]
fn the_native_set_reaches_every_kernel_that_it_is_meant_for() {
    let specs = real_kernels(188, &[KernelSet::Native], &[4]);
    let native = specs.iter().filter(|spec| spec.name != "try_primitive");
    let found = native.filter_map(|spec| Some((spec.name, intended_instruction(spec)?)));
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(found)),
        [
            ("expert_linear", "QMMA.SF.16832.F32.E2M1.E4M3.E8"),
            ("expert_prefill", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"),
            ("expert_prefill", "QMMA.SF.16832.F32.E2M1.E4M3.E8"),
            ("hc_pre_mix", "F2FP.SATFINITE.E2M1.F32"),
            ("indexer_prefill", "QMMA.16832.F32.E4M3.E4M3"),
            ("linear", "QMMA.SF.16832.F32.E4M3.E4M3.E8"),
            ("linear_prefill", "QMMA.SF.16832.F32.E4M3.E4M3.E8"),
            ("mqa_logits_prefill", "QMMA.16832.F32.E4M3.E4M3"),
            ("quantise", "F2FP.SATFINITE.E2M1.F32"),
            ("scaled_linear", "QMMA.SF.16832.F32.E4M3.E4M3.E8"),
        ]
    );
}

#[test]
fn hoppers_set_takes_every_kind_of_prefill_gemm_to_wgmma() {
    let specs = real_kernels(132, &[KernelSet::Sm90], &[4]);
    let gemms = specs
        .iter()
        .filter(|spec| spec.name.starts_with("linear") || spec.name.starts_with("expert"));
    let found = gemms.filter_map(|spec| {
        Some((spec.name, spec.config["gemm"]["format"].as_str()?, intended_instruction(spec)?))
    });
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(found)),
        [
            ("expert_prefill_sm90", "Mxfp4", "QGMMA"),
            ("expert_prefill_sm90", "Nvfp4", "HGMMA"),
            ("linear_sm90", "Bf16", "HGMMA"),
            ("linear_sm90", "Fp8", "HGMMA"),
            ("linear_sm90", "Fp8", "QGMMA"),
            ("linear_sm90", "Fp8FloatScales", "QGMMA"),
        ]
    );
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn every_kernel_builds_at_the_real_shapes_within_sm120s_means() {
    let nvrtc = Nvrtc::open().unwrap();
    let mut unbuilt = BTreeSet::from_iter(KernelSpec::files().map(|(name, _)| name));
    assert_eq!(unbuilt.len(), KernelSpec::files().count(), "two kernels have one name");
    let mut found = Vec::new();
    for (architecture, multiprocessors, sets, ranks) in GPUS {
        let specs = real_kernels(multiprocessors, sets, ranks);
        unbuilt
            .retain(|name| specs.iter().flat_map(KernelSpec::parts).all(|spec| spec.name != *name));
        std::fs::create_dir_all(kept_folder(architecture)).unwrap();
        let keys = HashSet::<String>::from_iter(
            specs.iter().map(|spec| nvrtc.cache_key(spec, architecture)),
        );
        for file in std::fs::read_dir(kept_folder(architecture)).unwrap().map(|file| file.unwrap())
        {
            if !keys.contains(file.file_name().to_str().unwrap()) {
                std::fs::remove_file(file.path()).unwrap();
            }
        }
        let check = |spec: &KernelSpec| match build(&nvrtc, spec, architecture) {
            Ok(built) => faults(spec, &built, architecture == "sm_120f")
                .iter()
                .map(|f| format!("{spec} {f}"))
                .collect(),
            Err(error) => vec![error.to_string()],
        };
        found.par_extend(
            specs.par_iter().flat_map(check).map(|fault| format!("{architecture} {fault}")),
        );
        println!("{} kernels built for {architecture}", specs.len());
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
    assert_eq!(unbuilt, BTreeSet::new());
}

fn cuda_files() -> impl Iterator<Item = (PathBuf, String)> {
    let list = |folder| std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let read = |file: PathBuf| (file.clone(), std::fs::read_to_string(file).unwrap());
    list(PathBuf::from("cuda")).flat_map(list).map(read)
}

/// The compiler may move such a load above the wait, so it is for weights only.
#[test]
fn only_the_one_function_for_weights_promises_that_memory_is_constant() {
    let mut uses = Vec::new();
    for (file, text) in cuda_files() {
        let promises =
            |line: &&str| ["__ldg", "__restrict", ".nc"].iter().any(|word| line.contains(word));
        uses.extend(text.lines().filter(promises).map(|line| format!("{}:{line}", file.display())));
    }
    assert_eq!(uses, ["cuda/arch/ptx.cuh:  return __ldg(from);"]);
}

#[test]
fn a_kernel_depends_only_on_the_files_that_it_includes() {
    let mut specs = real_kernels(188, &[KernelSet::Portable], &[4]);
    specs.iter_mut().for_each(|spec| spec.spare.clear());
    let users = |file| {
        BTreeSet::from_iter(
            specs.iter().filter(|spec| spec.includes().contains_key(file)).map(|spec| spec.name),
        )
    };
    assert_eq!(
        Vec::from_iter(users("gemm/prefill_math.cuh")),
        [
            "expert_decode",
            "expert_linear",
            "expert_prefill",
            "linear",
            "linear_prefill",
            "norm_linear",
            "route_expert_decode",
            "scaled_linear"
        ]
    );
    assert_eq!(
        Vec::from_iter(users("indexer/topk.cuh")),
        ["indexer_select", "indexer_topk", "mqa_select", "topk_transform"]
    );
}

/// Any decode kernel may share a launch at some shape, and then has its place only as arguments.
#[test]
fn only_a_kernels_body_reads_its_place_in_the_grid() {
    // These two stand for the whole launch.
    let is_exempt = |file: &Path| ["ptx.cuh", "parts.cuh"].iter().any(|name| file.ends_with(name));
    for (file, text) in cuda_files().filter(|(file, _)| !is_exempt(file)) {
        let before = text.split_once("\nKERNEL(").map_or(&*text, |(before, _)| before);
        assert!(!before.contains("blockIdx") && !before.contains("gridDim"), "{}", file.display());
    }
}
