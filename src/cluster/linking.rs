//! This node's links to the others, on which it hears what they do.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use dsh_storage::json;
use dsh_storage::store::{Member, NodeId};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::HEARTBEAT;
use crate::lane::apart;
use crate::node::Node;
use crate::ops::Operations;
use crate::session::gossip::Report;

const RELINK_AFTER: Duration = Duration::from_millis(250);

pub(super) async fn keep_linked(ops: Arc<Operations>, node: Arc<Node>) {
    let (mut peers, mut links) = (node.peers(), HashMap::new());
    loop {
        links.retain(|_, (_, link): &mut (NodeId, AbortOnDropHandle<()>)| !link.is_finished());
        for peer in peers.borrow_and_update().iter() {
            if links.get(&peer.secret).is_some_and(|(id, _)| *id == peer.id) {
                continue;
            }
            let earlier = links.remove(&peer.secret);
            let following = follow_peer(ops.clone(), node.clone(), peer.clone());
            // On a token thread, since it carries tokens.
            let link = ops.hub.runtimes.choose().spawn(async move {
                // A process that has joined again would otherwise be heard twice.
                if let Some((_, earlier)) = earlier {
                    earlier.await.ok();
                }
                following.await
            });
            links.insert(peer.secret.clone(), (peer.id, AbortOnDropHandle::new(link)));
        }
        if peers.changed().await.is_err() {
            return;
        }
    }
}

/// Ends once the peer has left the roster.
async fn follow_peer(ops: Arc<Operations>, node: Arc<Node>, peer: Member) {
    let (mut peers, mut has_told_all) = (node.peers(), false);
    let left = async {
        peers.wait_for(|all| !all.contains(&peer)).await.ok();
        // Its farewell may still be on its way.
        sleep(RELINK_AFTER).await;
    };
    let listening = async {
        let (mut has_warned, mut list_doubted) = (false, Instant::now());
        while let Err(error) = listen(&ops, &node, &peer).await {
            ops.hub.gossip.remove_link(peer.id);
            if !std::mem::replace(&mut has_warned, true) && !ops.agents.is_draining() {
                tracing::warn!(
                    node = peer.url,
                    error = format!("{error:#}"),
                    "cannot hear another node"
                );
            }
            ops.users.doubt();
            let hub = ops.hub.clone();
            apart(move || hub.gossip.look_in_store()).await.ok();
            if list_doubted.elapsed() > node.lease {
                list_doubted = Instant::now();
                ops.hub.doubt_list();
            }
            sleep(RELINK_AFTER).await;
        }
        has_told_all = true;
        ops.hub.gossip.remove_link(peer.id);
        std::future::pending().await
    };
    tokio::select! {
        () = left => {}
        () = listening => {}
    }
    ops.hub.gossip.remove_link(peer.id);
    ops.hub.forget_calls_of(peer.id);
    if !has_told_all {
        ops.hub.doubt();
        ops.users.doubt();
    }
}

/// Ends well only at the peer's farewell.
async fn listen(ops: &Arc<Operations>, node: &Node, peer: &Member) -> anyhow::Result<()> {
    let (reports, mut out) = tokio::io::split(node.link_to(peer).await?);
    let mut wishes = ops.hub.gossip.add_link(peer.id);
    let wishing = async {
        while let Some(wish) = wishes.recv().await {
            out.write_all((json::to_string(&wish) + "\n").as_bytes()).await?;
            out.flush().await?;
        }
        anyhow::bail!("the link was replaced")
    };
    let hearing = async {
        let mut reports = BufReader::new(reports).lines();
        loop {
            let line = timeout(5 * HEARTBEAT, reports.next_line())
                .await??
                .context("it closed the link")?;
            // A newer node may say more than this one knows of.
            match serde_json::from_str(&line) {
                Ok(Report::Farewell) => return Ok(()),
                Ok(report) => hear(ops, peer.id, report).await,
                Err(_) => ops.hub.doubt(),
            }
        }
    };
    tokio::select! {
        outcome = wishing => outcome,
        outcome = hearing => outcome,
    }
}

async fn hear(ops: &Arc<Operations>, peer: NodeId, report: Report) {
    let gossip = &ops.hub.gossip;
    match report {
        Report::Hello { has_acted: true } => {
            ops.hub.forget_calls_of(peer);
            ops.users.doubt();
            // First come its snapshots of the sessions that are watched here.
            let (ops, synced) = (ops.clone(), gossip.sync());
            tokio::spawn(async move {
                synced.await;
                ops.hub.doubt();
            });
        }
        Report::Feed { number, epoch, update } => gossip.hear_update(peer, number, epoch, update),
        Report::List(news) => ops.hub.hear_list_news(Some(peer), news),
        // What follows on the link is not for those tokens.
        Report::Revoked { user } => ops.users.recheck_tokens_of(&user).await,
        Report::Loaded { session_id, prompt, was_running } => {
            ops.reloads.note(session_id, prompt, was_running)
        }
        Report::FollowedUp { session_id, prompt } => {
            ops.reloads.follow_up(&session_id, prompt);
        }
        Report::Synced => gossip.hear_synced(peer),
        Report::Hello { .. } | Report::Heartbeat | Report::Farewell => {}
    }
}
