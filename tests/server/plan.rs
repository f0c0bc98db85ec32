//! `lockstream plan`.

use std::process::Command;

use crate::cli::{assert_fails, output_of};

fn plan(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lockstream"));
    command.args(["plan", "--max-running-requests", "2", "--chunked-prefill-size", "16"]);
    command.args(flags.split_whitespace()).env_clear();
    command
}

#[test]
fn the_budget_follows_the_card_and_the_index_keys() {
    let tokens = |flags| {
        let (table, _) = output_of(&mut plan(&format!("--model configs/flash-quarter {flags}")));
        let pages = table.lines().find(|line| line.starts_with("pages")).expect(&table);
        pages.split_whitespace().nth(3).unwrap().parse::<usize>().unwrap()
    };
    let small = tokens("--card-memory 48");
    assert!(small < tokens("--card-memory 48 --index-k-dtype fp8") && small < tokens(""));
    assert_fails(&mut plan("--model configs/flash"), "GB of weights");
}

#[test]
fn flash_fits_two_cards_or_more_and_workers_on_the_same_cards_split_them() {
    let table = |flags| output_of(&mut plan(&format!("--model configs/flash --tp-size {flags}"))).0;
    let two = table("2");
    assert!(
        two.starts_with("Prefill and decode, for each rank, on the cards [0, 1]:\nweights"),
        "{two}"
    );
    let apart = table("4 --disaggregation-mode local");
    assert!(apart.contains("Decode, for each rank, on the cards [4, 5, 6, 7]"), "{apart}");
    let together = table("2 --disaggregation-mode local --cards 2");
    assert_eq!(together.matches("on the cards [0, 1]").count(), 2, "{together}");
    let tokens = |table: &str| -> usize {
        let pages = table.lines().find(|line| line.starts_with("pages")).unwrap();
        pages.split_whitespace().nth(3).unwrap().parse().unwrap()
    };
    assert!(2 * tokens(&together) <= tokens(&two), "{two}{together}");
    assert_fails(&mut plan("--model configs/flash --tp-size 2 --gpu-ids 0,0"), "GB of weights");
    assert_fails(&mut plan("--model configs/flash --tp-size 4 --cards 2"), "there is no GPU 2");
}

#[test]
fn the_picture_is_of_one_layer_and_names_each_waits_buffer() {
    let (dot, _) = output_of(&mut plan("--model configs/flash --dot"));
    assert_eq!(dot.matches("indexer_topk").count(), 1, "{dot}");
    assert!(dot.contains("stream 2") && dot.contains(r#"label=" cache pages""#), "{dot}");
    assert!(!dot.contains(r#"label=" ""#), "{dot}");

    let (dot, _) = output_of(&mut plan("--dot --layer 0 --disable-multi-stream"));
    assert!(!dot.contains("red3") && !dot.contains("indexer"), "{dot}");
    assert_fails(&mut plan("--dot --layer 99"), "--layer is 99");
}
