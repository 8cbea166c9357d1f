//! Sends one prompt, and prints its turn as it happens.

use std::time::Duration;

use anyhow::bail;
use dsh_storage::model::Record;
use futures_util::future::OptionFuture;
use serde::Deserialize;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

use super::calls::{Calls, Decision};
use super::printer::Printer;
use crate::api::methods::{Approve, Cancel, ContentPart, Prompt, ToolResult, Waiting, Withdraw};
use crate::cli::show::ending;
use crate::cli::terminal::{Terminal, excerpt, note};
use crate::client::{Client, Frame, StreamFrame};

const SHOWN_CHARS: usize = 200;
/// What the model is told of a call that was given up.
const NO_RESULT: &str = "No client answered this call, so whether the tool ran is unknown.";

struct Turn<'a> {
    client: &'a Client,
    session_id: String,
    rpc_id: String,
    printer: Printer<'a>,
    /// The latest turn to start. Another client's prompt may be ahead of ours.
    number: Option<u64>,
    is_ours: bool,
    /// Set while our prompt waits in the queue.
    prompt_id: Option<String>,
    calls: Calls,
}

pub async fn stream(
    client: &Client,
    session_id: &str,
    rpc_id: String,
    content: Vec<ContentPart>,
    tool_wait: Duration,
    out: &mut Terminal,
) -> anyhow::Result<()> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut socket = client.follow(session_id).await?;
    let mut turn = Turn {
        client,
        session_id: session_id.to_owned(),
        rpc_id,
        printer: Printer::new(out, session_id),
        number: None,
        is_ours: false,
        prompt_id: None,
        calls: Calls::new(tool_wait),
    };
    turn.take(socket.next().await?)?;
    let client_time_zone = jiff::tz::TimeZone::system().iana_name().map(str::to_owned);
    client
        .call_as(
            Some(&turn.rpc_id),
            Prompt { session_id: session_id.to_owned(), content, mode: None, client_time_zone },
        )
        .await?;
    // The socket is read during a question too, or the server would take it for dead.
    let (mut question, mut interrupted) = (None, false);
    loop {
        question = question.or_else(|| turn.calls.decide_next());
        tokio::select! {
            Some(decision) = OptionFuture::from(question.as_mut()) => {
                question = None;
                turn.carry_out(decision).await?;
            }
            () = turn.calls.run_out_of_patience(), if question.is_none() => {}
            _ = interrupts.recv() => {
                if std::mem::replace(&mut interrupted, true) {
                    bail!("stopped");
                }
                turn.stop().await?;
            }
            frame = socket.next() => if let Some(reason) = turn.take(frame?)? {
                if let Some(question) = question {
                    note("\nThe turn has ended; press Enter.");
                    question.await;
                }
                return turn.finish(&reason);
            }
        }
    }
}

impl Turn<'_> {
    /// Gives the reason once our turn has ended.
    fn take(&mut self, frame: Frame) -> anyhow::Result<Option<Value>> {
        match frame {
            Frame::Event { event } => return self.event(event),
            Frame::Stream { frame: StreamFrame::Chunks { index, stream } } => {
                self.print(index, &stream)?
            }
            Frame::Subscribed { waiting, active_attempt } => {
                self.print(0, &active_attempt.map(|attempt| attempt.stream).unwrap_or_default())?;
                self.note_waiting(waiting);
            }
            Frame::Waiting { waiting } => self.note_waiting(waiting),
            Frame::Stream { frame: StreamFrame::End { outcome } }
                if self.is_ours && outcome["kind"] == "abandoned" =>
            {
                self.printer.discard(&[])?;
                bail!("the answer could not be saved; the disk may be full");
            }
            Frame::Removed => bail!("the session was deleted"),
            Frame::Error { error } => return Err(error.into()),
            Frame::Stream { .. } | Frame::Other => {}
        }
        Ok(None)
    }

    fn print(&mut self, index: usize, stream: &[Record]) -> std::io::Result<()> {
        if self.is_ours { self.printer.live(index, stream) } else { Ok(()) }
    }

    fn event(&mut self, mut event: Value) -> anyhow::Result<Option<Value>> {
        let mut data = event["data"].take();
        let text = |value: &Value| excerpt(value.as_str().unwrap_or_default(), SHOWN_CHARS);
        match event["type"].as_str().unwrap_or_default() {
            "turn/start" => self.number = data["turn"].as_u64(),
            "user/message" => self.is_ours |= data["source"]["rpcId"] == self.rpc_id,
            "agent/inbox/spliced" if data["inserted"][0]["source"]["rpcId"] == self.rpc_id => {
                self.prompt_id = data["inserted"][0]["id"].as_str().map(str::to_owned);
            }
            _ if !self.is_ours => {}
            "assistant/message" => self.printer.keep(&Vec::deserialize(&data["stream"])?)?,
            "assistant/attempt" => self.printer.discard(&Vec::deserialize(&data["stream"])?)?,
            "llm/retry" => note(format_args!(
                "[{}; trying again in {} ms]",
                text(&data["failure"]["message"]),
                data["delayMs"]
            )),
            "tool/call" => {
                note(format_args!("→ {} {}", text(&data["name"]), text(&data["arguments"])))
            }
            "tool/result" => {
                note(format_args!("← {}", text(&data["message"]["content"][0]["text"])))
            }
            "turn/end" => return Ok(Some(data["reason"].take())),
            _ => {}
        }
        Ok(None)
    }

    fn note_waiting(&mut self, Waiting { calls, .. }: Waiting) {
        if self.is_ours {
            self.calls.update(calls);
        }
    }

    async fn carry_out(&mut self, decision: Decision) -> anyhow::Result<()> {
        let session_id = self.session_id.clone();
        let outcome = match decision {
            Decision::Approve { call_id, approved } => {
                self.client.call(Approve { session_id, call_id, approved }).await
            }
            Decision::GiveUp { call_id } => {
                let content = vec![ContentPart::Text { text: NO_RESULT.to_owned() }];
                self.client
                    .call(ToolResult { session_id, call_id, content, is_error: Some(true) })
                    .await
            }
            Decision::KeepWaiting => {
                self.calls.wait_again();
                return Ok(());
            }
            Decision::StopTurn => return self.stop().await,
        };
        // Another client may have answered first.
        if let Err(error) = outcome {
            note(format_args!("[{error}]"));
        }
        Ok(())
    }

    /// Stops our turn, and never another client's.
    async fn stop(&self) -> anyhow::Result<()> {
        let session_id = self.session_id.clone();
        if let Some(prompt_id) = self.prompt_id.clone().filter(|_| !self.is_ours)
            && self
                .client
                .call(Withdraw { session_id: session_id.clone(), prompt_id })
                .await
                .is_ok()
        {
            bail!("stopped before the prompt ran");
        }
        self.client
            .call(Cancel { session_id, turn: self.number.filter(|_| self.is_ours) })
            .await
            .map(drop)
    }

    fn finish(mut self, reason: &Value) -> anyhow::Result<()> {
        self.printer.end_turn(reason)?;
        match ending(reason) {
            Some(ending) if reason["kind"] == "max-tokens" => note(format_args!("[{ending}]")),
            Some(ending) => bail!(ending),
            None => {}
        }
        Ok(())
    }
}
