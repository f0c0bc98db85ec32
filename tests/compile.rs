//! Every kernel that the real model uses, built for both architectures. Needs NVRTC and no GPU.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use half::bf16;
use lockstream::internals::ops::*;
use lockstream::internals::*;
use rayon::prelude::*;

/// An H200's, and an RTX PRO 6000's. Tiles follow the number of multiprocessors.
const CARDS: [(&str, usize); 2] = [("sm_90a", 132), ("sm_120f", 188)];

/// The kernels of every bucket of Flash, on any number of ranks, with both formats of experts and of
/// index keys.
fn real_kernels(multiprocessors: usize) -> BTreeSet<KernelSpec> {
    let device = Device::dry_gpu(multiprocessors);
    let mut config = Checkpoint::open_dummy(Path::new("configs/flash")).unwrap().config().clone();
    // The first five layers have every kind of attention and of routing.
    config.num_hidden_layers = 5;
    config.compress_ratios.truncate(5);
    for other_formats in [false, true] {
        config.nvfp4_experts = other_formats;
        let checkpoint = Checkpoint::dummy(config.clone());
        let mut options = Options { fp8_index_keys: other_formats, ..Options::default() };
        let capacity = Capacity { total: 96 << 30, free: 96 << 30 };
        for ranks in [1, 2, 4, 8] {
            options.parallelism.ranks = ranks;
            let limits = Budget::new(&device, capacity, &checkpoint, &options).unwrap().limits;
            Blueprint::new(&device, &checkpoint, &options, limits, &|_| ()).unwrap();
        }
    }
    record_what_only_benchmarks_use(&device).unwrap();
    record_what_only_handovers_use(&device).unwrap();
    device.kernels().unwrap().specs().into_iter().collect()
}

fn record_what_only_benchmarks_use(device: &Device) -> Result<()> {
    let mut rec = Recording::<bf16>::new(device, Family::Decode)?;
    let stack = |shape| Weights::zeros(device, "experts", WeightFormat::Mxfp4, shape);
    let experts = Experts::new(stack([256, 2, 2048, 4096])?, stack([256, 1, 4096, 2048])?, 10.0);
    let routing = Routing::new(rec.scratch("ids", 1, 6), rec.scratch("shares", 1, 6));
    let (x, mut out, mut folds) =
        (rec.scratch("x", 1, 4096), rec.scratch("out", 1, 4096), rec.scratch("folds", 1, 1));
    routed_experts(&mut rec, &x, &routing, &experts, &mut out)?;
    read_all(&mut rec, out.buffer(), &mut folds)
}

fn record_what_only_handovers_use(device: &Device) -> Result<()> {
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

/// An instruction that some thread can reach before it has waited for the kernel's producers, and
/// that it must not: a return, or a use of global memory other than a load of weights.
fn before_the_wait(ptx: &str) -> Option<&str> {
    let body = &ptx[ptx.find(".entry").unwrap()..];
    let lines: Vec<&str> = body.lines().map(str::trim).collect();
    let (mut pending, mut seen) = (vec![0], HashSet::new());
    while let Some(at) = pending.pop() {
        if !seen.insert(at) {
            continue;
        }
        let words: Vec<&str> =
            lines[at].split([' ', '\t', ';']).filter(|w| !w.is_empty()).collect();
        let guarded = words.first().is_some_and(|word| word.starts_with('@'));
        let opcode = words.get(usize::from(guarded)).copied().unwrap_or_default();
        let parts: Vec<&str> = opcode.split('.').collect();
        let own_memory =
            ["shared", "param", "local", "const", "nc"].iter().any(|p| parts.contains(p));
        match parts[0] {
            "griddepcontrol" if parts[1] == "wait" && !guarded => continue,
            "ret" | "exit" | "call" => return Some(lines[at]),
            "ld" | "st" | "atom" | "red" if !own_memory => return Some(lines[at]),
            "bra" => {
                let label = format!("{}:", words.last().unwrap());
                pending.push(lines.iter().position(|line| *line == label).unwrap());
                if !guarded {
                    continue;
                }
            }
            _ => {}
        }
        pending.push(at + 1);
    }
    None
}

fn faults(spec: &KernelSpec, compiled: &Compiled) -> Vec<String> {
    let (log, ptx) = (&compiled.log, &compiled.ptx);
    let shared = spec.shared_bytes + reported(log, " bytes smem");
    let products = [
        "linear",
        "expert_linear",
        "hc_project",
        "indexer_scores",
        "attention_odds",
        "attention_values",
    ];
    [
        (shared > MAX_SHARED_BYTES).then(|| format!("takes {shared} bytes of shared memory")),
        (reported(log, " registers") == 0).then(|| format!("has no report:\n{log}")),
        log.contains("warning").then(|| format!("draws a warning:\n{log}")),
        (products.contains(&spec.name) && !ptx.contains("mma.sync")).then(|| "has no mma".into()),
        before_the_wait(ptx).map(|line| format!("reaches `{line}` before its wait")),
    ]
    .into_iter()
    .flatten()
    .collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_builds_at_the_real_shapes_within_sm120s_means() {
    let nvrtc = Nvrtc::open().unwrap();
    let files = std::fs::read_dir("cuda").unwrap().map(|file| file.unwrap().path());
    let kernels: BTreeSet<String> = (files.filter(|path| path.extension().unwrap() == "cu"))
        .map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned())
        .collect();
    for (architecture, multiprocessors) in CARDS {
        let specs = real_kernels(multiprocessors);
        assert_eq!(specs.iter().map(|spec| spec.name.to_owned()).collect::<BTreeSet<_>>(), kernels);
        let check = |spec: &KernelSpec| match nvrtc.compile(spec, architecture) {
            Ok(compiled) => faults(spec, &compiled).iter().map(|f| format!("{spec} {f}")).collect(),
            Err(error) => vec![error.to_string()],
        };
        let found: Vec<String> = specs.par_iter().flat_map(check).collect();
        assert!(found.is_empty(), "on {architecture}:\n{}", found.join("\n"));
        println!("{} kernels built for {architecture}", specs.len());
    }
}

#[test]
fn a_path_around_the_wait_is_found() {
    let kernel = |prologue: &str| {
        format!(
            ".entry k()\n{{\n{prologue}\ngriddepcontrol.wait;\nst.global.u32 [%rd1], %r1;\n$END:\nret;\n}}"
        )
    };
    assert_eq!(before_the_wait(&kernel("ld.global.nc.u8 %r1, [%rd2];")), None);
    assert_eq!(before_the_wait(&kernel("@%p1 bra $END;")), Some("ret;"));
    assert_eq!(before_the_wait(&kernel("ld.u32 %r1, [%rd2];")), Some("ld.u32 %r1, [%rd2];"));
}

/// The compiler may move such a load above the wait, so it is for weights only.
#[test]
fn only_the_one_function_for_weights_promises_that_memory_is_constant() {
    let mut uses = Vec::new();
    for file in std::fs::read_dir("cuda").unwrap().map(|file| file.unwrap().path()) {
        let text = std::fs::read_to_string(&file).unwrap();
        let promises =
            |line: &&str| ["__ldg", "__restrict", ".nc"].iter().any(|word| line.contains(word));
        uses.extend(text.lines().filter(promises).map(|line| format!("{}:{line}", file.display())));
    }
    assert_eq!(uses, ["cuda/ptx.cuh:  return __ldg(from);"]);
}
