//! Running one step again in a fork, to see what the same model or another makes of it.

use dsh_storage::Store;
use dsh_storage::view::State;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::request::proxied;
use super::{Context, Fork, Method, Operations, Prompted, Scope};
use crate::agent::{Action, Fallback, OneStep, Retry, Settings, Target, request_of};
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

/// Our own adapter writes these, or they tie a request to the provider's own state.
#[rustfmt::skip]
const NOT_PARAMETERS: [&str; 9] = [
    "model", "messages", "input", "stream", "stream_options", "system", "instructions",
    "previous_response_id", "conversation",
];
/// Another model may refuse these.
const OF_ONE_MODEL: [&str; 7] = [
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "reasoning",
    "reasoning_effort",
    "thinking",
    "context_management",
];

fn drop_those_of_one_model(parameters: &mut Map<String, Value>) {
    parameters.retain(|name, _| !OF_ONE_MODEL.contains(&&name[..]));
    if let Some(Value::Object(output)) = parameters.get_mut("output_config") {
        output.shift_remove("effort");
    }
}

/// What an attempt asked.
struct Original {
    state: State,
    /// The session's own, as they are now.
    settings: Option<Settings>,
    /// The protocol and the body, if it came through the proxy. The log's header then has no parameters.
    proxied: Option<(String, Vec<u8>)>,
}

impl Operations {
    /// The provider to ask, and whether it is the attempt's own.
    fn provider_to_rerun(&self, logged: &str, wanted: Option<String>) -> (Option<String>, bool) {
        let preset = Preset::named_in_log(logged).map(|(name, _)| name);
        let is_ready =
            |name: &&str| self.providers.get(name).is_ok_and(|it| it.check_key().is_ok());
        let own = [logged].into_iter().chain(preset).find(is_ready).map(str::to_owned);
        let is_own = own.is_some() && (wanted.is_none() || wanted == own);
        (wanted.or(own), is_own)
    }

    fn step_to_rerun(
        &self,
        original: Original,
        provider: Option<String>,
        model: Option<String>,
    ) -> Result<OneStep, ApiError> {
        let mut settings = Settings::logged(&original.state);
        let asked = request_of(&original.state, &settings);
        let (provider, is_same_provider) = self.provider_to_rerun(&asked.provider, provider);
        if provider.is_none() && model.is_none() {
            let advice = format!(
                "provider {:?} is not set up here; name a provider or a model",
                asked.provider
            );
            return Err(ErrorCode::BadRequest.because(advice));
        }
        let is_other = |fallback: &Fallback| {
            fallback.provider.as_ref() == Some(&asked.provider)
                && fallback.provider != settings.provider
        };
        let was_a_fallback = settings.fallbacks.take().iter().flatten().any(is_other);
        settings.extra_body = settings.extra_body.filter(|_| is_same_provider && !was_a_fallback);
        (settings.provider, settings.model) =
            (provider, model.or(is_same_provider.then(|| asked.model.clone())));
        let is_same_model = settings.model == Some(asked.model);
        settings.temperature = asked.temperature;
        settings.reasoning_effort = asked.reasoning_effort.filter(|_| is_same_model);
        settings.max_tokens = asked.max_tokens.filter(|_| is_same_model);

        let mut for_step = Settings {
            tools: Some(asked.tools),
            mcp_servers: Some(Vec::new()),
            ..settings.clone()
        };
        if let Some((protocol, body)) = original.proxied {
            let mut parameters: Map<String, Value> =
                serde_json::from_slice(&body).unwrap_or_default();
            for_step.temperature = parameters.get("temperature").and_then(Value::as_f64);
            parameters.retain(|name, _| !NOT_PARAMETERS.contains(&&name[..]));
            let target = self
                .providers
                .get(settings.provider.as_deref().unwrap_or(self.providers.default_name()));
            for_step.extra_body =
                target.is_ok_and(|it| it.protocol().name() == protocol).then_some(parameters);
            settings.tools = None;
        }
        if !is_same_model {
            for_step
                .extra_body
                .iter_mut()
                .chain(&mut settings.extra_body)
                .for_each(drop_those_of_one_model);
        }
        // The step may itself be a rerun, whose tools and parameters were for it alone.
        if let Some(lasting) = original.settings {
            settings.tools = settings.tools.filter(|_| lasting.tools.is_some());
            settings.max_tokens = settings.max_tokens.filter(|_| lasting.max_tokens.is_some());
            settings.extra_body =
                settings.extra_body.zip(lasting.extra_body).map(|(mut sent, lasting)| {
                    sent.retain(|name, _| lasting.contains_key(name));
                    sent
                });
        }
        self.agents.checked(&settings)?;
        Ok(OneStep { for_step, afterwards: settings })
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
            session.attempt(seq)?;
            Ok(Original {
                settings: Settings::stored(session.settings()?.as_deref()),
                state: session.outline_at(seq)?,
                proxied: proxied(&session, seq)?,
            })
        };
        let step =
            context.ops.step_to_rerun(context.ops.store.read(read).await?, provider, model)?;
        let fork = Fork { session_id: parent, at_seq: Some(seq.saturating_sub(1)) };
        let session_id =
            fork.run(Context::new(context.ops.clone(), context.caller.clone())).await?.session_id;
        let retry = Action::Retry(Retry {
            target: Target::OneStep(step.into()),
            rpc_id: context.rpc_id.clone(),
        });
        match context.submit(&session_id, retry).await {
            Ok(receipt) => Ok(Reran {
                prompted: context.see_through(session_id.clone(), receipt, wait).await?,
                session_id,
            }),
            Err(refusal) => context.submit(&session_id, Action::Delete).await.and(Err(refusal)),
        }
    }
}
