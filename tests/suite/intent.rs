//! A call acts on what it names, or is refused.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_different_prompt_under_a_used_rpc_id_is_a_conflict() {
    async fn status(dsh: &Dsh, content: Value, mode: &str) -> u16 {
        let payload = json!({"sessionId": "s", "content": content, "mode": mode});
        dsh.send("session.prompt", json!({"rpcId": "r", "payload": payload})).await.0
    }
    let (mut dsh, mut viewer) = start(Chat, "").await;
    let image = json!({"type": "image", "mediaType": "image/png", "data": PNG});
    let first = || json!([{"type": "text", "text": "One."}, image]);
    assert_eq!(status(&dsh, first(), "queue").await, 200);
    viewer.turn_end().await;
    for _ in ["before a restart", "after it"] {
        assert_eq!(status(&dsh, first(), "queue").await, 200);
        assert_eq!(status(&dsh, first(), "steer").await, 409);
        assert_eq!(status(&dsh, text("One."), "queue").await, 409);
        dsh.stop("KILL").await;
        dsh.serve().await;
    }
    assert_eq!(dsh.mock.received().len(), 1);
}
