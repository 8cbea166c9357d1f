//! Sends one prompt, and prints its turn as it happens.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::bail;
use dsh_storage::codec::Streams;
use dsh_storage::log::{Event, Row, TurnEnd};
use dsh_storage::model::{Block, Message, Record};
use dsh_storage::view::Reader;
use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::calls::{Calls, Decision};
use super::printer::Printer;
use crate::cli::connection::Connection;
use crate::cli::terminal::{Terminal, excerpt, note};
use crate::client::{Client, Frame, StreamFrame};
use crate::ops::{Approve, Cancel, ContentPart, Prompt, ToolResult, Waiting, Withdraw};
use crate::passage::ending;
use crate::session::frames::Settlement;

const SHOWN_CHARS: usize = 200;
/// What the model is told of a call that was given up.
const NO_RESULT: &str = "No client answered this call, so whether the tool ran is unknown.";

struct Turn<'a> {
    client: Client,
    /// Of the latest event.
    seq: Option<u64>,
    session_id: String,
    rpc_id: String,
    printer: Printer<'a>,
    /// The latest turn to start. Another client's prompt may be ahead of ours.
    number: Option<u64>,
    is_ours: bool,
    /// Set while our prompt waits in the queue.
    prompt_id: Option<String>,
    calls: Calls,
    /// Since when the turn ahead of ours has been waiting for a client.
    held_up_since: Option<Instant>,
}

pub async fn stream(
    connection: &Connection<'_>,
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
        client: client.clone(),
        seq: None,
        session_id: session_id.to_owned(),
        rpc_id,
        printer: Printer::new(out, session_id),
        number: None,
        is_ours: false,
        prompt_id: None,
        calls: Calls::new(tool_wait),
        held_up_since: None,
    };
    turn.take(socket.next().await?)?;
    let client_time_zone = jiff::tz::TimeZone::system().iana_name().map(str::to_owned);
    client
        .call_as(
            Some(&turn.rpc_id),
            Prompt {
                session_id: session_id.to_owned(),
                content,
                client_time_zone,
                ..Prompt::default()
            },
        )
        .await?;
    // The socket is read during a question too, or the server would take it for dead.
    let (mut question, mut interrupted) = (None, false);
    loop {
        question = question.or_else(|| turn.calls.decide_next());
        let held_up = turn.held_up_since.map(|since| sleep_until(since + tool_wait));
        let next_frame = async {
            if connection.is_through_node() {
                socket.next_while_answered().await
            } else {
                socket.next().await
            }
        };
        tokio::select! {
            Some(()) = OptionFuture::from(held_up), if turn.prompt_id.is_some() => turn.stop_queueing().await?,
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
            frame = next_frame => match (frame, turn.seq) {
                (Err(error), Some(seq)) => {
                    let found = connection.follow_on_another_node(session_id, seq).await;
                    (turn.client, socket) = found.ok_or(error)?;
                }
                (frame, _) => if let Some(reason) = turn.take(frame?)? {
                    if let Some(question) = question {
                        note("\nThe turn has ended; press Enter.");
                        question.await;
                    }
                    return turn.finish(&reason);
                }
            }
        }
    }
}

impl Turn<'_> {
    /// Gives the reason once our turn has ended.
    fn take(&mut self, frame: Frame) -> anyhow::Result<Option<TurnEnd>> {
        match frame {
            Frame::Event { event } => {
                self.seq = event["seq"].as_u64();
                let line = event.to_string();
                return self.event(Reader::new(Streams::Include).event(&Row::parse(&line)?));
            }
            Frame::Stream { frame: StreamFrame::Chunks { index, stream } } => {
                self.print(index, &stream)?
            }
            Frame::Subscribed { waiting, active_attempt } => {
                self.print(0, &active_attempt.map(|attempt| attempt.stream).unwrap_or_default())?;
                self.note_waiting(waiting);
            }
            Frame::Waiting { waiting } => self.note_waiting(waiting),
            Frame::Stream { frame: StreamFrame::End { outcome } }
                if self.is_ours && outcome == Settlement::Abandoned =>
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

    fn event(&mut self, event: Event) -> anyhow::Result<Option<TurnEnd>> {
        let short = |text: &str| excerpt(text, SHOWN_CHARS);
        match event {
            Event::TurnStart(started) => self.number = Some(started.turn),
            Event::UserMessage(prompt) => self.is_ours |= self.sent(&prompt.0),
            Event::Splice(splice) => {
                if let Some(prompt) = splice.inserted.iter().find(|prompt| self.sent(prompt)) {
                    self.prompt_id = Some(prompt.id.clone());
                }
            }
            _ if !self.is_ours => {}
            Event::AssistantMessage(attempt) => self.printer.keep(&attempt.stream)?,
            Event::AssistantAttempt(attempt) => self.printer.discard(&attempt.stream)?,
            Event::Retry(retry) => note(format_args!(
                "[{}; trying again in {} ms]",
                short(&retry.failure.message),
                retry.delay_ms.unwrap_or(0.into())
            )),
            Event::Notice(notice) => note(format_args!("[{}]", notice.message)),
            Event::ToolCall(call) => {
                note(format_args!("→ {} {}", short(&call.name), short(&call.arguments)))
            }
            Event::ToolResult(result) => match result.message.content.first() {
                Some(Block::Text { text }) => note(format_args!("← {}", short(text))),
                _ => note("← "),
            },
            Event::TurnEnd(ended) => return Ok(Some(ended.reason)),
            _ => {}
        }
        Ok(None)
    }

    fn sent(&self, prompt: &Message) -> bool {
        prompt.source.rpc_id.as_ref() == Some(&self.rpc_id)
    }

    fn note_waiting(&mut self, Waiting { calls, .. }: Waiting) {
        if self.is_ours {
            self.calls.update(calls);
        } else if calls.is_empty() {
            self.held_up_since = None;
        } else {
            self.held_up_since.get_or_insert_with(Instant::now);
        }
    }

    /// The turn ahead is another client's, so only our own prompt is given up.
    async fn stop_queueing(&mut self) -> anyhow::Result<()> {
        const CAUSE: &str =
            "the turn ahead of this prompt is waiting for a tool's result or approval";
        self.held_up_since = None;
        if std::io::stdin().is_terminal() {
            note(format_args!("[{CAUSE}; Ctrl-C takes the prompt back]"));
        } else if self.withdraw().await {
            bail!(
                "{CAUSE}, so the prompt was not run; answer or cancel that turn, or raise --tool-wait"
            );
        }
        Ok(())
    }

    /// False if our prompt is not in the queue.
    async fn withdraw(&self) -> bool {
        match self.prompt_id.clone() {
            Some(prompt_id) if !self.is_ours => self
                .client
                .call(Withdraw { session_id: self.session_id.clone(), prompt_id })
                .await
                .is_ok(),
            _ => false,
        }
    }

    async fn carry_out(&mut self, decision: Decision) -> anyhow::Result<()> {
        let session_id = self.session_id.clone();
        let outcome = match decision {
            Decision::Approve { call_id, approved } => {
                self.client.call(Approve { session_id, call_id, approved, wait: None }).await
            }
            Decision::GiveUp { call_id } => {
                let content = vec![ContentPart::Text { text: NO_RESULT.to_owned() }];
                self.client
                    .call(ToolResult {
                        session_id,
                        call_id,
                        content,
                        is_error: Some(true),
                        wait: None,
                    })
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
        if self.withdraw().await {
            bail!("stopped before the prompt ran");
        }
        self.client
            .call(Cancel { session_id, turn: self.number.filter(|_| self.is_ours) })
            .await
            .map(drop)
    }

    fn finish(mut self, reason: &TurnEnd) -> anyhow::Result<()> {
        self.printer.end_turn(reason)?;
        match ending(reason) {
            Some(ending) if *reason == TurnEnd::MaxTokens => note(format_args!("[{ending}]")),
            Some(ending) => bail!(ending),
            None => {}
        }
        Ok(())
    }
}
