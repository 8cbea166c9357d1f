//! The request of an attempt: as it was sent if that was kept, and otherwise made again from the log.

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::codec::Streams;
use dsh_storage::log::{Attempt, Event, EventType, OwnRequest};
use dsh_storage::view::State;
use dsh_storage::{ContentId, Session, Store, StoreError, json};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{Context, Method, Operations, Scope};
use crate::agent::{Settings, request_of};
use crate::exchange::SentRequests;
use crate::provider::{ATTACHMENT_MARK, encode_marked};
use crate::wire::Protocol;
use crate::wire::known::Preset;
use crate::{ApiError, ErrorCode, limits};

/// Gives the request of an attempt as it was sent, with keys left out.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GetRequest {
    pub session_id: String,
    /// The attempt's seq, as `session.stats` lists it.
    pub seq: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SentRequest {
    pub protocol: String,
    /// Without its query. Empty if it is not known.
    pub url: String,
    /// A body that is not JSON is given as a string.
    #[schema(value_type = serde_json::Value)]
    pub body: Box<RawValue>,
    /// The body's bytes, if `body` is not exactly those.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub base64: Option<String>,
    /// It was not kept, as in an imported log. This is what today's adapter makes of the same history.
    pub rebuilt: bool,
    /// What the provider calls the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub request_id: Option<String>,
    /// The model that the provider named.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub answered_by: Option<String>,
}

/// A request whose attachments are still marks.
struct Found {
    protocol: String,
    url: String,
    body: Vec<u8>,
    mark: Option<String>,
}

/// The requests of our own agent that lead up to the one at `seq`, oldest first.
fn own_requests(session: &Session<'_>, seq: u64) -> Result<Vec<OwnRequest>, StoreError> {
    let (mut cursor, mut chain, mut next) = (session.cursor(Streams::Omit), Vec::new(), Some(seq));
    while let Some(seq) = next
        && let Some(own) = cursor.annex(seq)?.and_then(|json| json::parse::<OwnRequest>(&json).ok())
    {
        next = own.after.filter(|after| *after < seq);
        chain.push(own);
    }
    chain.reverse();
    Ok(chain)
}

fn kept(session: &Session<'_>, seq: u64) -> Result<Option<Found>, StoreError> {
    let (mut requests, mut proxied) = (SentRequests::default(), None);
    session.entries(0..seq, Streams::Omit, |entry| {
        requests.follow(&entry);
        proxied = if let Event::RequestSent(sent) = entry.event { Some(sent) } else { None };
    })?;
    let mut own = own_requests(session, seq)?;
    own.iter().for_each(|own| requests.add(&own.sent));
    let last = own.pop().map(|own| (own.sent, own.mark)).or(proxied.map(|sent| (sent, None)));
    let found = last.zip(requests.latest_body());
    Ok(found.map(|((sent, mark), body)| Found {
        protocol: sent.protocol,
        url: sent.url,
        body,
        mark,
    }))
}

/// The protocol and the body of an attempt that came through the proxy.
pub(super) fn proxied(
    session: &Session<'_>,
    seq: u64,
) -> Result<Option<(String, Vec<u8>)>, StoreError> {
    if !session.cursor(Streams::Omit).row(seq.saturating_sub(1))?.is(EventType::RequestSent) {
        return Ok(None);
    }
    Ok(kept(session, seq)?.map(|found| (found.protocol, found.body)))
}

fn with_attachments(
    body: Vec<u8>,
    mark: Option<&str>,
    store: &Store,
) -> Result<Vec<u8>, StoreError> {
    let Some(mark) = mark else { return Ok(body) };
    let mut whole = String::new();
    for (position, text) in String::from_utf8_lossy(&body).split(mark).enumerate() {
        match ContentId::parse(text).filter(|_| position % 2 == 1) {
            Some(id) => {
                BASE64_STANDARD.encode_string(store.attachment(id)?.unwrap_or_default(), &mut whole)
            }
            None => whole += text,
        }
        if whole.len() > limits::SHOWN_REQUEST_BYTES {
            let limit = limits::SHOWN_REQUEST_BYTES >> 20;
            return Err(StoreError::Invalid(format!(
                "with its attachments, that request is over {limit} MiB"
            )));
        }
    }
    Ok(whole.into_bytes())
}

impl Operations {
    async fn rebuilt(&self, state: &State, attempt: &Attempt) -> Result<Found, ApiError> {
        let request = request_of(state, &Settings::logged(state));
        let preset = Preset::named_in_log(&request.provider).map(|(_, preset)| preset);
        let replay_state = attempt.message.as_ref().and_then(|it| it.source.replay_state.as_ref());
        let protocol = replay_state
            .and_then(Protocol::of_replay_state)
            .or(preset.map(|it| it.protocol))
            .unwrap_or_default();
        let base_url = preset.and_then(|preset| preset.base_url.parse().ok());
        let dialect = preset.map(|it| it.dialect).unwrap_or_default();
        let body = encode_marked(protocol, dialect, request, (*self.store).clone()).await;
        Ok(Found {
            protocol: protocol.name().to_owned(),
            url: base_url.map(|base_url| protocol.url(&base_url).to_string()).unwrap_or_default(),
            body: body
                .map_err(|failure| ErrorCode::SessionDamaged.because(failure.message))?
                .into(),
            mark: Some(ATTACHMENT_MARK.clone()),
        })
    }
}

impl Method for GetRequest {
    const NAME: &str = "session.request";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = SentRequest;

    async fn run(self, Context { ops, .. }: Context) -> Result<SentRequest, ApiError> {
        let read = move |store: &Store| {
            let session = store.session(&self.session_id)?;
            let attempt = session.attempt(self.seq)?;
            Ok(match kept(&session, self.seq)? {
                Some(found) => (attempt, Ok(found)),
                None => (attempt, Err(Box::new(session.state_at(self.seq)?))),
            })
        };
        let (attempt, kept) = ops.store.read(read).await?;
        let rebuilt = kept.is_err();
        let Found { protocol, url, body, mark } = match kept {
            Ok(found) => found,
            Err(state) => ops.rebuilt(&state, &attempt).await?,
        };
        let finish = move |store: &Store| {
            let bytes = with_attachments(body, mark.as_deref(), store)?;
            let text = String::from_utf8_lossy(&bytes);
            let body =
                serde_json::from_str(&text).or_else(|_| serde_json::value::to_raw_value(&text));
            let body: Box<RawValue> =
                body.map_err(|error| StoreError::Internal(error.to_string()))?;
            Ok(SentRequest {
                protocol,
                url,
                base64: (body.get().as_bytes() != bytes).then(|| BASE64_STANDARD.encode(&bytes)),
                body,
                rebuilt,
                request_id: attempt.request_id().map(str::to_owned),
                answered_by: attempt.answered_by().map(str::to_owned),
            })
        };
        ops.store.read(finish).await
    }
}
