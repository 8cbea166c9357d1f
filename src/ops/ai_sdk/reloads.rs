//! A page loads a chat's messages, and then asks for the answer under way. If that answer ends between
//! the two, neither would give it. So such loads are remembered for a moment.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// A request to resume says nothing of its page. One that comes this soon after a load is taken to be that page's.
const FOLLOWED_UP_WITHIN: Duration = Duration::from_secs(3);
const MOST_FOR_A_SESSION: usize = 64;

struct Load {
    /// The seq of the last prompt that the page was given.
    prompt: Option<u64>,
    at: Instant,
}

/// By session, the loads that met a running turn and have not been followed up.
#[derive(Default)]
pub struct Reloads(Mutex<HashMap<String, Vec<Load>>>);

/// What a page that asks for the answer under way has probably loaded.
pub enum Loaded {
    /// The latest prompt, but perhaps not the end of its answer.
    LatestPrompt,
    /// So the latest answer would appear under the wrong prompt.
    EarlierPrompt,
    Unknown,
}

impl Reloads {
    pub fn note(&self, session_id: String, prompt: Option<u64>, was_running: bool) {
        if !was_running {
            return self.forget_others(&session_id, prompt);
        }
        let mut sessions = self.0.lock();
        sessions.retain(|_, loads| loads.iter().any(|load| load.at.elapsed() < REMEMBERED_FOR));
        let loads = sessions.entry(session_id).or_default();
        if loads.len() == MOST_FOR_A_SESSION {
            loads.remove(0);
        }
        loads.push(Load { prompt, at: Instant::now() });
    }

    /// For a load that met no turn. The next page to resume is then likely to be up to date.
    fn forget_others(&self, session_id: &str, prompt: Option<u64>) {
        if let Some(loads) = self.0.lock().get_mut(session_id) {
            loads.retain(|load| load.prompt == prompt);
        }
    }

    pub(super) fn is_noted(&self, session_id: &str) -> bool {
        self.0.lock().contains_key(session_id)
    }

    pub fn follow_up(&self, session_id: &str, latest_prompt: Option<u64>) -> Loaded {
        let mut sessions = self.0.lock();
        let Some(loads) = sessions.get_mut(session_id) else { return Loaded::Unknown };
        loads.retain(|load| load.at.elapsed() < REMEMBERED_FOR);
        match loads.iter().position(|load| load.prompt == latest_prompt) {
            Some(position) => {
                loads.remove(position);
                Loaded::LatestPrompt
            }
            None => match loads.pop() {
                Some(load) if load.at.elapsed() < FOLLOWED_UP_WITHIN => Loaded::EarlierPrompt,
                _ => Loaded::Unknown,
            },
        }
    }
}
