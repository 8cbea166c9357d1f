//! Making a session.

use std::collections::BTreeMap;

use dsh_storage::log::{Header, short_id};
use dsh_storage::model::Message;
use dsh_storage::now_ms;
use dsh_storage::view::{Journal, Labels, State, tell};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sessions::checked_title;
use super::{ContentPart, Context, Method, Scope, SessionId};
use crate::agent::{Action, Settings};
use crate::content::Content;
use crate::users::{Caller, UserToken};
use crate::{ApiError, ErrorCode, limits};

/// Stands as the provider and the model of an answer that no model gave.
const SEEDED: &str = "seeded";

/// Creates a session. With a user's token, it is that user's and has the token's settings.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Create {
    /// One is made up if this is absent.
    pub session_id: Option<String>,
    pub title: Option<String>,
    /// Whose it is. This never changes, and forks inherit it.
    pub user: Option<String>,
    /// The application's own, for finding it again. Forks inherit it.
    pub metadata: Option<BTreeMap<String, String>>,
    /// The conversation so far. No model is called for it.
    pub messages: Option<Vec<Seed>>,
    #[serde(flatten)]
    pub settings: Settings,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    pub role: SeedRole,
    pub content: SeedContent,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SeedRole {
    User,
    Assistant,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a message's content must be a string, or a list as in a prompt")]
pub enum SeedContent {
    Text(String),
    Parts(Vec<ContentPart>),
}

impl Seed {
    fn into_message(self, attachments: &mut Vec<Vec<u8>>) -> Result<Message, ApiError> {
        let content = Content::of_prompt(match self.content {
            SeedContent::Text(text) => vec![ContentPart::Text { text }],
            SeedContent::Parts(parts) => parts,
        })?;
        if matches!(self.role, SeedRole::Assistant) && !content.attachments.is_empty() {
            return Err(ErrorCode::BadRequest.because("an assistant's message can hold only text"));
        }
        attachments.extend(content.attachments);
        Ok(match self.role {
            SeedRole::User => Message::user(content.blocks),
            SeedRole::Assistant => Message::assistant(content.blocks, SEEDED, SEEDED, None),
        })
    }
}

impl Create {
    /// What the call comes to when it is made with `token`.
    fn within(self, token: &UserToken) -> Result<Self, ApiError> {
        let sets_more = self.settings != Settings::default()
            || (self.metadata.is_some() || self.messages.is_some())
            || self.user.as_deref().is_some_and(|user| user != token.user());
        if sets_more {
            return Err(ErrorCode::Forbidden
                .because("a user's token can give only a sessionId and a title"));
        }
        let only = token.grant.session.as_ref().map(|only| only.id.clone());
        if only.is_some() && self.session_id.is_some() && self.session_id != only {
            return Err(ErrorCode::Forbidden.because("this token is for another session"));
        }
        let settings = Settings::stored(Some(&token.grant.settings));
        Ok(Self {
            session_id: self.session_id.or(only),
            user: Some(token.user().to_owned()),
            settings: settings
                .ok_or_else(|| ErrorCode::Internal.because("the token's settings are lost"))?,
            ..self
        })
    }

    /// The session's first events, with all that is stored beside them.
    fn into_journal(self, id: &str) -> Result<Journal, ApiError> {
        let (mut journal, seeds) =
            (Journal::new(id, State::default()), self.messages.unwrap_or_default());
        if seeds.len() > limits::SEEDED_MESSAGES {
            let most = limits::SEEDED_MESSAGES;
            return Err(
                ErrorCode::TooLarge.because(format!("a session may start with {most} messages"))
            );
        }
        let attachments = &mut journal.unsaved().attachments;
        let messages: Vec<_> = seeds
            .into_iter()
            .map(|seed| seed.into_message(attachments))
            .collect::<Result<_, _>>()?;
        tell(self.settings.system.as_deref().unwrap_or_default(), messages, &mut journal);
        if let Some(title) = self.title {
            journal.title(&checked_title(&title)?, None);
        }
        journal.unsaved().labels =
            Some(Labels { user: self.user, metadata: self.metadata.unwrap_or_default() });
        Ok(journal)
    }
}

impl Method for Create {
    const NAME: &str = "session.create";
    const SCOPE: Scope = Scope::Write;
    type Value = SessionId;

    async fn run(self, context: Context) -> Result<SessionId, ApiError> {
        let create = match context.caller.token() {
            Some(token) => self.within(token)?,
            None => self,
        };
        let (ops, id) = (context.ops.clone(), create.session_id.clone().unwrap_or_else(short_id));
        let (header, is_large) = (Header::new(&id, now_ms()), create.messages.is_some());
        let submit = move || {
            let has_settings = create.settings != Settings::default();
            let settings =
                has_settings.then(|| ops.agents.checked(&create.settings)).transpose()?;
            let mut journal = create.into_journal(&header.id)?;
            journal.unsaved().settings = settings;
            Ok::<_, ApiError>(ops.store.create_with(header, &journal.take()))
        };
        let commit = if is_large { context.ops.store.reads.run(submit).await? } else { submit() }?;
        commit.await?;
        context.ops.mcp.refresh();
        context.announce(id).await
    }
}

impl Context {
    /// For a session that has just been stored.
    pub(super) async fn announce(&self, session_id: String) -> Result<SessionId, ApiError> {
        self.ops.hub.session_added(&session_id);
        // The erasure of its user may have looked for sessions a moment too early.
        if self.caller.token().is_some_and(|token| token.is_revoked_in(&self.ops.store) == Ok(true))
        {
            self.ops.agents.act(Caller::Operator, &session_id, Action::Delete).await.ok();
            return Err(self.caller.clone().lapse().await);
        }
        Ok(SessionId { session_id })
    }
}
