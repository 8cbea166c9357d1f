//! What may have caused a refusal, likeliest and least costly to lose first.

use std::sync::Arc;

use dsh_storage::log::{Adjustment, ImagePlace};
use dsh_storage::model::{Failure, Message, Role};
use dsh_storage::view::State;

use super::{Change, counted, images_of, is_withheld, pdf_name, without_images, without_tools};
use crate::agent::plan::Plan;
use crate::wire::failure::{CONTENT_REFUSED, INVALID_REQUEST};
use crate::wire::known::{Remedy, Wording};
use crate::wire::{Request, is_signed};

/// The commonest limit, for a provider that says only that there are too many.
const USUAL_MOST_TOOLS: usize = 128;

/// A request, and how the provider refused it.
pub struct Refusal<'a> {
    pub plan: &'a Plan,
    pub state: &'a State,
    pub request: Request,
    pub failure: &'a Failure,
}

pub struct Suspect {
    pub change: Change,
    /// Several of its kind may be needed, so it stays even if the same refusal comes again.
    pub adds_up: bool,
}

/// A failure without the counts, ids and times that differ from one request to the next.
pub fn gist(failure: &Failure) -> String {
    format!("{} {:?} {}", failure.code, failure.status, words_of(failure))
}

fn words_of(failure: &Failure) -> String {
    failure.message.split_whitespace().filter(|word| !word.contains(char::is_numeric)).collect()
}

fn once(changes: impl IntoIterator<Item = Change>) -> impl Iterator<Item = Suspect> {
    changes.into_iter().map(|change| Suspect { change, adds_up: false })
}

fn adding_up(change: Option<Change>) -> Option<Suspect> {
    change.map(|change| Suspect { change, adds_up: true })
}

impl Refusal<'_> {
    /// Those that the error's own words point to.
    pub fn named(&self) -> Vec<Suspect> {
        let (wording, said) = (Wording::get(), &self.failure.message);
        match &self.failure.code[..] {
            CONTENT_REFUSED => return once(self.filtered_messages()).collect(),
            // OpenRouter has "no endpoints" for an image or a tool that the model does not take.
            INVALID_REQUEST | "HTTP_404" | "HTTP_415" => {}
            _ => return Vec::new(),
        }
        let mut suspects = Vec::from_iter(adding_up(self.tool_by_name()));
        if wording.file.is_in(said) || self.failure.status == Some(413) {
            suspects.extend(once(self.pdfs()));
        }
        let is_image = wording.image.is_in(said);
        let is_too_large = self.failure.status == Some(413) && self.is_mostly_images();
        if is_too_large || (is_image && wording.too_many_images.is_in(said)) {
            suspects.extend(adding_up(self.older_half_of_images()));
        } else if is_image {
            suspects.extend(once(self.images()));
        }
        suspects.extend(once(wording.signature.is_in(said).then(|| self.signatures()).flatten()));
        let remedies = Remedy::all().iter().filter(|remedy| remedy.says.is_in(said));
        suspects.extend(once(remedies.filter_map(|remedy| self.remedy(remedy))));
        suspects.extend(adding_up(self.tool_by_position()));
        suspects
            .extend(once(wording.too_many_tools.is_in(said).then(|| self.last_tools()).flatten()));
        if wording.schema.is_in(said) && self.mcp_tools().next().is_some() && !self.names_own_tool()
        {
            let plain = Remedy::all().iter().filter(|remedy| remedy.name == "plain-schemas");
            suspects.extend(once(plain.filter_map(|remedy| self.remedy(remedy))));
            suspects.extend(once(self.without_tools(|_, _| true)));
        }
        suspects.extend(once(self.without_tools(|_, _| wording.no_tools.is_in(said))));
        suspects
    }

    /// For a refusal in words that we do not know. Firewalls give 403, and local servers 500, for
    /// what is in a request; but those have other causes too, so they must first have ended a turn.
    pub fn guessed(&self) -> Vec<Suspect> {
        let is_invalid = self.failure.code == INVALID_REQUEST;
        let may_be_content = is_invalid || matches!(self.failure.status, Some(403 | 451 | 500));
        let is_lasting = may_be_content && self.is_repeated();
        let mut changes = Vec::new();
        if is_invalid || is_lasting {
            changes.extend(self.pdfs().into_iter().chain(self.images()).chain(self.signatures()));
        }
        if is_lasting {
            changes.extend(self.without_earlier(self.after_last_answer()));
            if self.failure.status == Some(403) {
                changes.extend(self.without_earlier(self.after_last_answer().saturating_sub(1)));
            }
        }
        once(changes).collect()
    }

    /// For a refusal that has several causes, and the same words for each.
    pub fn all_guesses(&self) -> Vec<Change> {
        let changes = Vec::from_iter(
            [self.pdfs().pop(), self.images().pop(), self.signatures()].into_iter().flatten(),
        );
        if self.failure.code == INVALID_REQUEST && changes.len() > 1 { changes } else { Vec::new() }
    }

    /// The turn before this one ended in the same way. Only the first words count, since an error
    /// may go on to quote the request.
    pub fn is_repeated(&self) -> bool {
        const OPENING_CHARS: usize = 16;
        let opening = |failure: &Failure| {
            let words: String = words_of(failure).chars().take(OPENING_CHARS).collect();
            (failure.code.clone(), failure.status, words)
        };
        self.state.last_failure.as_ref().is_some_and(|last| opening(last) == opening(self.failure))
    }

    fn cause(&self) -> String {
        format!("since the provider said: {}", self.failure.message)
    }

    fn after_last(&self, is_meant: impl Fn(&Message) -> bool) -> usize {
        self.request.messages.iter().rposition(|it| is_meant(it)).map_or(0, |at| at + 1)
    }

    fn after_last_answer(&self) -> usize {
        self.after_last(|message| message.role == Role::Assistant)
    }

    /// Where the messages begin that this provider has never answered.
    fn unanswered(&self) -> usize {
        self.after_last(|message| message.source.provider.as_ref() == Some(&self.request.provider))
    }

    /// Where this step's own input begins: the last calls' results, or else the last prompt.
    fn newest(&self) -> usize {
        match self.after_last(|message| message.role != Role::Tool) {
            results if results < self.request.messages.len() => results,
            _ => self.after_last(Message::is_prompt).saturating_sub(1).max(self.unanswered()),
        }
    }

    fn without(&self, messages: &[Arc<Message>]) -> Option<Change> {
        let suspects = messages.iter().filter(|it| it.role != Role::System && !is_withheld(it));
        let ids: Vec<_> = suspects.map(|message| message.id.clone()).collect();
        let (provider, count) = (self.request.provider.clone(), counted(ids.len(), "message"));
        let told = format!("{count} left out of later requests to {provider}, {}", self.cause());
        (!ids.is_empty())
            .then_some(Change { adjustment: Adjustment::Messages { provider, ids }, told })
    }

    pub fn without_newest(&self) -> Option<Change> {
        self.without(&self.request.messages[self.newest()..])
    }

    fn without_earlier(&self, start: usize) -> Option<Change> {
        self.without(self.request.messages.get(start..self.newest())?)
    }

    /// The newest input is the likeliest cause. If it was blamed last time and the next is blocked
    /// too, the filter may object to an answer, to another provider's turns, or to anything earlier.
    fn filtered_messages(&self) -> Vec<Change> {
        let mut starts = vec![self.after_last_answer()];
        if self.state.last_failure.as_ref().is_some_and(|last| last.code == CONTENT_REFUSED) {
            starts.extend(
                [self.after_last_answer(), self.unanswered()].map(|at| at.saturating_sub(1)),
            );
            // A model that declines may well answer once it has lost the context, which proves nothing.
            starts.extend(self.failure.status.map(|_| 0));
        } else if self.failure.status.is_some() {
            starts.push(self.unanswered());
        }
        starts.into_iter().filter_map(|start| self.without_earlier(start)).collect()
    }

    fn images_from(&self, start: usize) -> impl Iterator<Item = ImagePlace> {
        self.request.messages[start..].iter().flat_map(images_of).map(|(place, _)| place)
    }

    fn is_mostly_images(&self) -> bool {
        let messages = &self.request.messages;
        let images = messages.iter().flat_map(images_of).map(|(_, image)| image.bytes);
        let text: usize = messages.iter().map(|message| message.text().len()).sum();
        images.fold(0, u64::saturating_add) > text as u64
    }

    fn older_half_of_images(&self) -> Option<Change> {
        let older: Vec<_> =
            self.images_from(0).take(self.images_from(0).count().div_ceil(2)).collect();
        (!older.is_empty()).then(|| without_images(older, &self.cause()))
    }

    /// Those that were refused before, and with them first the newest and at last all.
    fn images(&self) -> Vec<Change> {
        let with_those_from = |start: usize| {
            let older = self
                .images_from(0)
                .take(self.images_from(0).count() - self.images_from(start).count());
            let refused = older.filter(|place| self.state.refused_images.contains(place));
            let images: Vec<_> = refused.chain(self.images_from(start)).collect();
            (!images.is_empty()).then(|| without_images(images, &self.cause()))
        };
        let starts = [self.request.messages.len(), self.newest(), self.unanswered(), 0];
        starts.into_iter().filter_map(with_those_from).collect()
    }

    /// First the older ones, if the request is too large, or else the newest. Then all.
    fn pdfs(&self) -> Vec<Change> {
        let without = |messages: &[Arc<Message>]| {
            let pdfs = |message: &Message| message.content.iter().filter_map(pdf_name).count();
            let ids = messages.iter().filter(|it| pdfs(it) > 0).map(|it| it.id.clone()).collect();
            let count = messages.iter().map(|message| pdfs(message)).sum();
            let told = format!("{} left out, {}", counted(count, "PDF"), self.cause());
            (count > 0).then_some(Change { adjustment: Adjustment::Pdfs { ids }, told })
        };
        let (older, newest) = self.request.messages.split_at(self.newest());
        let groups =
            if self.failure.status == Some(413) { [older, newest] } else { [newest, older] };
        groups.into_iter().chain([&self.request.messages[..]]).filter_map(without).collect()
    }

    fn signatures(&self) -> Option<Change> {
        let mut states =
            self.request.messages.iter().filter_map(|it| it.source.replay_state.as_ref());
        if !states.any(is_signed) {
            return None;
        }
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

    fn words(&self) -> impl Iterator<Item = &str> {
        self.failure.message.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-')
    }

    fn names_own_tool(&self) -> bool {
        let own = &self.request.tools[..self.mcp_tools().next().map_or(0, |(at, _)| at)];
        own.iter().any(|tool| self.failure.message.contains(&format!("'{}'", tool.name)))
    }

    /// An error that names several is only quoting the request.
    fn tool_by_name(&self) -> Option<Change> {
        let is_named = |name: &str| self.words().any(|word| word == name);
        let is_one = self.mcp_tools().filter(|(_, name)| is_named(name)).count() == 1;
        self.without_tools(|_, name| is_one && is_named(name))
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

    /// Those past the limit that the error states.
    fn last_tools(&self) -> Option<Change> {
        let numbers = self.words().filter_map(|word| word.parse().ok());
        let most = numbers.filter(|it| (8..self.request.tools.len()).contains(it)).max();
        self.without_tools(|at, _| at >= most.unwrap_or(USUAL_MOST_TOOLS))
    }
}
