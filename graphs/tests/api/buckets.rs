use lockstream_graphs::Buckets;

use crate::refusal;

#[test]
fn a_batch_takes_the_smallest_bucket_that_holds_it() {
    let buckets = Buckets::new([8, 1, 64, 8]).unwrap();
    assert_eq!(buckets.sizes(), [1, 8, 64]);
    assert_eq!([0, 1, 2, 8, 9, 64].map(|rows| buckets.fit(rows).unwrap()), [0, 0, 1, 1, 2, 2]);
}

#[test]
fn a_batch_above_every_bucket_is_refused_with_both_sizes() {
    assert_eq!(
        refusal(Buckets::new([8, 64]).unwrap().fit(72)),
        "no graph fits a batch of 72: the largest bucket is 64; add a bucket or split the batch"
    );
}

#[test]
fn buckets_need_a_size_and_none_of_zero() {
    assert!(refusal(Buckets::new([])).ends_with("not []"));
    assert!(refusal(Buckets::new([4, 0])).ends_with("not [0, 4]"));
}
