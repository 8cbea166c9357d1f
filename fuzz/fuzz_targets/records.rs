//! Packing loses nothing, and changes no message.
#![no_main]

use dsh::storage::model::{
    Assembler, Block, Chunk, FinishReason, Record, TimedChunk, assemble, expand, pack,
};

/// Which chunk, its block, the gap before it, and its text.
type Step = (u8, u8, i32, String);

fn chunk(kind: u8, index: u64, text: String) -> Chunk {
    let word = |choice: u8| ["", "a", "text", "tool-call"][usize::from(choice % 4)].to_owned();
    match kind % 8 {
        0 => Chunk::BlockStart { index, block_type: word(kind / 8) },
        1 | 2 => Chunk::TextDelta { index, text },
        3 => Chunk::ReasoningDelta { index, text },
        4 | 5 => Chunk::ToolCallDelta {
            index,
            id: word(kind / 8),
            name: (kind >= 128).then(|| word(kind / 32)),
            arguments_delta: text,
        },
        6 => Chunk::BlockEnd { index, block: Block::text(text).into() },
        _ => Chunk::Finish {
            reason: if kind < 128 { FinishReason::Stop } else { FinishReason::MaxTokens },
            replay_state: None,
        },
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let (mut time, mut live) = (0, Assembler::default());
    let timed = |(kind, index, gap, text): Step| {
        time += i64::from(gap);
        TimedChunk { time, chunk: chunk(kind, u64::from(index % 4), text) }
    };
    let chunks: Vec<_> = steps.into_iter().map(timed).collect();
    chunks.iter().for_each(|timed| live.push(&timed.chunk));
    let records = pack(&chunks);
    assert_eq!(expand(&records), chunks);
    assert_eq!(assemble(&records), live);
    assert_eq!(
        serde_json::from_str::<Vec<Record>>(&serde_json::to_string(&records).unwrap()).unwrap(),
        records
    );
});
