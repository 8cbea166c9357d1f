//! Whatever an MCP tool gives, the model gets all of it that can be shown.

use serde_json::{Value, json};

use crate::mcp::scripted;
use crate::mcp_http::{ToolServer, call};
use crate::support::*;

/// The blocks that each result becomes, which must be the same over every transport. An image is
/// given as its type.
async fn shown(results: &[Vec<u8>]) -> Vec<Vec<String>> {
    let server = ToolServer::offering(&["run"]).await;
    let from_file = r#"ON_CALL = '''printf '{"jsonrpc":"2.0","id":%s,"result":' "$id"; cat result; echo }; continue'''"#;
    let (dsh, mut viewer) = server.start(&scripted(from_file)).await;
    let mut all = Vec::new();
    for result in results {
        std::fs::write(dsh.path("result"), result).unwrap();
        server.behaviour.lock().result = Some(result.clone());
        let message = call(&dsh, &mut viewer, "mcp__sh__run").await;
        assert_ne!(message["isError"], true, "{message}");
        for answers_in_events in [false, true] {
            server.behaviour.lock().answers_in_events = answers_in_events;
            let over_http = call(&dsh, &mut viewer, "mcp__web__run").await;
            assert!(over_http["content"] == message["content"], "{over_http}");
        }
        let show = |block: &Value| {
            block["text"].as_str().or(block["attachment"]["mediaType"].as_str()).unwrap().to_owned()
        };
        all.push(message["content"].as_array().unwrap().iter().map(show).collect());
    }
    all
}

async fn assert_shown(cases: &[(Value, &[&str])]) {
    let results: Vec<_> = cases.iter().map(|(result, _)| result.to_string().into_bytes()).collect();
    for (blocks, (result, expected)) in shown(&results).await.iter().zip(cases) {
        assert_eq!(blocks, expected, "{result}");
    }
}

fn image(data: &str) -> Value {
    json!({"type": "image", "mimeType": "image/png", "data": data})
}

#[tokio::test]
async fn structured_content_is_shown_unless_the_text_holds_it() {
    let with = |said, structured| json!({"content": text(said), "structuredContent": structured});
    let items = [&text("fig")[0], &text("lime")[0]].map(Value::clone);
    assert_shown(&[
        (with("Found 1.", json!({"n": 1})), &["Found 1.", r#"{"n":1}"#]),
        (with(r#"{"b": 2.0, "a": 1}"#, json!({"a": 1, "b": 2.0})), &[r#"{"b": 2.0, "a": 1}"#]),
        (with("false", json!({"deleted": false})), &["false", r#"{"deleted":false}"#]),
        (with(r#"{"a":"x y"}"#, json!({"a": "xy"})), &[r#"{"a":"x y"}"#, r#"{"a":"xy"}"#]),
        (with("fig", json!({"result": "fig"})), &["fig"]),
        (
            json!({"content": items, "structuredContent": {"result": ["fig", "lime"]}}),
            &["fig", "lime"],
        ),
        (json!({"structuredContent": [1]}), &["[1]"]),
        (with("fig", json!({"content": text("fig")})), &["fig"]),
        (
            json!({"content": [image(PIXEL)], "structuredContent": {"png": PIXEL}}),
            &["image/png", r#"{"png":"[the image]"}"#],
        ),
        (with("fig", Value::Null), &["fig"]),
    ])
    .await;
}

#[tokio::test]
async fn an_odd_part_costs_nothing_but_itself() {
    let among = |part| json!({"resultType": "complete", "content": [text("Done.")[0], part]});
    let file =
        |kind, blob| json!({"type": "resource", "resource": {"mimeType": kind, "blob": blob}});
    let wrapped = format!("data:image/png;base64,{}\n{}", &PIXEL[..8], PIXEL[8..].replace('=', ""));
    let not_an_image = "[An image was left out: an image is not a PNG, JPEG, WebP or GIF file.]";
    assert_shown(&[
        (among(json!({"type": "image", "data": PIXEL})), &["Done.", "image/png"]),
        (among(image(&wrapped)), &["Done.", "image/png"]),
        (among(file("image/gif", PIXEL)), &["Done.", "image/png"]),
        (among(file("text/csv", "YSxi")), &["Done.", "a,b"]),
        (among(image("PHN2Zy8+")), &["Done.", not_an_image]),
        (among(image("!")), &["Done.", "[An image was left out: an image's data is not base64.]"]),
        (
            among(json!({"type": "audio", "mimeType": "audio/wav", "data": "AAAA"})),
            &["Done.", "[audio audio/wav content, which cannot be shown]"],
        ),
        (among(json!({"type": "json", "json": 1})), &["Done.", r#"{"type":"json","json":1}"#]),
        (among(json!({"type": "text", "text": [7], "annotations": 1})), &["Done.", "[7]"]),
        (among(json!({"type": "text"})), &["Done."]),
        (among(json!("bare")), &["Done.", "bare"]),
        (among(Value::Null), &["Done."]),
        (json!({"content": "Done.", "isError": "no", "_meta": 1}), &["Done."]),
        (
            among(json!({"type": "image", "data": "PHN2Zy8+", "text": "A map."})),
            &["Done.", not_an_image, "A map."],
        ),
        (json!({"tools": ["saw"], "total": 1}), &[r#"{"tools":["saw"],"total":1}"#]),
        (Value::Null, &["null"]),
        (json!({"answer": 42}), &[r#"{"answer":42}"#]),
    ])
    .await;
}

#[tokio::test]
async fn json_that_a_strict_parser_refuses_is_still_read() {
    let deep = "[".repeat(500) + &"]".repeat(500);
    let blocks = shown(&[
        br#"{"content":[{"type":"text","text":"a\udc00b"}]}"#.to_vec(),
        b"{\"content\":[{\"type\":\"text\",\"text\":\"caf\xe9\t\"}]}".to_vec(),
        br#"{"content":["\"NaN"],"structuredContent":[NaN,-Infinity]}"#.to_vec(),
        format!(r#"{{"content":["Done."],"structuredContent":{deep}}}"#).into_bytes(),
    ])
    .await;
    let expected: [&[&str]; 4] =
        [&["a\u{fffd}b"], &["caf\u{fffd}\t"], &["\"NaN", "[null,null]"], &["Done.", &deep]];
    assert_eq!(blocks, expected);
}

#[tokio::test]
async fn a_result_beyond_the_limits_keeps_its_text_and_structure() {
    let results = [
        json!({"content": vec![text("x")[0].clone(); 12_000]}),
        json!({"content": vec![image(PIXEL); 101], "structuredContent": [1]}),
        json!({"content": text(&"x".repeat(300_000)), "structuredContent": [1]}),
    ];
    let blocks = shown(&results.map(|result| result.to_string().into_bytes())).await;
    assert!(blocks[0].len() <= dsh::limits::CONTENT_PARTS);
    assert_eq!(blocks[0].concat().matches('x').count(), 12_000);
    assert_eq!(
        blocks[1][99..],
        ["image/png", "[An image was left out: a message may hold 100 images and files.]", "[1]"]
    );
    assert!(blocks[2][0] == "[1]" && blocks[2][2].contains("truncated"));
}

#[tokio::test]
async fn an_image_that_is_too_large_leaves_the_text() {
    let result = json!({"content": [image(&"A".repeat(29 << 20)), text("Done.")[0]]});
    let server = ToolServer::offering(&["run"]).await;
    server.behaviour.lock().result = Some(result.to_string().into_bytes());
    let (dsh, mut viewer) = server.start("").await;
    let blocks = call(&dsh, &mut viewer, "mcp__web__run").await["content"].take();
    assert!(blocks[0]["text"].as_str().unwrap().contains("larger than 20 MiB"), "{blocks}");
    assert_eq!(blocks[1]["text"], "Done.");
}

#[tokio::test]
#[ignore = "needs DSH_TEST_DATA"]
async fn the_results_from_bug_reports_reach_the_model() {
    let read = |name| {
        let path = provided("DSH_TEST_DATA").join(format!("faults/mcp-{name}.json"));
        std::fs::read_to_string(path).unwrap().replace('\n', "").into_bytes()
    };
    let expected: [&[&str]; 3] = [
        &["2 items", r#"{"items":["pear","plum"]}"#],
        &["Clicked Pay.", "image/png"],
        &["cut here \u{fffd}"],
    ];
    assert_eq!(shown(&["structured", "wrong-mime", "half-emoji"].map(read)).await, expected);
}

#[tokio::test]
async fn numbers_in_structured_content_keep_their_digits() {
    let structured = r#"{"id":12345678901234567890123,"price":1.10}"#;
    let result = format!(r#"{{"content":[],"structuredContent":{structured}}}"#);
    assert_eq!(shown(&[result.into_bytes()]).await, [[structured]]);
}
