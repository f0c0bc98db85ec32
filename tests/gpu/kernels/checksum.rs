use lockstream::internals::ops::*;

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn each_component_of_each_listed_unit_has_the_same_sum() {
    let sizes = vec(prop_oneof![1..40u32, 1..40_000u32].prop_map(|chunks| 16 * chunks), 1..9);
    assert_matches_reference(6, (sizes, any::<bool>()), |on, (sizes, far_apart)| {
        let mut end = 0;
        let extent = |&bytes: &u32| {
            end += bytes;
            Extent { offset: end - bytes, bytes }
        };
        let extents: Vec<_> = sizes.iter().map(extent).collect();
        // A gibibyte apart, 32-bit offsets would wrap.
        let pool = on.zeros::<u8>(6, if *far_apart { 1 << 30 } else { end as usize });
        for unit in 0..pool.rows() {
            let words: Vec<_> = (0..end / 8).map(|_| on.bits()).collect();
            let mut start = pool.view(unit..unit + 1).buffer().slice(0..end as usize);
            on.device.write(&mut start, bytemuck::cast_slice(&words)).unwrap();
        }
        let (units, components) = (on.upload(1, &[5, -1, 0, 2, 5]), on.upload(1, &extents));
        let mut sums = on.poisoned(units.rows(), extents.len());
        on.run(Family::Decode, |rec| checksum(rec, &pool, &units, &components, &mut sums));
        vec![Output::bits("sums", sums.download(&on.device).unwrap().into_iter())]
    });
}
