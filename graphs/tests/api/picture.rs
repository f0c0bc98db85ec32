use lockstream_graphs::{Buffer, Recorder};

use crate::{finish, kernel};

#[test]
fn a_picture_shows_each_wait_with_the_buffer_that_causes_it() {
    let [mut x, mut query, mut keys, mut out] =
        ["x", "query", "\"keys\"", "out"].map(|name| Buffer::unbacked(name, 16));
    let mut recorder = Recorder::new();
    kernel(&mut recorder, "embed", &[], &mut [&mut x]);
    kernel(&mut recorder, "project", &[&x], &mut [&mut query]);
    kernel(&mut recorder, "rotate", &[], &mut [&mut query]);
    kernel(&mut recorder, "compress", &[&x], &mut [&mut keys]);
    kernel(&mut recorder, "attend", &[&x, &query, &keys], &mut [&mut out]);
    let dot = finish(recorder, 2).dot(1..9);

    let lines: Vec<_> = dot.lines().map(str::trim).skip(4).collect();
    assert_eq!(
        lines,
        [
            "subgraph cluster_0 {",
            r#"label="stream 0""#,
            r#"n0 [label="embed\nx", fillcolor=lightgrey]"#,
            r#"n1 [label="project\nquery"]"#,
            r#"n2 [label="rotate\nquery"]"#,
            r#"n4 [label="attend\nout"]"#,
            "}",
            "subgraph cluster_1 {",
            r#"label="stream 1""#,
            r#"n3 [label="compress\n\"keys\""]"#,
            "}",
            "n1 -> n2 [style=dashed, weight=10]",
            r#"n0 -> n3 [color=red3, fontcolor=red3, label=" x"]"#,
            "n2 -> n4 [style=solid, weight=10]",
            r#"n3 -> n4 [color=red3, fontcolor=red3, label=" \"keys\""]"#,
            "}",
        ]
    );
}
