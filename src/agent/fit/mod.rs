//! Fits a history to the model that it is sent to, so that nothing in it makes every later prompt
//! fail. What is known not to fit is left out beforehand. After a refusal, likely causes are left out
//! on trial. Whatever is left out is logged as a notice, from which later requests learn.

mod limits;
mod suspects;
mod trials;
mod truncation;

use std::collections::HashSet;
use std::sync::Arc;

use dsh_storage::log::{Adjustment, Event, ImagePlace, Notice, Position};
use dsh_storage::model::{Attachment, Block, Message, Role};
use dsh_storage::view::{Journal, State};

pub(super) use limits::keep_known_limits;
pub(super) use trials::{Trials, withhold_what_was_blocked};
pub(super) use truncation::tell_of_truncation;

use super::plan::Plan;
use crate::wire::Request;

/// Stands for a message that is left out, so that calls keep their results and roles their order.
const WITHHELD: &str = "[This message was left out.]";

/// An adjustment, and what the user is told of it.
struct Change {
    adjustment: Adjustment,
    told: String,
}

impl Change {
    fn log(self, journal: &mut Journal) {
        let is_remedy = matches!(self.adjustment, Adjustment::Remedy { .. });
        let code = if is_remedy { "ADJUSTED" } else { "LEFT_OUT" };
        write_notice(journal, code, self.told, Some(self.adjustment));
    }
}

pub(super) fn write_notice(
    journal: &mut Journal,
    code: &str,
    message: String,
    adjustment: Option<Adjustment>,
) {
    let (Position { turn, step }, code) = (journal.state().at, code.to_owned());
    journal.write(Event::Notice(Notice { turn, step, code, message, adjustment }));
}

/// The next request, with nothing on trial.
pub(super) fn request(plan: &Plan, state: &State) -> Request {
    request_with(plan, state, &[])
}

/// The next request, with the log's adjustments and those that are on trial.
fn request_with(plan: &Plan, state: &State, on_trial: &[Change]) -> Request {
    let logged = state.adjustments.iter().map(|(seq, adjustment)| (*seq, adjustment));
    let on_trial = || on_trial.iter().map(|change| (u64::MAX, &change.adjustment));
    let mut request = plan.request.clone();
    let (mut images, mut withheld, mut without_pdfs) =
        (HashSet::new(), HashSet::new(), HashSet::new());
    // Where signatures cover all that came before them, any change there spoils them.
    let rewritten_at = if on_trial().next().is_some() { u64::MAX } else { state.rewritten_at };
    let mut signed_from = if plan.facts.signs_context { rewritten_at } else { 0 };
    for (seq, adjustment) in logged.chain(on_trial()) {
        match adjustment {
            Adjustment::Images { images: places } => images.extend(places),
            Adjustment::Messages { provider, ids } if *provider == request.provider => {
                withheld.extend(ids)
            }
            Adjustment::Messages { .. } => {}
            Adjustment::Pdfs { ids } => without_pdfs.extend(ids),
            Adjustment::Signatures => signed_from = signed_from.max(seq),
            Adjustment::Tools { names } => request.tools.retain(|tool| !names.contains(&tool.name)),
            Adjustment::Remedy { name } => request.remedies.push(name.clone()),
        }
    }
    let fitted = |(seq, message): &(u64, Arc<Message>)| {
        let mut message = message.clone();
        if withheld.contains(&message.id) {
            withhold(Arc::make_mut(&mut message));
        }
        if *seq < signed_from && message.source.replay_state.is_some() {
            Arc::make_mut(&mut message).source.replay_state = None;
        }
        if without_pdfs.contains(&message.id) {
            leave_out_pdfs(Arc::make_mut(&mut message));
        }
        leave_out_images(&mut message, &images);
        message
    };
    let sent = state.surface().iter().filter(|(_, message)| !message.is_retry_mark());
    request.messages = sent.map(fitted).collect();
    // A call that was forced in every step would never let the turn end.
    let mut since_prompt = request.messages.iter().rev().take_while(|it| !it.is_prompt());
    if since_prompt.any(|message| message.role == Role::Tool || message.is_summary()) {
        request.tool_choice.take_if(|choice| choice.forces_a_call());
    }
    request
}

fn withhold(message: &mut Message) {
    message.source.replay_state = None;
    message.content.retain_mut(|block| match block {
        Block::ToolCall(call) => {
            "{}".clone_into(&mut call.arguments);
            true
        }
        _ => false,
    });
    message.content.insert(0, Block::text(WITHHELD));
}

fn is_withheld(message: &Message) -> bool {
    matches!(message.content.first(), Some(Block::Text { text }) if text == WITHHELD)
}

fn pdf_name(block: &Block) -> Option<&str> {
    let Block::File { attachment } = block else { return None };
    let is_pdf = attachment.media_type.as_deref() == Some(Attachment::PDF);
    is_pdf.then(|| attachment.name.as_deref().unwrap_or_default())
}

fn leave_out_pdfs(message: &mut Message) {
    for block in &mut message.content {
        if let Some(name) = pdf_name(block) {
            *block =
                Block::text(format!("[The file {name:?} was attached here, but cannot be shown.]"));
        }
    }
}

fn leave_out_images(message: &mut Arc<Message>, places: &HashSet<&ImagePlace>) {
    let left_out: Vec<_> = images_of(message)
        .filter(|(place, _)| places.contains(place))
        .map(|it| it.0.index)
        .collect();
    if !left_out.is_empty() {
        Arc::make_mut(message).offload_images(&left_out);
    }
}

/// The images of a message that would be sent.
fn images_of(message: &Arc<Message>) -> impl Iterator<Item = (ImagePlace, &Attachment)> {
    let images = message.content.iter().filter_map(|block| match block {
        Block::Image { attachment, offloaded } => Some((attachment, *offloaded)),
        _ => None,
    });
    let is_sent =
        |offloaded: bool| !offloaded && !matches!(message.role, Role::Assistant | Role::System);
    images.enumerate().filter(move |(_, (_, offloaded))| is_sent(*offloaded)).map(
        |(index, (attachment, _))| (ImagePlace { message: message.id.clone(), index }, attachment),
    )
}

/// "1 image is" or "2 images are".
fn counted(count: usize, thing: &str) -> String {
    if count == 1 { format!("1 {thing} is") } else { format!("{count} {thing}s are") }
}

fn without_images(images: Vec<ImagePlace>, cause: &str) -> Change {
    let told = format!("{} left out, {cause}", counted(images.len(), "image"));
    Change { adjustment: Adjustment::Images { images }, told }
}

fn without_tools(names: Vec<String>, cause: &str) -> Change {
    /// The notice's data has them all.
    const MOST_NAMED: usize = 5;
    let more = if names.len() > MOST_NAMED { ", …" } else { "" };
    let named = names[..names.len().min(MOST_NAMED)].join(", ");
    let told = format!("{} not offered ({named}{more}), {cause}", counted(names.len(), "tool"));
    Change { adjustment: Adjustment::Tools { names }, told }
}
