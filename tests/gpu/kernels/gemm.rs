use std::thread;

use half::bf16;
use lockstream::format::{Rounding, to_e4m3};
use lockstream::kernels::Weights;
use lockstream::kernels::cases::{FLOAT32, FP8_WGMMA};
use lockstream::kernels::gemm::cases::*;
use lockstream::kernels::gemm::{linear_parts, norm_linear, rms_norm};

use super::*;

fn token_counts() -> impl Strategy<Value = usize> {
    prop_oneof![1..=9usize, 1..=300usize]
}

#[test]
#[ignore = "needs a GPU"]
fn a_bf16_projection_takes_any_number_of_outputs() {
    let outputs = prop_oneof![8..=70usize, 8..=9000usize];
    let shapes = (families(), token_counts(), widths(2048), outputs, any::<bool>());
    assert_matches_reference(12, shapes, |on, &(family, tokens, inputs, outputs, wide)| {
        let weights = on.weights(WeightFormat::Bf16, [1, 1, outputs, inputs], 1.0);
        projection(on, family, &on.values(tokens, inputs), &weights, wide)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_fp8_projection_gives_each_group_its_own_inputs() {
    let shapes = (
        families(),
        token_counts(),
        widths(4096),
        widths(2048),
        one_of(&[1, 1, 2, 8]),
        any::<bool>(),
    );
    assert_every_set_matches(12, shapes, |on, &(family, tokens, inputs, outputs, groups, wide)| {
        let weights = on.weights(WeightFormat::Fp8, [1, 1, groups * outputs, inputs], 1.0);
        projection(on, family, &on.values(tokens, groups * inputs), &weights, wide)
    });
}

/// One product rounds its tokens exactly as the reference does, so nothing but the sum may differ.
#[test]
#[ignore = "needs a GPU"]
fn a_prompt_meets_every_format_in_every_tile() {
    use WeightFormat::*;
    for format in [Bf16, Fp8, Mxfp4, Nvfp4] {
        for (tokens, outputs) in
            [(5, 128), (30, 6400), (60, 12800), (100, 384), (700, 1024), (700, 4224)]
        {
            assert_every_set_matches(1, widths(640), |on, &inputs| {
                let weights = on.weights(format, [1, 1, outputs, inputs], 1.0);
                // Runs of different sizes get different scales.
                let value = |i: usize| bf16::from_f32(on.normal() * (1 << (i / 48 % 5)) as f32);
                let x = on.upload(inputs, &Vec::from_iter((0..tokens * inputs).map(value)));
                let mut outputs = projection(on, Family::Prefill, &x, &weights, true);
                // After a run of large values, FP8 `wgmma` cuts small products to that sum's last bit.
                if outputs[0].tolerance == FP8_WGMMA {
                    outputs[0].tolerance *= 4.0;
                }
                outputs
            });
        }
    }
}

/// No instruction drops a bit of such sums, so every set is held to float32's tolerance.
#[test]
#[ignore = "needs a GPU"]
fn whole_numbers_are_summed_without_loss() {
    assert_every_set_matches(1, Just((150, 384, 640)), |on, &(tokens, outputs, inputs)| {
        let mut weights = on.weights(WeightFormat::Fp8, [1, 1, outputs, inputs], 1.0);
        let code = |_| to_e4m3(on.below(7) as f32 - 3.0);
        weights.values = on.upload(inputs, &Vec::from_iter((0..outputs * inputs).map(code)));
        let x = on.whole_values(tokens, inputs);
        vec![Output {
            tolerance: FLOAT32,
            ..projection(on, Family::Prefill, &x, &weights, true).remove(0)
        }]
    });
}

/// The many rows take the tallest tiles, several to a block. On Hopper those come in pairs, if the
/// outputs allow.
#[test]
#[ignore = "needs a GPU"]
fn a_prompts_first_rows_get_the_same_bits_without_the_others() {
    use {
        Rounding::None as Plain,
        WeightFormat::{Bf16, Fp8},
    };
    for case in [(Fp8, Rounding::Fp8, 8192, 1), (Fp8, Plain, 8192, 2), (Bf16, Plain, 8288, 1)] {
        assert_every_set_matches(1, Just(case), |on, &(format, rounding, outputs, groups)| {
            let mut weights = on.weights(format, [1, 1, outputs, 384], 1.0);
            weights.rounding = rounding;
            let x = on.values(1000, groups * 384);
            let [all, first] = [1000, 37].map(|rows| {
                projection(on, Family::Prefill, &x.view(0..rows), &weights, true).remove(0)
            });
            vec![Output::agreement("the first rows", &first, &all), all]
        });
    }
}

/// The many rows take square warps, with two splits and with four.
#[test]
#[ignore = "needs a GPU"]
fn a_decode_row_gets_the_same_bits_among_hundreds() {
    for shape in [(8192, 1024), (4096, 2048)] {
        assert_matches_reference(1, Just(shape), |on, &(outputs, inputs)| {
            let weights = on.weights(WeightFormat::Fp8, [1, 1, outputs, inputs], 1.0);
            let x = on.values(250, inputs);
            let [all, first] = [250, 37].map(|rows| {
                projection(on, Family::Decode, &x.view(0..rows), &weights, true).remove(0)
            });
            vec![Output::agreement("the first rows", &first, &all), all]
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_prompt_meets_the_shared_expert() {
    let shape = Just((Family::Prefill, 1100, 256, 2048));
    assert_every_set_matches(1, shape, |on, &shape| shared_expert(on, shape));
}

/// A race in the copy pipeline would show only now and then.
#[test]
#[ignore = "needs a GPU"]
fn a_tile_gives_the_same_bits_every_time() {
    let sets =
        [KernelSet::Portable].into_iter().chain(crate::gpu().is_sm90().then_some(KernelSet::Sm90));
    let shapes = [(1536, 4096, 1), (32768, 1024, 1), (8192, 4096, 8), (4096, 8192, 1)];
    for (set, (outputs, inputs, groups)) in sets.flat_map(|set| shapes.map(|shape| (set, shape))) {
        let on = Operands::new(&crate::gpu().with_arithmetic(Arithmetic::of(set)), 0);
        let weights = on.weights(WeightFormat::Fp8, [1, 1, outputs, inputs], 1.0);
        let x = on.values(145, groups * inputs);
        let once = || projection(&on, Family::Prefill, &x, &weights, false).remove(0);
        let first = once();
        for _ in 0..100 {
            Output { tolerance: 0.0, ..once() }.compare(&first).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_cluster_shares_the_sum_of_a_short_wide_matrix() {
    use WeightFormat::{Bf16, Fp8};
    for (format, outputs, inputs) in [(Bf16, 256, 4096), (Bf16, 36, 7168), (Fp8, 4096, 8192)] {
        assert_matches_reference(3, prop_oneof![1..=9usize, 1..=130usize], |on, &tokens| {
            let weights = on.weights(format, [1, 1, outputs, inputs], 1.0);
            projection(on, Family::Decode, &on.values(tokens, inputs), &weights, true)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn stacked_projections_each_get_their_own_rows() {
    let shapes = (
        families(),
        token_counts(),
        widths(4096),
        widths(2048),
        widths(512),
        prop_oneof![Just(64), 4..=70usize],
    );
    assert_every_set_matches(6, shapes, |on, &(family, tokens, inputs, first, second, third)| {
        let weights = on.weights(WeightFormat::Bf16, [1, 1, first + second + third, inputs], 1.0);
        let mut outs = [first, second, third].map(|width| on.poisoned::<f32>(tokens, width));
        on.run(family, |rec| linear_parts(rec, &on.values(tokens, inputs), &weights, &mut outs));
        outs.iter().map(|out| Output::of("out", on, out, FLOAT32)).collect()
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_shared_expert_is_clamped() {
    let shapes = (families(), token_counts(), widths(4096), widths(3072));
    assert_every_set_matches(8, shapes, |on, &shape| shared_expert(on, shape));
}

/// Against the unit vectors, a product is the weights themselves, with no sum to excuse an error.
#[test]
#[ignore = "needs a GPU"]
fn every_code_and_scale_is_widened_exactly() {
    let unit: Vec<bf16> = (0..128 * 128).map(|i| bf16::from(u8::from(i % 129 == 0))).collect();
    let finite_e4m3 = |i: usize| if i % 128 == 127 { 0 } else { i as u8 };
    let power = |i: usize| 64 + (i % usize::from(WeightFormat::LARGEST_SCALE - 63)) as u8;
    let formats = [WeightFormat::Fp8, WeightFormat::Mxfp4, WeightFormat::Nvfp4];
    for (format, family) in
        formats.into_iter().flat_map(|format| [(format, Family::Decode), (format, Family::Prefill)])
    {
        assert_matches_reference(1, Just(format), |on, _| {
            let mut weights =
                Weights::zeros(&on.device, "weights", format, [1, 1, 128 * 112, 128]).unwrap();
            let fill = |to: &mut Matrix<u8>, byte: &dyn Fn(usize) -> u8| {
                let bytes: Vec<u8> = (0..to.rows() * to.cols()).map(byte).collect();
                on.device.write(to.buffer_mut(), &bytes).unwrap();
            };
            let any_byte = |i: usize| (i + i / 256) as u8;
            fill(
                &mut weights.values,
                if format == WeightFormat::Fp8 { &finite_e4m3 } else { &any_byte },
            );
            fill(
                &mut weights.scales,
                if format == WeightFormat::Nvfp4 { &finite_e4m3 } else { &power },
            );
            if format == WeightFormat::Nvfp4 {
                weights.factors = on.upload(1, &[0.375]);
            }
            let mut outputs = projection(on, family, &on.upload(128, &unit), &weights, true);
            (outputs[0].tolerance, outputs[0].width) = (0.0, 64);
            outputs
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_is_normalised() {
    assert_matches_reference(5, (1..40usize, widths(7168)), |on, &(rows, width)| {
        norm(on, rows, width)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_norm_in_a_projections_prologue_gives_the_bits_of_the_two_apart() {
    let on = Operands::new(&crate::gpu(), 0);
    for (width, parts) in
        [(1024, [32768, 8192]), (1536, [1024, 128]), (2048, [256, 128]), (128, [256, 128])]
    {
        let weights = on.weights(WeightFormat::Fp8, [1, 1, parts[0] + parts[1], width], 1.0);
        for rows in 1..=5 {
            let (x, norm) = (on.between(rows, width, -30.0, 50.0), on.norm(width));
            let outs = || parts.map(|outputs| on.poisoned::<bf16>(rows, outputs));
            let (mut fused, mut apart, mut normed) = (outs(), outs(), on.poisoned(rows, width));
            on.run(Family::Decode, |rec| {
                norm_linear(rec, &x, &norm, &weights, &mut fused)?;
                rms_norm(rec, &x, &norm, &mut normed)?;
                linear_parts(rec, &normed, &weights, &mut apart)
            });
            for (got, want) in fused.iter().zip(&apart) {
                let [got, want] = [got, want].map(|out| Output::of("out", &on, out, 0.0));
                got.compare(&want).unwrap();
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_few_rows_get_the_bits_of_many_whatever_shares_their_launch() {
    use WeightFormat::{Bf16, Fp8};
    let shapes = [
        (Fp8, 1536, 4096),
        (Fp8, 8192, 1024),
        (Fp8, 4096, 2048),
        (Fp8, 128, 384),
        (Fp8, 256, 8192),
        (Fp8, 16384, 1024),
        (Bf16, 1028, 4096),
        (Bf16, 256, 4096),
        (Bf16, 12, 128),
    ];
    // Most of the time goes to compiling.
    thread::scope(|scope| {
        for shape in shapes {
            scope.spawn(move || {
                let on = Operands::new(&crate::gpu(), 0);
                for output in in_every_form(&on, shape, &[1, 3, 4, 5]) {
                    assert!(
                        output.values.iter().all(|&agrees| agrees == 1.0),
                        "{shape:?}: {}",
                        output.name
                    );
                }
            });
        }
    });
}

/// The shapes reach `Gemv`, the pipeline with and without a cluster, and rows that need a launch.
#[test]
#[ignore = "needs a GPU"]
fn a_callers_scales_and_fp8_rows_give_the_bits_of_the_models_projection() {
    let shapes = [
        [2, 256, 1024],
        [3, 128, 128],
        [1, 128, 4096],
        [4, 128, 4096],
        [3, 256, 2048],
        [70, 384, 512],
    ];
    for (shape, family) in
        shapes.iter().flat_map(|&all| [(all, Family::Decode), (all, Family::Prefill)])
    {
        assert_every_set_matches(1, Just(()), |on, ()| scaled_projection(on, family, shape, true));
        assert_matches_reference(1, Just(()), |on, ()| scaled_projection(on, family, shape, false));
        if crate::gpu().is_sm90() {
            let any_scales = |on: &_, (): &_| scaled_projection(on, family, shape, false);
            assert_matches_with(Arithmetic::of(KernelSet::Sm90), 1, Just(()), any_scales);
        }
    }
}
