//! Checksums of cache memory.

use super::*;

/// Of components of these sizes.
pub fn sums(on: &Operands, sizes: &[u32], far_apart: bool) -> Vec<Output> {
    let mut end = 0;
    let extent = |&bytes: &u32| {
        end += bytes;
        Extent { offset: end - bytes, bytes }
    };
    let extents: Vec<_> = sizes.iter().map(extent).collect();
    // A gibibyte apart, 32-bit offsets would wrap.
    let pool = on.zeros::<u8>(6, if far_apart { 1 << 30 } else { end as usize });
    for unit in 0..pool.rows() {
        let words: Vec<_> = (0..end / 8).map(|_| on.bits()).collect();
        let mut start = pool.view(unit..unit + 1).buffer().slice(0..end as usize);
        on.device.write(&mut start, bytemuck::cast_slice(&words)).unwrap();
    }
    let (units, components) = (on.upload(1, &[5, -1, 0, 2, 5]), on.upload(1, &extents));
    let mut sums = on.poisoned(units.rows(), extents.len());
    on.run(Family::Decode, |rec| checksum(rec, &pool, &units, &components, &mut sums));
    vec![Output::bits("sums", sums.download(&on.device).unwrap().into_iter())]
}
