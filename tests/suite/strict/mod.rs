//! Nothing in a history makes every later prompt fail, however strict the provider.

mod provider;
mod rules;

use base64::prelude::{BASE64_STANDARD, Engine};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::generate::{happenings, seeded, write_log};
use crate::support::*;
use provider::{ALL, CLAUDE, OPENAI, Strict, World};
use rules::{FORBIDDEN, image_sides, list};

/// A PNG that claims to be this wide.
fn image(width: u32) -> Value {
    let mut bytes = BASE64_STANDARD.decode(PIXEL).unwrap();
    bytes[16..20].copy_from_slice(&width.to_be_bytes());
    json!({"type": "image", "mediaType": "image/png", "data": BASE64_STANDARD.encode(bytes)})
}

fn named(strict: Strict) -> Value {
    json!({"provider": strict.preset, "model": strict.model})
}

fn unnamed(strict: Strict) -> Value {
    let (provider, model) = strict.unnamed();
    json!({"provider": provider, "model": model})
}

async fn create(world: &World, id: &str, route: Value) {
    world.dsh.ok("session.create", json!({"sessionId": id})).await;
    world.configure(id, route).await;
}

/// Something that a user does to a session.
#[derive(Clone, Debug)]
enum Deed {
    Configure(Value),
    Prompt(Value),
    BeFiltered,
}

fn deed() -> impl Strategy<Value = Deed> {
    let tools = |count: usize| {
        let schemas = [json!({"oneOf": [{"properties": {"a": {}}}]}), json!({"properties": {}})];
        let tool = |n: usize| json!({"name": format!("t{n}"), "parameters": schemas[n % 2]});
        json!({"tools": (0..count).map(tool).collect::<Value>()})
    };
    let efforts = prop::sample::select(&["none", "minimal", "medium", "max"][..]);
    let route = (prop::sample::select(&ALL[..]), any::<bool>());
    let images = |(count, width)| {
        vec![image(width); count].into_iter().chain([text("See.")[0].take()]).collect()
    };
    prop_oneof![
        3 => route.prop_map(|(it, is_named)| Deed::Configure(if is_named { named(it) } else { unnamed(it) })),
        1 => "[a-c]".prop_map(|system| Deed::Configure(json!({"system": system}))),
        1 => (0..3_usize).prop_map(move |count| Deed::Configure(tools(count))),
        1 => efforts.prop_map(|it| Deed::Configure(json!({"reasoningEffort": it, "temperature": 0.5}))),
        3 => Just(Deed::Prompt(text("Call."))),
        2 => (1..12_usize, prop::sample::select(&[1, 2001, 8001][..])).prop_map(move |it| Deed::Prompt(images(it))),
        1 => Just(Deed::BeFiltered),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn any_log_is_followed_by_a_turn_that_completes_with_every_provider() {
    let (world, mut runner) = (World::start("").await, TestRunner::new(seeded(1)));
    for case in 0..number_from_env("DSH_TEST_CASES", 6) {
        let story = (happenings(), proptest::collection::vec(deed(), 16));
        let (id, (happenings, deeds)) =
            (format!("s{case}"), story.new_tree(&mut runner).unwrap().current());
        std::fs::write(world.dsh.path("log.jsonl"), write_log(&id, 4, &happenings)).unwrap();
        world.dsh.stdout(&["import", "log.jsonl"]).await;
        world.configure(&id, named(CLAUDE)).await;
        for deed in deeds {
            match deed {
                Deed::Configure(settings) => world.configure(&id, settings).await,
                Deed::Prompt(content) => drop(world.complete(&id, content).await),
                Deed::BeFiltered => {
                    let (end, _) = world.turn(&id, text(FORBIDDEN)).await;
                    assert_eq!(end["error"]["code"], "CONTENT_REFUSED");
                }
            }
        }
        for route in ALL.into_iter().flat_map(|it| [named(it), unnamed(it)]) {
            world.configure(&id, route).await;
            world.complete(&id, text("Call.")).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_known_model_refuses_no_setting_and_no_other_models_turns() {
    let world = World::start("").await;
    create(&world, "s", json!({"temperature": 0.5})).await;
    for effort in [Value::Null, "none".into(), "minimal".into(), "max".into()] {
        for strict in ALL {
            world.configure("s", named(strict)).await;
            world
                .configure("s", json!({"reasoningEffort": effort, "system": effort.to_string()}))
                .await;
            world.complete("s", text("Call.")).await;
            assert_eq!(world.take_refusals(), [""; 0], "{} at {effort}", strict.model);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn claude_gets_its_thinking_back_until_that_is_stale() {
    let world = World::start("").await;
    let thoughts = || world.last_body()["messages"].to_string().matches("signature").count();
    create(&world, "s", named(CLAUDE)).await;
    for (settings, kept) in [
        (json!({}), 1),
        (json!({"reasoningEffort": "high"}), 3),
        (json!({"system": "Be brief."}), 1),
        (json!({}), 3),
        (json!({"tools": [{"name": "ls"}]}), 1),
    ] {
        world.configure("s", settings).await;
        assert_eq!(world.complete("s", text("Call.")).await, [""; 0]);
        assert_eq!(thoughts(), kept);
    }
    assert_eq!(world.take_refusals(), [""; 0]);
    let body = world.last_body();
    assert_eq!(body["thinking"], json!({"type": "adaptive", "display": "summarized"}));
    assert_eq!(body["cache_control"], json!({"type": "ephemeral"}));
}

#[tokio::test(flavor = "multi_thread")]
async fn images_past_known_limits_are_left_out_once_and_the_user_is_told() {
    let world = World::start("").await;
    create(&world, "s", named(CLAUDE)).await;
    let notices = world.complete("s", json!([image(8001), image(8000)])).await;
    assert_eq!(notices, ["1 image is left out, for being larger than the model takes."]);
    assert_eq!(image_sides(&world.last_body()), [8000]);
    assert_eq!(world.complete("s", (2001..2020).map(image).collect()).await, [""; 0]);
    let notices = world.complete("s", json!([image(3000)])).await;
    assert!(notices[0].starts_with("1 image is left out, since no more fit"), "{notices:?}");
    assert_eq!(image_sides(&world.last_body()), Vec::from_iter((2001..2020).chain([3000])));
    assert_eq!(world.take_refusals(), [""; 0]);

    // Another model is sent them all.
    world.configure("s", named(OPENAI)).await;
    world.complete("s", text("Hello.")).await;
    assert_eq!(image_sides(&world.last_body()).len(), 22);
    assert!(world.dsh.stdout(&["show", "s"]).await.contains("[1 image is left out, for being"));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_refusal_taught_outlasts_a_restart_and_spares_the_other_images() {
    let mut world = World::start("").await;
    create(&world, "s", named(ALL[8])).await;
    world.complete("s", json!([image(1)])).await;
    let notices = world.complete("s", json!([image(8001)])).await;
    assert_eq!(notices, ["1 image is left out, since the provider said: Bad request."]);
    assert_eq!(world.take_refusals().len(), 2);
    world.dsh.stop("KILL").await;
    world.dsh.serve().await;
    assert_eq!(world.complete("s", json!([image(2)])).await, [""; 0]);
    assert_eq!((image_sides(&world.last_body()), world.take_refusals().len()), (vec![1, 2], 0));
    world.configure("s", json!({"temperature": 0.5})).await;
    world.complete("s", json!([image(3)])).await;
    assert_eq!(image_sides(&world.last_body()), [1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blocked_prompt_is_sent_once_and_takes_nothing_else_with_it() {
    let world = World::start("").await;
    create(&world, "s", named(OPENAI)).await;
    world.complete("s", text("Remember this.")).await;
    let (end, events) = world.turn("s", text(FORBIDDEN)).await;
    assert_eq!(end["error"]["code"], "CONTENT_REFUSED");
    assert_eq!(of_type(&events, "request/notice")[0]["code"], "LEFT_OUT");
    world.configure("s", json!({"system": "New."})).await;
    world.complete("s", text("Hello.")).await;
    assert_eq!(world.take_refusals().len(), 1);
    assert!(world.last_body()["input"].to_string().contains("Remember this."));
}

/// An MCP server that has these tools, and does nothing.
async fn mcp_server(tools: Value) -> Mock {
    let server = Mock::start().await;
    server.improvise(move |_, request| {
        let version = &request["params"]["protocolVersion"];
        let info = json!({"name": "mock", "version": "1"});
        let (member, value) = match request["method"].as_str() {
            None => return Reply::raw(405, ""),
            _ if request["id"].is_null() => return Reply::raw(202, ""),
            Some("initialize") => {
                ("result", json!({"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}))
            }
            Some("tools/list") => ("result", json!({"tools": tools})),
            _ => ("error", json!({"code": -32601, "message": "no such method"})),
        };
        Reply::raw(200, format!("data: {}\n\n", json!({"jsonrpc": "2.0", "id": request["id"], member: value})))
    });
    server
}

#[tokio::test(flavor = "multi_thread")]
async fn an_mcp_server_with_odd_schemas_and_too_many_tools_fails_no_session() {
    let schemas = [json!({"oneOf": [{"properties": {"a": {}}}]}), json!({})];
    let tool = |n: usize| json!({"name": format!("t{n:03}"), "inputSchema": schemas[n % 2]});
    let server = mcp_server((0..130).map(tool).collect()).await;
    let world = World::start(&format!("mcp.many.url = '{}'", server.url)).await;
    for (id, route, offered, refusals) in
        [("a", named(CLAUDE), 130, 0), ("b", named(OPENAI), 128, 0), ("c", unnamed(OPENAI), 128, 1)]
    {
        create(&world, id, route).await;
        let notices = world.complete(id, text("Call.")).await;
        assert_eq!(
            (list(&world.last_body()["tools"]).len(), world.take_refusals().len()),
            (offered, refusals)
        );
        assert_eq!(notices.concat().contains("(mcp__many__t128, mcp__many__t129)"), offered == 128);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_mcp_tool_that_a_provider_names_in_a_refusal_is_no_longer_offered() {
    let tool = |name| json!({"name": name, "inputSchema": {"type": "object"}});
    let server = mcp_server(["a", "b", "c"].map(tool).into()).await;
    let (dsh, mut viewer) = start(Chat, &format!("mcp.x.url = '{}'", server.url)).await;
    let refuse = |message| Reply::raw(400, json!({"error": {"message": message}}).to_string());
    dsh.mock
        .script(["Invalid schema for function 'mcp__x__b'", "tools.1.custom: invalid"].map(refuse));
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
    let body = dsh.mock.last_body();
    assert!(list(&body["tools"]).iter().map(|it| &it["function"]["name"]).eq(["ls", "mcp__x__c"]));

    // The client's own tool is the client's to mend.
    dsh.mock.script([refuse("Invalid schema for function 'ls'")]);
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["error"]["code"], "INVALID_REQUEST");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_recovers_from_any_lasting_refusal_of_something_in_it() {
    for (status, said, first_prompt) in [
        (400, "Content Exists Risk", "Say it."),
        (403, "Blocked by the firewall.", "BAD"),
        (403, "Blocked by the firewall.", "Say it."),
        (413, "<html>", "BAD"),
        (500, "Something broke.", "BAD"),
    ] {
        let (dsh, mut viewer) = start(Chat, "limits.retries = 0").await;
        dsh.mock.improvise(move |protocol, body| match body["messages"].to_string() {
            history if history.contains("BAD") => {
                Reply::raw(status, format!("{} {said}", fastrand::u32(..)))
            }
            history if history.ends_with(r#"Say it."}]"#) => Answer::saying(protocol, "BAD"),
            history => {
                Answer::saying(protocol, if history.contains("Keep") { "Kept." } else { "Lost." })
            }
        });
        let mut endings = Vec::new();
        for prompt in ["Keep this.", first_prompt, "Hello.", "Hello?"] {
            dsh.prompt("s", prompt).await;
            endings.push(viewer.turn_end().await["kind"].take());
        }
        assert_eq!(
            endings.iter().filter(|kind| *kind == "error").count(),
            1,
            "{said}: {endings:?}"
        );
        let answers = of_type(&viewer.events, "assistant/message");
        assert_eq!(answers.last().unwrap()["message"]["content"][0]["text"], "Kept.", "{said}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_recovers_from_a_refusal_that_quotes_it_or_has_two_causes() {
    let (dsh, mut viewer) = start(Chat, "").await;
    dsh.mock.improvise(|protocol, body| match body["messages"].to_string() {
        history if history.contains("BAD") => {
            Reply::raw(400, format!("Cannot use these: {history}"))
        }
        _ => Answer::saying(protocol, "Fine."),
    });
    for (prompt, ending) in [("BAD", "error"), ("Hello.", "completed")] {
        dsh.prompt("s", prompt).await;
        assert_eq!(viewer.turn_end().await["kind"], ending);
    }

    let (dsh, mut viewer) = start(Messages, "").await;
    dsh.mock.script([Answer::new(Messages).reasoning(["Hm."]).text(["Seen."]).finish()]);
    dsh.ok("session.prompt", json!({"sessionId": "s", "content": [image(1)]})).await;
    viewer.turn_end().await;
    dsh.mock.improvise(|protocol, body| match body["messages"].to_string() {
        sent if sent.contains("signature") || sent.contains("base64") => Reply::raw(400, "No."),
        _ => Answer::saying(protocol, "Fine."),
    });
    dsh.prompt("s", "Hello.").await;
    assert_eq!(viewer.turn_end().await["kind"], "completed");
}

#[tokio::test(flavor = "multi_thread")]
async fn any_number_of_refused_mcp_schemas_is_survived() {
    let tool = |n: usize| json!({"name": format!("t{n:02}"), "inputSchema": {"properties": {"a": {"maximum": n % 2}}}});
    let server = mcp_server((0..40).map(tool).collect()).await;
    for (says_where, offered) in [(true, 21), (false, 41)] {
        let (dsh, mut viewer) = start(Chat, &format!("mcp.x.url = '{}'", server.url)).await;
        dsh.mock.improvise(move |protocol, body| {
            let tools = list(&body["tools"]);
            match tools.iter().position(|tool| tool.to_string().contains(r#""maximum":1"#)) {
                Some(at) if says_where => {
                    Reply::raw(400, format!("tools.{at}.custom: maximum is not allowed"))
                }
                Some(_) => Reply::raw(400, "not a valid json schema"),
                None => Answer::saying(protocol, &tools.len().to_string()),
            }
        });
        dsh.prompt("s", "Hello.").await;
        let answer = viewer.event("assistant/message").await;
        assert_eq!(answer["message"]["content"][0]["text"], offered.to_string());
    }
}
