//! Replacing messages on the surface, for a retry or by a summary. The log itself only grows.

use std::ops::Range;
use std::sync::Arc;

use super::{Journal, estimate};
use crate::log::{
    Event, Position, ShadowedRange, StepMessage, Summary, SummaryEdge, SurfaceOp, UserMessage,
};
use crate::model::{Block, Message, Role, Source};

impl Journal {
    /// Writes `event` in place of these positions of the surface, or at its end if there are none.
    fn replace(&mut self, positions: Range<usize>, event: Event, mut cited: Vec<u64>) -> u64 {
        let replaced = &self.state().surface()[positions];
        let op = match (replaced.first(), replaced.last()) {
            (Some(&(start, _)), Some(&(end, _))) => SurfaceOp::Replace { start, end },
            _ => SurfaceOp::Append,
        };
        cited.extend(replaced.iter().map(|(seq, _)| *seq));
        self.write_citing(event, Some(op), cited)
    }

    /// Takes back the surface from `position` on, and puts there a prompt or the mark of a retry.
    /// Needs an open step.
    pub fn rewind(&mut self, position: usize, message: Message) -> u64 {
        let (Position { turn, step }, message) = (self.state().at, Arc::new(message));
        let event = match message.role {
            Role::Developer => Event::DeveloperMessage(StepMessage { turn, step, message }),
            _ => Event::UserMessage(UserMessage(message)),
        };
        self.replace(position..self.state().surface().len(), event, Vec::new())
    }

    pub fn start_summary(&mut self) {
        let turn = self.state().turn_open.then_some(self.state().at.turn);
        let compaction_id = uuid::Uuid::new_v4().to_string();
        self.write(Event::SummaryStart(SummaryEdge { compaction_id, turn, error: None }));
    }

    /// Ends the open summary, if any, with no change to the surface.
    pub fn abandon_summary(&mut self, why: &str) {
        if let Some((_, start)) = self.state().open_summary.clone() {
            self.write(Event::SummaryEnd(SummaryEdge { error: Some(why.to_owned()), ..start }));
        }
    }

    /// Ends the open summary. `made` gives its text, route and usage; `shown` is what the model will
    /// see in place of these positions.
    pub fn finish_summary(&mut self, positions: Range<usize>, made: Summary, shown: String) {
        let Some((started_at, start)) = self.state().open_summary.clone() else { return };
        let replaced = &self.state().surface()[positions.clone()];
        let (Some(&(first, _)), Some(&(last, _))) = (replaced.first(), replaced.last()) else {
            return self.abandon_summary("there was nothing to summarise");
        };
        let summary = Summary {
            compaction_id: start.compaction_id.clone(),
            shadowed_range: ShadowedRange { start: first, end: last },
            shadowed_seqs: replaced.iter().map(|(seq, _)| *seq).collect(),
            shadowed_token_count: estimate::of_surface(replaced),
            ..made
        };
        let cited = vec![started_at, self.write(Event::Summary(summary))];
        let mut source = Source::of_kind(Source::SUMMARY);
        source.other.insert("compactionId".to_owned(), start.compaction_id.clone().into());
        let message = Message::new(Role::User, vec![Block::text(shown)], source);
        self.replace(positions, Event::UserMessage(UserMessage(message.into())), cited);
        self.write(Event::SummaryEnd(start));
    }
}
