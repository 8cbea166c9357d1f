//! Another node's link to this one, on which it is told what happens here.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::time::timeout;

use super::HEARTBEAT;
use crate::session::Hub;
use crate::session::gossip::{Report, Wish};

/// Ends, with nothing to report, when the link does. The other node then links again.
pub(crate) async fn report_to(hub: Arc<Hub>, link: impl AsyncRead + AsyncWrite) -> Option<()> {
    let (wishes, out) = tokio::io::split(link);
    let (listener, mut unsent) = hub.gossip.add_listener();
    hub.report_waiting_calls(&listener);
    let granting = async {
        let (mut wishes, mut watched) = (BufReader::new(wishes).lines(), HashMap::new());
        loop {
            match serde_json::from_str(&wishes.next_line().await.ok()??).ok()? {
                Wish::Watch { number, session_id } => drop(
                    watched.insert(number, hub.report_on(&session_id, listener.clone(), number)),
                ),
                Wish::Unwatch { number } => drop(watched.remove(&number)),
                Wish::Sync => listener.tell(&Report::Synced),
            }
        }
    };
    let sending = async {
        let mut out = BufWriter::new(out);
        loop {
            let Ok(line) = timeout(HEARTBEAT, unsent.recv()).await else {
                listener.tell(&Report::Heartbeat);
                continue;
            };
            out.write_all((line? + "\n").as_bytes()).await.ok()?;
            if unsent.is_empty() {
                out.flush().await.ok()?;
            }
        }
    };
    tokio::select! {
        ended = granting => ended,
        ended = sending => ended,
        () = listener.is_behind.cancelled() => None,
    }
}
