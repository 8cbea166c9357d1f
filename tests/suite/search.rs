//! Finding text.

use std::collections::BTreeSet;

use dsh::storage::Store;
use dsh::storage::codec::Streams;
use dsh::storage::model::{Block, Role};
use dsh::storage::store::{Filter, Pattern, Place, Wanted};
use serde_json::{Value, json};

use crate::support::*;

/// Every page, two at a time, as `session:role:in`.
async fn found(dsh: &Dsh, mut search: Value) -> Vec<String> {
    let mut found = Vec::new();
    search["limit"] = 2.into();
    loop {
        let page = dsh.ok("session.search", search.clone()).await;
        for item in page["items"].as_array().unwrap() {
            found.push(
                ["sessionId", "role", "in"].map(|name| item[name].as_str().unwrap()).join(":"),
            );
        }
        search["cursor"] = page["nextCursor"].clone();
        if search["cursor"].is_null() {
            return found;
        }
    }
}

#[tokio::test]
async fn text_is_found_across_tokens_and_escapes_however_it_is_stored() {
    const UUID: &str = "0f8fad5b-d9cb-469f-a165-70867728950e";
    let (dsh, _) = start(Chat, "").await;
    let answer =
        Answer::new(Chat).reasoning(["ПРИ", "ВЕТ"]).text(["你", "好世", "界 \"q", "\"\nnext"]);
    dsh.mock.script([
        Answer::new(Chat).text(["Half a", " thought"]).unfinished(),
        answer.call("c", "ls", r#"{"path":"caf\u00e9\\x"}"#).finish(),
    ]);
    dsh.ask("s", "Short").await;
    let result = json!({"sessionId": "s", "callId": "c", "content": text(UUID), "wait": true});
    dsh.ok("session.toolResult", result).await;
    for _ in 0..2 {
        for (query, regex, expected) in [
            ("SHORT", false, "s:user:text"),
            ("привет", false, "s:assistant:reasoning"),
            ("好世界 \"q\"\nn", false, "s:assistant:text"),
            (r"CAFÉ\x", false, "s:assistant:arguments"),
            ("D9CB-469f", false, "s:tool:text"),
            ("a thought", false, "s:assistant:unfinished"),
            (r"^next$", true, "s:assistant:text"),
            (r"\p{Han}{4}", true, "s:assistant:text"),
            (r"^ext", true, ""),
            ("Sh.rt", false, ""),
            ("surfaceOp", false, ""),
        ] {
            assert_eq!(
                found(&dsh, json!({"query": query, "regex": regex})).await.join(" "),
                expected,
                "{query}"
            );
        }
        dsh.ok("store.compact", json!({})).await;
    }
    assert!(dsh.stdout(&["search", "世界"]).await.ends_with("你好世界 \"q\" next\n"));
    for query in ["", "(", r"(\w{99}){99}"] {
        let search = json!({"query": query, "regex": true});
        assert_eq!(dsh.refusal("session.search", search).await, "400 bad-request");
    }
}

#[tokio::test]
async fn inherited_text_is_found_once_and_deleted_text_never() {
    let (dsh, _) = start(Chat, "").await;
    let fork = async |id: &str| dsh.stdout(&["fork", id]).await.trim().to_owned();
    dsh.ask("s", "A zebra.").await;
    let (first, second) = (fork("s").await, fork("s").await);
    let grandchild = fork(&second).await;
    dsh.ask(&first, "Two zebras.").await;
    dsh.ask("s", "A last zebra.").await;
    let sessions = async |search| {
        let found = found(&dsh, search).await;
        found.iter().map(|it| it.split(':').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(sessions(json!({"query": "zebra"})).await, ["s", &first, "s"]);
    assert_eq!(
        sessions(json!({"query": "zebra", "sessionId": grandchild})).await,
        [&grandchild[..]]
    );
    assert_eq!(sessions(json!({"query": "zebra", "kind": "fork"})).await.len(), 2);
    for (gone, count) in [("s", 2), (&first, 1), (&second, 1), (&grandchild, 0)] {
        dsh.stdout(&["delete", "--yes", gone]).await;
        // There, forks whose parent has gone share nothing.
        let restored = Dsh::new(Chat, "").await;
        restored
            .run_with_input(&["import", "-"], dsh.stdout(&["export", "--all"]).await.as_bytes())
            .await;
        assert_eq!(restored.stdout(&["search", "zebra"]).await.lines().count(), count);
        assert_eq!(sessions(json!({"query": "zebra"})).await.len(), count);
    }
}

#[tokio::test]
async fn what_a_fork_or_a_copy_has_beyond_its_namesake_is_found() {
    let ((dsh, _), other) = (start(Chat, "").await, Dsh::start(Chat, "").await);
    dsh.ask("s", "One.").await;
    other.run_with_input(&["import", "-"], dsh.stdout(&["export", "s"]).await.as_bytes()).await;
    dsh.ask("s", "Two.").await;
    let fork = dsh.stdout(&["fork", "s"]).await;
    other
        .run_with_input(&["import", "-"], dsh.stdout(&["export", fork.trim()]).await.as_bytes())
        .await;
    assert_eq!(
        found(&other, json!({"query": "Two."})).await,
        [format!("{}:user:text", fork.trim())]
    );
    other.ask("s", "Another.").await;
    other
        .run_with_input(&["import", "--new-id", "-"], dsh.stdout(&["export", "s"]).await.as_bytes())
        .await;
    assert_eq!(found(&other, json!({"query": "One."})).await.len(), 2);
}

#[tokio::test]
async fn a_user_finds_only_their_own_text() {
    let dsh = Dsh::start(Chat, "").await;
    for user in ["a", "b"] {
        dsh.ok("session.create", json!({"sessionId": user, "user": user})).await;
        dsh.ask(user, "A secret.").await;
    }
    let token = dsh.mint(json!({"user": "a"})).await;
    for (more, count) in [(json!({}), 1), (json!({"user": "b"}), 0)] {
        let mut payload = more;
        payload["query"] = "secret".into();
        let (_, result) = dsh.send_as(&token, "session.search", json!({"payload": payload})).await;
        let items = result["value"]["items"].as_array().unwrap();
        assert!(items.len() == count && items.iter().all(|item| item["sessionId"] == "a"));
    }
}

/// Pieces of each real log's own text are looked for, and compared with a plain reading of it.
#[tokio::test]
#[ignore = "needs the test data"]
async fn real_logs_of_every_format_give_what_reading_them_gives() {
    let dsh = Dsh::new(Chat, "").await;
    dsh.run(&["import", provided("DSH_TEST_DATA").join("logs").to_str().unwrap()]).await;
    let store = Store::open_for_reading(&dsh.path("data")).unwrap();
    let (mut rng, mut searches) = (fastrand::Rng::with_seed(1), 0);
    for id in store.ids_starting_with("", usize::MAX).unwrap() {
        let mut texts = Vec::new();
        let read = store.session(&id).unwrap().entries(0..u64::MAX, Streams::Omit, |entry| {
            let said = entry.said().filter(|it| !matches!(it.role, Role::System | Role::Developer));
            texts.extend(said.iter().flat_map(|it| &it.content).filter_map(|block| match block {
                Block::Text { text } | Block::Reasoning { text } => Some((entry.seq, text.clone())),
                Block::ToolCall(call) => Some((entry.seq, call.arguments.clone())),
                _ => None,
            }));
        });
        read.unwrap();
        texts.retain(|(_, text)| !text.is_empty());
        let wanted = Wanted { id: Some(id.clone()), ..Filter::default().into() };
        for (_, text) in rng.choose_multiple(&texts, 12) {
            let query: String =
                text.chars().skip(rng.usize(..text.chars().count())).take(24).collect();
            let hits =
                store.search(&Pattern::new(&query, false).unwrap(), &wanted, None, 9999).unwrap();
            let hits = hits.items.iter().filter(|hit| hit.found.place != Place::Unfinished);
            let seqs = BTreeSet::from_iter(hits.map(|hit| hit.found.seq));
            let expected =
                texts.iter().filter(|(_, text)| text.contains(&query)).map(|(seq, _)| *seq);
            assert!(seqs.is_superset(&expected.collect()), "{id}: {query:?}");
            let has_it = |text: &str| {
                let inner = dsh::storage::json::unescaped(text.as_bytes());
                [text, &String::from_utf8_lossy(&inner)]
                    .iter()
                    .any(|it| it.to_lowercase().contains(&query.to_lowercase()))
            };
            let allowed = texts.iter().filter(|(_, text)| has_it(text)).map(|(seq, _)| *seq);
            assert!(seqs.is_subset(&allowed.collect()), "{id}: {query:?}");
            searches += 1;
        }
    }
    assert!(searches > 100, "{searches}");
}
