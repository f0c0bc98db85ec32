use lockstream::internals::checks::checksum::sums;

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn each_component_of_each_listed_unit_has_the_same_sum() {
    let sizes = vec(prop_oneof![1..40u32, 1..40_000u32].prop_map(|chunks| 16 * chunks), 1..9);
    assert_matches_reference(6, (sizes, any::<bool>()), |on, (sizes, far_apart)| {
        sums(on, sizes, *far_apart)
    });
}
