//! The forward pass against transformers.

use lockstream::internals::*;

use crate::common::oracle::{assert_rounded_model_is_near, folders, measure};

#[test]
#[ignore = "needs checkpoints from tools/oracle"]
fn float32_matches_the_oracles_at_every_position() {
    for folder in folders() {
        let options = Options { float32: true, ..Options::default() };
        for errors in measure(&Device::cpu(), &folder, &options) {
            assert!(errors.maximum() <= 1e-4, "{}: {}", folder.display(), errors.way);
        }
    }
}

#[test]
#[ignore = "needs checkpoints from tools/oracle"]
fn the_rounded_model_is_near_the_oracles() {
    assert_rounded_model_is_near(&Device::cpu());
}
