//! Running one step again in a fork, to see what the same model or another makes of it.

use dsh_storage::Store;
use dsh_storage::view::State;
use dsh_storage::view::settings::MCP_TOOL_PREFIX;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Context, Fork, Method, Operations, Prompted, Scope};
use crate::agent::{Action, Retry, Settings, Target, request_of};
use crate::wire::known::Preset;
use crate::{ApiError, ErrorCode};

/// Forks just before an attempt, and asks a model the same there. It is one step: no tool is run.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rerun {
    pub session_id: String,
    /// The attempt's seq, as `session.stats` lists it.
    pub seq: u64,
    /// These two are the attempt's own unless given. A user's token cannot give them.
    pub provider: Option<String>,
    pub model: Option<String>,
    /// Answer only once the step has ended.
    pub wait: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reran {
    /// The fork.
    pub session_id: String,
    #[serde(flatten)]
    pub prompted: Prompted,
}

impl Operations {
    /// Those under which a session at `state` asks what its log shows, of the model that is wanted.
    fn settings_to_rerun(
        &self,
        state: &State,
        provider: Option<String>,
        model: Option<String>,
    ) -> Result<Settings, ApiError> {
        let mut settings = Settings::logged(state);
        let asked = request_of(state, &settings);
        let preset = Preset::named_in_log(&asked.provider).map(|(name, _)| name);
        let is_ready =
            |name: &&str| self.providers.get(name).is_ok_and(|it| it.check_key().is_ok());
        let own = [&asked.provider[..]].into_iter().chain(preset).find(is_ready).map(str::to_owned);
        let is_same_provider = provider.is_none() || provider == own;
        settings.provider = provider.or(own);
        if settings.provider.is_none() && model.is_none() {
            let advice = format!(
                "provider {:?} is not set up here; name a provider or a model",
                asked.provider
            );
            return Err(ErrorCode::BadRequest.because(advice));
        }
        settings.model = model.or(is_same_provider.then(|| asked.model.clone()));
        (settings.temperature, settings.fallbacks) = (asked.temperature, None);
        if settings.model == Some(asked.model) {
            (settings.reasoning_effort, settings.max_tokens) =
                (asked.reasoning_effort, asked.max_tokens);
        }
        settings.extra_body = settings.extra_body.filter(|_| is_same_provider);
        let (of_servers, others) = asked
            .tools
            .into_iter()
            .partition::<Vec<_>, _>(|tool| tool.name.starts_with(MCP_TOOL_PREFIX));
        settings.tools = Some(others).filter(|tools| !tools.is_empty());
        if of_servers.is_empty() {
            settings.mcp_servers = Some(Vec::new());
        }
        Ok(settings)
    }
}

impl Method for Rerun {
    const NAME: &str = "session.rerun";
    const SCOPE: Scope = Scope::Write;
    type Value = Reran;

    async fn run(self, context: Context) -> Result<Reran, ApiError> {
        let Self { session_id: parent, seq, provider, model, wait } = self;
        if provider.is_some() || model.is_some() {
            context.caller.check(Scope::Operator)?;
        }
        let (caller, id) = (context.caller.clone(), parent.clone());
        let read = move |store: &Store| {
            let session = caller.session(store, &id)?;
            session.attempt(seq).and_then(|_| session.outline_at(seq))
        };
        let settings =
            context.ops.settings_to_rerun(&context.ops.store.read(read).await?, provider, model)?;
        let settings = context.ops.agents.checked(&settings)?;
        let fork = Fork { session_id: parent, at_seq: Some(seq.saturating_sub(1)) };
        let session_id =
            fork.run(Context::new(context.ops.clone(), context.caller.clone())).await?.session_id;
        let retry = Action::Retry(Retry { target: Target::OneStep(settings), rpc_id: None });
        match context.submit(&session_id, retry).await {
            Ok(receipt) => Ok(Reran {
                prompted: context.see_through(session_id.clone(), receipt, wait).await?,
                session_id,
            }),
            Err(refusal) => context.submit(&session_id, Action::Delete).await.and(Err(refusal)),
        }
    }
}
