//! Looks for the cause of a refusal, by sending the request again without each likely one.

use std::sync::Arc;

use dsh_storage::log::{Adjustment, ImagePlace};
use dsh_storage::model::{Failure, Message, Role};
use dsh_storage::view::{Journal, State};

use super::{Change, counted, images_of, is_withheld, request_with, without_images, without_tools};
use crate::agent::plan::Plan;
use crate::wire::known::{Remedy, Wording};
use crate::wire::{Request, failure};

/// In one step. A refusal is quick, and is not charged for.
const MOST_TRIALS: usize = 12;
/// The commonest limit, for a provider that says only that there are too many.
const USUAL_MOST_TOOLS: usize = 128;

/// The trials of one step. A change is logged, and so lasts, only once the provider has taken it.
#[derive(Default)]
pub struct Trials {
    changes: Vec<Change>,
    tried: Vec<Adjustment>,
    /// The refusal that the last change answers, if that change is a guess.
    guessed_at: Option<String>,
}

/// A request, and how the provider refused it.
struct Refusal<'a> {
    plan: &'a Plan,
    request: Request,
    failure: &'a Failure,
}

impl Trials {
    pub fn request(&self, plan: &Plan, state: &State) -> Request {
        request_with(plan, state, &self.changes)
    }

    /// Takes on another change, if `failure` is a refusal and one might help.
    pub fn try_another(&mut self, plan: &Plan, state: &State, failure: &Failure) -> bool {
        let is_filtered = failure.code == failure::CONTENT_REFUSED;
        let is_invalid = failure.code == failure::INVALID_REQUEST;
        // OpenRouter has "no endpoints" for an image or a tool that the model does not take.
        let may_be_invalid = matches!(&failure.code[..], "HTTP_404" | "HTTP_415");
        if !(is_filtered || is_invalid || may_be_invalid) || self.tried.len() == MOST_TRIALS {
            return false;
        }
        if self.guessed_at.take().is_some_and(|message| message == failure.message) {
            self.changes.pop();
        }
        let refusal = Refusal { plan, request: self.request(plan, state), failure };
        let is_new = |change: &Change| !self.tried.contains(&change.adjustment);
        let named = if is_filtered { refusal.earlier_unanswered() } else { refusal.named_causes() };
        let change = named.into_iter().find(is_new).or_else(|| {
            self.guessed_at = Some(failure.message.clone());
            is_invalid.then(|| refusal.guesses().into_iter().find(is_new))?
        });
        let Some(change) = change else { return false };
        self.tried.push(change.adjustment.clone());
        self.changes.push(change);
        true
    }

    /// The provider took the request.
    pub fn log(&mut self, journal: &mut Journal) {
        self.changes.drain(..).for_each(|change| change.log(journal));
    }

    /// The step has failed for good. If a filter blocked the request, its newest part is the cause.
    pub fn give_up(self, plan: &Plan, journal: &mut Journal, failure: &Failure) {
        // Without a status it was the answer that was stopped, and the same prompt may yet pass.
        if failure.code == failure::CONTENT_REFUSED && failure.status.is_some() {
            let refusal =
                Refusal { plan, request: request_with(plan, journal.state(), &[]), failure };
            let messages = &refusal.request.messages;
            refusal
                .without(&messages[refusal.newest()..])
                .into_iter()
                .for_each(|it| it.log(journal));
        }
    }
}

impl Refusal<'_> {
    fn cause(&self) -> String {
        format!("since the provider said: {}", self.failure.message)
    }

    /// Where the messages begin that this provider has never answered.
    fn unanswered(&self) -> usize {
        let provider = Some(&self.request.provider);
        let is_its_answer = |it: &Arc<Message>| it.source.provider.as_ref() == provider;
        self.request.messages.iter().rposition(is_its_answer).map_or(0, |at| at + 1)
    }

    /// Where this step's own input begins: the last prompt, or the last calls' results.
    fn newest(&self) -> usize {
        let messages = &self.request.messages;
        let before_results = messages.iter().rposition(|it| it.role != Role::Tool);
        let results = before_results.map_or(0, |at| at + 1);
        if results < messages.len() {
            return results;
        }
        messages.iter().rposition(|it| it.is_prompt()).unwrap_or(results).max(self.unanswered())
    }

    fn without(&self, messages: &[Arc<Message>]) -> Option<Change> {
        let suspects = messages.iter().filter(|it| it.role != Role::System && !is_withheld(it));
        let ids: Vec<_> = suspects.map(|message| message.id.clone()).collect();
        let provider = self.request.provider.clone();
        let told = format!(
            "{} left out of later requests to {provider}, {}",
            counted(ids.len(), "message"),
            self.cause()
        );
        (!ids.is_empty())
            .then_some(Change { adjustment: Adjustment::Messages { provider, ids }, told })
    }

    /// A filter may object to an earlier prompt that got no answer, or to another provider's turns.
    fn earlier_unanswered(&self) -> Vec<Change> {
        let earlier = &self.request.messages[self.unanswered().min(self.newest())..self.newest()];
        let last_answer = earlier.iter().rposition(|message| message.role == Role::Assistant);
        let since_any_answer = &earlier[last_answer.map_or(0, |at| at + 1)..];
        [since_any_answer, earlier].into_iter().filter_map(|it| self.without(it)).collect()
    }

    fn named_causes(&self) -> Vec<Change> {
        let (wording, said) = (Wording::get(), &self.failure.message);
        let mut changes = Vec::from_iter(self.named_tools());
        let is_too_much = self.failure.status == Some(413);
        if is_too_much || wording.image.is_in(said) {
            changes.extend(self.images(is_too_much || wording.too_many_images.is_in(said)));
        }
        let remedies = Remedy::all().iter().filter(|remedy| remedy.says.is_in(said));
        let mut remedies = remedies.filter_map(|remedy| self.remedy(remedy)).peekable();
        // A missing signature has a remedy, and a bad one has none.
        changes.extend(remedies.next_if(|_| said.contains("missing a")));
        changes.extend(wording.signature.is_in(said).then(|| self.signatures()).flatten());
        changes.extend(remedies);
        changes.extend(self.tool_by_position());
        changes
    }

    /// For a refusal in words that we do not know.
    fn guesses(&self) -> Vec<Change> {
        self.images(false).into_iter().chain(self.signatures()).collect()
    }

    /// With too many, the older half goes. Otherwise the new ones are suspected, and then all.
    fn images(&self, too_many: bool) -> Vec<Change> {
        let from = |start: usize| -> Vec<ImagePlace> {
            self.request.messages[start..].iter().flat_map(images_of).map(|it| it.0).collect()
        };
        let all = from(0);
        let older_half = all[..all.len().div_ceil(2)].to_vec();
        let suspects = match too_many {
            true => vec![older_half],
            false => vec![from(self.newest()), from(self.unanswered()), all],
        };
        let suspects = suspects.into_iter().filter(|images| !images.is_empty());
        suspects.map(|images| without_images(images, &self.cause())).collect()
    }

    fn signatures(&self) -> Option<Change> {
        let mut unsigned = self.request.clone();
        for message in unsigned.messages.iter_mut().filter(|it| it.source.replay_state.is_some()) {
            Arc::make_mut(message).source.replay_state = None;
        }
        let told = format!("The model's earlier reasoning is left out, {}", self.cause());
        self.differs(&unsigned).then_some(Change { adjustment: Adjustment::Signatures, told })
    }

    fn remedy(&self, Remedy { name, told, .. }: &Remedy) -> Option<Change> {
        let mut remedied = self.request.clone();
        remedied.remedies.push(name.clone());
        let told = format!("From here on {told}, {}", self.cause());
        let adjustment = Adjustment::Remedy { name: name.clone() };
        self.differs(&remedied).then_some(Change { adjustment, told })
    }

    fn differs(&self, other: &Request) -> bool {
        self.plan.encode(other) != self.plan.encode(&self.request)
    }

    /// The request's tools that an MCP server offers, with their positions. A client's own tools are
    /// never left out on trial: the client can mend them, and must hear of it.
    fn mcp_tools(&self) -> impl Iterator<Item = (usize, &String)> {
        let names = self.request.tools.iter().map(|tool| &tool.name).enumerate();
        names.filter(|(_, name)| self.plan.mcp_tools.iter().any(|it| it.spec.name == **name))
    }

    fn without_tools(&self, is_meant: impl Fn(usize, &str) -> bool) -> Option<Change> {
        let meant = self.mcp_tools().filter(|(position, name)| is_meant(*position, name));
        let names: Vec<_> = meant.map(|(_, name)| name.clone()).collect();
        (!names.is_empty()).then(|| without_tools(names, &self.cause()))
    }

    fn named_tools(&self) -> Option<Change> {
        let (wording, said) = (Wording::get(), &self.failure.message);
        let words = || said.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
        let offered = self.request.tools.len();
        let stated_most =
            words().filter_map(|it| it.parse().ok()).filter(|it| (8..offered).contains(it)).max();
        let most = stated_most.unwrap_or(USUAL_MOST_TOOLS);
        self.without_tools(|_, name| words().any(|word| word == name))
            .or_else(|| self.without_tools(|_, _| wording.no_tools.is_in(said)))
            .or_else(|| {
                self.without_tools(|at, _| at >= most && wording.too_many_tools.is_in(said))
            })
    }

    fn tool_by_position(&self) -> Option<Change> {
        let said = &self.failure.message;
        // Gemini puts all functions in its first tool.
        let list =
            if said.contains("function_declarations[") { "function_declarations" } else { "tools" };
        self.without_tools(|at, _| {
            said.contains(&format!("{list}[{at}]")) || said.contains(&format!("{list}.{at}."))
        })
    }
}
