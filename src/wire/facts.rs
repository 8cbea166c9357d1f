//! What a request must look like for one model at one provider. The values are in `known.toml`.

use serde::Deserialize;

use super::Request;

/// From least to most. Groq's `default` is the one level that its Qwen models have.
const EFFORTS: [&str; 8] = ["none", "minimal", "low", "medium", "default", "high", "xhigh", "max"];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Facts {
    /// The header for the key, if not the protocol's own.
    pub key_header: Option<String>,

    /// The levels that the model takes, with `none` if it can do without reasoning. Unset, any level
    /// is passed on.
    pub efforts: Option<Vec<String>>,
    /// The level to send for a session that has chosen none.
    pub default_effort: Option<String>,
    pub reasons_by_default: bool,
    pub effort_form: EffortForm,
    pub thinking: Thinking,
    /// Whether to ask for a summary of reasoning that is otherwise hidden. Unset, only Responses does.
    pub summarises: Option<bool>,
    pub encrypts_reasoning: bool,
    pub temperature: Temperature,
    pub most_temperature: Option<f64>,
    /// The output cap of a Messages request that sets none, since that protocol needs one.
    pub default_cap: u64,
    /// What Chat calls the output cap.
    pub cap_member: String,
    pub stream_options: bool,
    /// The prompt is cached only on request.
    pub caches: bool,

    /// Which earlier answers must have `reasoning_content`, whoever wrote them.
    pub demands_reasoning: Demand,
    /// The model's own reasoning may go back to it.
    pub returns_reasoning: bool,
    /// Reasoning that came between tags in the text must go back there.
    pub thinks_inline: bool,
    pub unsigned_thinking: UnsignedThinking,
    /// A signature covers the system prompt, the tools and all earlier messages.
    pub signs_context: bool,
    /// The first call of each answer must have a signature, if only a placeholder.
    pub demands_call_signature: bool,
    pub call_ids: CallIds,
    /// Two user messages may not follow each other.
    pub merges_prompts: bool,
    /// A user message may not follow a tool's result.
    pub answers_results: bool,

    pub most_tools: Option<usize>,
    /// A call can be forced only with thinking off. On Messages that always holds.
    pub forcing_bars_thinking: bool,
    /// Schemas may use only the commonest keywords.
    pub plain_schemas: bool,
    /// It can be asked for JSON, but not for a schema, which then goes into the system prompt.
    pub json_mode_only: bool,
    /// Each object of an answer's schema must forbid the properties that it does not list.
    pub closes_schemas: bool,
    /// On Responses too, it finds an answer's schema only where Chat has it.
    pub reads_chats_schema: bool,
    pub most_images: Option<usize>,
    /// In pixels.
    pub most_image_side: Option<u64>,
    /// With more images than the first number, no side may be longer than the second.
    pub crowded_images: Option<(usize, u64)>,
    /// For one image and for all, as base64.
    pub most_image_bytes: Option<u64>,
    pub most_images_bytes: Option<u64>,
    /// Set for a server that silently drops what is past its window.
    pub truncation_advice: Option<String>,
}

impl Default for Facts {
    fn default() -> Self {
        Self {
            key_header: None,
            efforts: None,
            default_effort: None,
            reasons_by_default: false,
            effort_form: EffortForm::Plain,
            thinking: Thinking::Adaptive,
            summarises: None,
            encrypts_reasoning: true,
            temperature: Temperature::Always,
            most_temperature: None,
            default_cap: 8192,
            cap_member: "max_tokens".to_owned(),
            stream_options: true,
            caches: false,
            demands_reasoning: Demand::Never,
            returns_reasoning: true,
            thinks_inline: false,
            unsigned_thinking: UnsignedThinking::Own,
            signs_context: false,
            demands_call_signature: false,
            call_ids: CallIds::Portable,
            merges_prompts: false,
            answers_results: false,
            most_tools: None,
            forcing_bars_thinking: false,
            plain_schemas: false,
            json_mode_only: false,
            closes_schemas: false,
            reads_chats_schema: false,
            most_images: None,
            most_image_side: None,
            crowded_images: None,
            most_image_bytes: None,
            most_images_bytes: None,
            truncation_advice: None,
        }
    }
}

/// How Chat asks for an effort.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum EffortForm {
    Plain,
    DeepSeek,
    OpenRouter,
    /// Also as arguments of the model's chat template.
    Template,
}

/// How Messages asks for thinking.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Thinking {
    Adaptive,
    Enabled,
    /// With a number of tokens in place of an effort.
    Budget,
}

/// When the model takes a temperature.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Temperature {
    Always,
    WithoutReasoning,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Demand {
    Never,
    WithCalls,
    Always,
}

/// Whose thinking Messages takes without a signature.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum UnsignedThinking {
    Never,
    Own,
    Always,
}

/// The form that other models' call ids must be given.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CallIds {
    Portable,
    /// Nine letters or digits.
    Mistral,
    /// `functions.NAME:N`.
    Kimi,
}

/// How much a request asks the model to reason.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reasoning<'a> {
    ProvidersDefault,
    Off,
    Effort(&'a str),
}

impl Facts {
    /// The level that the model takes which is nearest to the one that was chosen.
    pub(super) fn reasoning<'a>(&'a self, request: &'a Request) -> Reasoning<'a> {
        let chosen = match request.reasoning_effort.as_deref().or(self.default_effort.as_deref()) {
            None => return Reasoning::ProvidersDefault,
            Some("off") => "none",
            Some(chosen) => chosen,
        };
        let rank = |effort: &str| EFFORTS.iter().position(|known| *known == effort);
        let effort = match (&self.efforts, rank(chosen)) {
            (Some(taken), _) if taken.is_empty() => return Reasoning::ProvidersDefault,
            (Some(taken), Some(wanted)) => {
                // Asking for a little reasoning never switches it off, if there is any to be had.
                let distance = |effort: &&String| {
                    let rank = rank(effort).unwrap_or_default();
                    (rank == 0 && wanted > 0, rank.abs_diff(wanted), rank)
                };
                taken.iter().min_by_key(distance).map_or(chosen, String::as_str)
            }
            _ => chosen,
        };
        if effort == "none" { Reasoning::Off } else { Reasoning::Effort(effort) }
    }

    pub fn will_reason(&self, request: &Request) -> bool {
        match self.reasoning(request) {
            Reasoning::ProvidersDefault => self.reasons_by_default,
            Reasoning::Off => false,
            Reasoning::Effort(_) => true,
        }
    }

    pub fn temperature(&self, request: &Request) -> Option<f64> {
        let is_taken = match self.temperature {
            Temperature::Always => true,
            Temperature::WithoutReasoning => !self.will_reason(request),
            Temperature::Never => false,
        };
        let chosen = request.temperature.filter(|_| is_taken)?;
        Some(self.most_temperature.map_or(chosen, |most| chosen.min(most)))
    }
}
