//! Finds the cause in a provider's error, and sorts it into one of the stable codes.

use dsh_storage::json;
use dsh_storage::model::Failure;
use serde_json::Value;

use super::failure::{
    AUTH, CONTENT_REFUSED, CONTEXT_WINDOW_EXCEEDED, INVALID_REQUEST, QUOTA, RATE_LIMIT, SERVER,
    TIMEOUT,
};
use super::known::Wording;

/// How many gateways may have wrapped an error in one of their own.
const MOST_WRAPPINGS: usize = 3;

/// What an error says, with all that it wraps.
#[derive(Default)]
struct Report {
    message: String,
    /// Its types and codes.
    labels: Vec<String>,
    status: Option<u16>,
    delay_ms: Option<u64>,
    /// The limit that was reached is a daily one, whatever delay is named.
    is_daily: bool,
}

impl Report {
    fn read(body: &str, wrappings: usize) -> Self {
        let parsed: Value = json::parse(body).unwrap_or_default();
        let outer = parsed.get(0).unwrap_or(&parsed);
        let holders = ["error", "base_resp"].into_iter().filter_map(|key| outer.get(key));
        let error = holders.into_iter().find(|error| error.is_object()).unwrap_or(outer);
        let messages = [
            &error["message"],
            &outer["detail"],
            &outer["error"],
            &error["msg"],
            &error["status_msg"],
            error,
        ];
        let message = messages.into_iter().find(|it| !it.is_null() && *it != "");
        let message = message.map_or_else(|| body.to_owned(), describe);
        let number = |key| error[key].as_u64().or_else(|| error[key].as_str()?.parse().ok());
        let statuses = ["code", "status_code", "status"].into_iter().filter_map(number);
        let labels =
            [&error["type"], &error["code"], &error["status"], &error["innererror"]["code"]];
        let details = || error["details"].as_array().into_iter().flatten();
        let seconds =
            |detail: &Value| detail["retryDelay"].as_str()?.strip_suffix('s')?.parse().ok();
        let mut report = Self {
            message: message.trim().to_owned(),
            labels: labels.into_iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            status: statuses.filter_map(|it| it.try_into().ok()).find(|it| (400..600).contains(it)),
            delay_ms: details()
                .find_map(seconds)
                .map(|seconds: f64| (seconds * 1000.0).ceil() as u64),
            is_daily: details().any(|detail| detail["violations"].to_string().contains("PerDay")),
        };
        if let Some(param) = error["param"].as_str().filter(|it| !report.message.contains(it)) {
            report.message += &format!(" ({param})");
        }
        if wrappings < MOST_WRAPPINGS {
            // OpenRouter says only "Provider returned error", and keeps the provider's own here.
            match &error.get("metadata").unwrap_or(&outer["metadata"])["raw"] {
                Value::Null if report.message.starts_with(['{', '[']) && report.message != body => {
                    let wrapped = std::mem::take(&mut report.message);
                    report.add(Self::read(&wrapped, wrappings + 1));
                }
                Value::Null => {}
                Value::String(raw) => report.add(Self::read(raw, wrappings + 1)),
                raw => report.add(Self::read(&raw.to_string(), wrappings + 1)),
            }
        }
        report
    }

    fn add(&mut self, cause: Self) {
        let separator = if self.message.is_empty() || cause.message.is_empty() { "" } else { ": " };
        self.message = format!("{}{separator}{}", self.message, cause.message);
        self.labels.extend(cause.labels);
        self.status = self.status.or(cause.status);
        self.delay_ms = self.delay_ms.or(cause.delay_ms);
        self.is_daily |= cause.is_daily;
    }

    fn code(&self, status: Option<u16>) -> String {
        let (wording, said) =
            (Wording::get(), format!("{} {}", self.message, self.labels.join(" ")));
        let is = |statuses: &[u16]| status.is_some_and(|status| statuses.contains(&status));
        let labelled = |labels: &[&str]| self.labels.iter().any(|it| labels.contains(&&it[..]));
        let is_limited = is(&[429]) || (status.is_none() && wording.rate_limit.is_in(&said));
        // Gemini words every limit as a quota. One that passes comes with a delay.
        let will_pass =
            !self.is_daily && (self.delay_ms.is_some() || wording.passing_limit.is_in(&said));
        let code = match status {
            _ if is(&[401]) || labelled(&["authentication_error"]) => AUTH,
            _ if is_limited && will_pass => RATE_LIMIT,
            _ if is(&[402]) || self.is_daily || wording.quota.is_in(&said) => QUOTA,
            _ if is_limited || labelled(&["rate_limit_error"]) => RATE_LIMIT,
            _ if wording.throttled.is_in(&said) => RATE_LIMIT,
            _ if wording.context.is_in(&said) => CONTEXT_WINDOW_EXCEEDED,
            _ if status <= Some(500) && wording.filter.is_in(&said) => CONTENT_REFUSED,
            Some(500..) if wording.invalid.is_in(&said) => INVALID_REQUEST,
            Some(500..) if labelled(&["timeout_error"]) => TIMEOUT,
            Some(500..) => SERVER,
            _ if is(&[403]) || labelled(&["permission_error"]) || wording.bad_key.is_in(&said) => {
                AUTH
            }
            _ if is(&[408]) || labelled(&["timeout_error"]) => TIMEOUT,
            _ if is(&[400, 413, 422]) || labelled(&["invalid_request_error"]) => INVALID_REQUEST,
            None if self.labels.iter().any(|it| it.contains("image")) => INVALID_REQUEST,
            None if wording.invalid.is_in(&said) => INVALID_REQUEST,
            _ if labelled(&["api_error", "overloaded_error"]) => SERVER,
            Some(status) => return format!("HTTP_{status}"),
            None => SERVER,
        };
        code.to_owned()
    }
}

/// A message as text. Servers that are built on FastAPI send a list of faults in its place.
fn describe(message: &Value) -> String {
    let fault = |fault: &Value| {
        let path = fault["loc"].as_array()?.iter().map(describe).collect::<Vec<_>>().join(".");
        Some(format!("{path}: {}", fault["msg"].as_str()?))
    };
    let faults = message.get("detail").unwrap_or(message).as_array();
    match (message, faults.and_then(|it| it.iter().map(fault).collect::<Option<Vec<_>>>())) {
        (Value::String(text), _) => text.clone(),
        (_, Some(faults)) => faults.join("; "),
        _ => message.to_string(),
    }
}

/// Sorts an error body. `status` is `None` for one that came inside a stream.
pub fn classify(status: Option<u16>, body: &str) -> Failure {
    let report = Report::read(body, 0);
    let status = status.or(report.status).filter(|status| (100..600).contains(status));
    let code = report.code(status);
    let delay = report.delay_ms.filter(|delay| *delay > 0 && code != QUOTA);
    let message = match (report.message, status) {
        (message, _) if !message.is_empty() => message,
        (_, Some(status)) => format!("the provider answered with status {status}"),
        (_, None) => "the provider reported an error".to_owned(),
    };
    Failure {
        status,
        provider_retry_after_ms: delay.map(Into::into),
        ..Failure::new(code, message)
    }
}

/// Whether an event of a stream is an error that has no `error` member.
pub fn is_bare_error(data: &str) -> bool {
    let event: Value = json::parse(data).unwrap_or_default();
    let has_status = |key| event[key].as_u64().is_some_and(|code| (400..600).contains(&code));
    event["object"] == "error"
        || event["type"] == "error"
        || event["base_resp"]["status_code"].as_u64().is_some_and(|code| code > 0)
        || ["code", "status_code", "status"].into_iter().any(has_status)
}
