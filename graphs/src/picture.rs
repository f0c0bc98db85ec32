//! A plan as a Graphviz graph.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use crate::node::Node;
use crate::{Instruction, Plan};

/// That one node starts after another has ended, and why.
struct Arrow {
    from: usize,
    to: usize,
    style: String,
}

impl Plan {
    /// Draws the `nodes` in this range of recording order, in Graphviz's DOT language.
    ///
    /// Each stream is a column, and each node lists the buffers that it writes. A red arrow is a
    /// wait, with the buffers that cause it. A dashed one is a dependent launch. Nodes outside
    /// the range are grey, and appear only at the far end of a wait.
    pub fn dot(&self, nodes: Range<usize>) -> String {
        let (streams, arrows) = self.arrows();
        let is_shown = |arrow: &&Arrow| match streams[arrow.from] == streams[arrow.to] {
            true => nodes.contains(&arrow.from) && nodes.contains(&arrow.to),
            false => nodes.contains(&arrow.from) || nodes.contains(&arrow.to),
        };
        let arrows: Vec<_> = arrows.iter().filter(is_shown).collect();
        let ends = arrows.iter().flat_map(|arrow| [arrow.from, arrow.to]);
        let mut columns = BTreeMap::<usize, BTreeSet<usize>>::new();
        for node in (nodes.start..nodes.end.min(self.nodes.len())).chain(ends) {
            columns.entry(streams[node]).or_default().insert(node);
        }

        let mut dot = String::from(
            "digraph plan {\n  graph [fontname=Helvetica, newrank=true, ranksep=0.2]\n  \
             node [fontname=Helvetica, fontsize=11, shape=box, style=filled, fillcolor=white]\n  \
             edge [fontname=Helvetica, fontsize=10]\n",
        );
        for (stream, members) in columns {
            dot += &format!("  subgraph cluster_{stream} {{\n    label=\"stream {stream}\"\n");
            for index in members {
                let node = &self.nodes[index];
                let written = node.touches().filter(|access| access.writes);
                let written = list(written.map(|access| access.buffer.name()));
                let (name, written) = (escape(&node.name), escape(&written));
                let fill = if nodes.contains(&index) { "" } else { ", fillcolor=lightgrey" };
                dot += &format!("    n{index} [label=\"{name}\\n{written}\"{fill}]\n");
            }
            dot += "  }\n";
        }
        for Arrow { from, to, style } in arrows {
            dot += &format!("  n{from} -> n{to} [{style}]\n");
        }
        dot + "}\n"
    }

    /// Each node's stream, and the arrows of stream order and of waits.
    fn arrows(&self) -> (Vec<usize>, Vec<Arrow>) {
        let (mut streams, mut arrows) = (vec![0; self.nodes.len()], Vec::new());
        let (mut tails, mut recorded_after) = (HashMap::new(), HashMap::new());
        let mut awaited = HashMap::<usize, Vec<usize>>::new();
        for &instruction in &self.instructions {
            match instruction {
                Instruction::Record { event, stream } => {
                    recorded_after.extend(tails.get(&stream).map(|&tail| (event, tail)));
                }
                Instruction::Wait { event, stream } => {
                    awaited.entry(stream).or_default().extend(recorded_after.get(&event));
                }
                Instruction::Launch { node: to, stream, dependent } => {
                    streams[to] = stream;
                    if let Some(from) = tails.insert(stream, to) {
                        let line = if dependent { "dashed" } else { "solid" };
                        arrows.push(Arrow { from, to, style: format!("style={line}, weight=10") });
                    }
                    for from in awaited.remove(&stream).unwrap_or_default() {
                        let cause = escape(&clashes(&self.nodes[from], &self.nodes[to]));
                        let style = format!("color=red3, fontcolor=red3, label=\" {cause}\"");
                        arrows.push(Arrow { from, to, style });
                    }
                }
            }
        }
        (streams, arrows)
    }
}

/// The buffers that both nodes use, where one or both write.
fn clashes(first: &Node, second: &Node) -> String {
    let clashing = first.touches().filter(|one| {
        second.touches().any(|other| {
            (one.writes || other.writes)
                && one.buffer.allocation_id() == other.buffer.allocation_id()
                && one.buffer.span.overlaps(&other.buffer.span)
        })
    });
    list(clashing.map(|access| access.buffer.name()))
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names)).join(", ")
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"")
}
