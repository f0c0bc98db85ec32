//! Random programs, decoded from bytes, whose results depend on the order of any two nodes that
//! share memory. The property tests and the fuzz target use them through the public API.

use std::hash::{DefaultHasher, Hash, Hasher};

use lockstream_graphs::{Buffer, Error, HostProgram, Options, Plan, Recorder};

const BUFFERS: usize = 3;
const BUFFER_BYTES: usize = 64;
const SCRATCH_BYTES: [usize; 6] = [64, 64, 64, 256, 300, 700];
const MAX_NODES: usize = 64;

/// The bytes of every buffer that outlives a run.
pub type Contents = Vec<Vec<u8>>;

/// A plan, and the buffers that show what it did.
pub struct Program {
    pub plan: Plan,
    pub buffers: Buffers,
}

pub struct Buffers(Vec<Buffer>);

/// Reads choices from the input, and zeros once it has run out.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % bound)
    }

    /// A view of `buffer` with its number of blocks. Strides are few, so that they often match.
    fn view(&mut self, buffer: &Buffer) -> (Buffer, usize) {
        let offset = self.below(BUFFER_BYTES / 2);
        match self.below(4) {
            0 => (buffer.slice(offset..offset + self.below(BUFFER_BYTES / 2)), 1),
            1 => (buffer.slice(offset / 4 * 8..offset / 4 * 8 + 8), 1),
            kind => {
                let stride = if kind == 2 { 8 } else { [8, 6][self.below(2)] };
                let (bytes, count) = (1 + self.below(stride), self.below(5));
                (buffer.strided(offset, bytes, stride, count), count)
            }
        }
    }
}

impl Program {
    /// The same `input` gives the same nodes on any number of streams.
    #[allow(clippy::field_reassign_with_default, reason = "`Options` is not exhaustive")]
    pub fn decode(input: &[u8], streams: usize) -> Self {
        let mut recorder = Recorder::new();
        let host = |index| Buffer::host(&format!("buffer{index}"), BUFFER_BYTES).unwrap();
        let buffers: Vec<Buffer> = (0..BUFFERS).map(host).collect();
        let mut scratch: Vec<Buffer> = Vec::new();
        let mut choices = Choices(input);
        for index in (0..MAX_NODES).take_while(|&index| index < input.len() / 8) {
            // Only recent scratch is used, so that older scratch can give up its memory.
            let recent = &scratch[scratch.len().saturating_sub(3)..];
            let visible: Vec<&Buffer> = buffers.iter().chain(recent).collect();
            let fresh = record_node(&mut recorder, index, &visible, &mut choices);
            scratch.extend(fresh);
        }
        let mut options = Options::default();
        options.streams = streams;
        Self { plan: recorder.finish(&options).unwrap(), buffers: Buffers(buffers) }
    }

    /// The contents after a run with each seed.
    pub fn results(self, seeds: &[u64]) -> Vec<Contents> {
        let Self { plan, mut buffers } = self;
        let arena = Buffer::host("arena", plan.scratch_bytes()).unwrap();
        let program = plan.on_host(&arena).unwrap();
        seeds.iter().map(|&seed| buffers.after(&program, seed)).collect()
    }
}

impl Buffers {
    /// Zeroes the buffers, runs `program` and reads them.
    pub fn after(&mut self, program: &HostProgram, seed: u64) -> Contents {
        for buffer in &mut self.0 {
            buffer.with_host_mut(|bytes| bytes.fill(0)).unwrap();
        }
        program.run(seed);
        self.0.iter().map(|buffer| buffer.with_host(<[u8]>::to_vec).unwrap()).collect()
    }
}

/// Records a node that hashes what it reads into what it writes. Returns the scratch that it
/// makes, if any, which it fills, so that no later node reads undefined bytes.
fn record_node(
    recorder: &mut Recorder,
    index: usize,
    visible: &[&Buffer],
    choices: &mut Choices<'_>,
) -> Option<Buffer> {
    let mut fresh = (choices.below(3) == 1).then(|| {
        let bytes = SCRATCH_BYTES[choices.below(SCRATCH_BYTES.len())];
        recorder.scratch(&format!("scratch{index}"), bytes)
    });
    let mut node = recorder.node(&format!("node{index}"));
    let filled = fresh.as_mut().map(|buffer| node.write::<u8>(buffer));
    let (mut reads, mut updates) = (Vec::new(), Vec::new());
    for _ in 0..choices.below(4) {
        let buffer = visible[choices.below(visible.len())];
        let (mut view, blocks) = choices.view(buffer);
        match choices.below(2) {
            0 => reads.push((node.read::<u8>(&view), blocks)),
            _ => updates.push((node.write::<u8>(&mut view), blocks)),
        }
    }

    let recorded = node.host(move |memory| {
        let mut hasher = DefaultHasher::new();
        index.hash(&mut hasher);
        for &(read, blocks) in &reads {
            (0..blocks).for_each(|block| memory.read_blocks(read).get(block).hash(&mut hasher));
        }
        let mut mix = |old: u8| {
            old.hash(&mut hasher);
            hasher.finish() as u8
        };
        for &(update, blocks) in &updates {
            let mut update = memory.write_blocks(update);
            for block in 0..blocks {
                update.get_mut(block).iter_mut().for_each(|byte| *byte = mix(*byte));
            }
        }
        if let Some(filled) = filled {
            memory.write(filled).fill_with(|| mix(0));
        }
    });
    match recorded {
        Ok(()) => fresh,
        Err(Error::SelfOverlap { .. }) => None,
        Err(error) => panic!("{error}"),
    }
}

/// Panics unless the checker accepts the program on `streams`, and every seed gives what
/// recording order gives.
pub fn assert_order_is_invisible(input: &[u8], streams: usize, seeds: &[u64]) {
    let in_list_order = Program::decode(input, 1).results(&[0]).remove(0);
    for (result, seed) in Program::decode(input, streams).results(seeds).iter().zip(seeds) {
        assert_eq!(*result, in_list_order, "on {streams} streams with seed {seed}");
    }
}
