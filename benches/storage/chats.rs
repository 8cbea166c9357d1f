//! Many short chats, as a product's users hold them.

use dsh::storage::log::short_id;
use dsh::storage::model::{Block, Message, pack};
use fastrand::Rng;

use crate::live::Script;
use crate::material::Material;

const CHATS: usize = 500;
const TURNS: usize = 2;
const DELTAS: usize = 200;

pub fn scripts(material: &Material, rng: &mut Rng) -> Vec<Script> {
    let mut chat = || {
        let mut script = Script { id: short_id(), ..Script::default() };
        for _ in 0..TURNS {
            script.messages.push(
                Message::user(vec![Block::text(format!("Explain {}", material.text(rng, 12)))])
                    .into(),
            );
            script.answers.push_back(pack(&material.answer(rng, DELTAS, 0, None)));
        }
        script
    };
    (0..CHATS).map(|_| chat()).collect()
}
