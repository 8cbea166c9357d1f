//! What passes through the proxy, who may send it, and what is kept of it.

use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

pub fn history(said: &[&str]) -> Value {
    let message = |(at, text): (usize, &&str)| json!({"role": (["user", "assistant"][at % 2]), "content": text});
    json!({"model": "m", "stream": true, "messages": said.iter().enumerate().map(message).collect::<Value>()})
}

pub fn proxied(dsh: &Dsh, body: &Value) -> RequestBuilder {
    dsh.post(&format!("/proxy/custom/v1{}", dsh.protocol.path())).body(body.to_string())
}

pub async fn exchange(request: RequestBuilder) -> String {
    request.send().await.unwrap().text().await.unwrap()
}

/// Oldest first, once none is running.
pub async fn sessions(dsh: &Dsh) -> Vec<Value> {
    let list =
        async || dsh.ok("session.list", json!({})).await["items"].as_array().unwrap().clone();
    eventually("the recording", async || list().await.iter().all(|it| it["running"] != true)).await;
    let mut all = list().await;
    all.sort_by_key(|it| it["createdAt"].as_i64());
    all
}

pub async fn only_session(dsh: &Dsh) -> String {
    let all = sessions(dsh).await;
    assert_eq!(all.len(), 1, "{all:?}");
    all[0]["sessionId"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn bytes_pass_both_ways_and_each_request_comes_back_as_it_was_sent() {
    for protocol in [Chat, Messages, Responses] {
        let dsh = Dsh::start(protocol, "").await;
        let bodies = [
            history(&["A question that is long."]),
            history(&["A question that is long.", "Café.", "Next."]),
        ];
        for body in &bodies {
            let reply =
                Answer::new(protocol).text(["Caf", "é."]).finish().header("cache-control", "own");
            dsh.mock.script([reply.clone()]);
            let response = proxied(&dsh, body).header("x-own", "1").send().await.unwrap();
            assert_eq!(response.headers()["cache-control"], "own");
            assert_eq!(response.bytes().await.unwrap(), reply.bytes());
            let received = dsh.mock.received().pop().unwrap();
            assert_eq!((&received.body, received.headers["x-own"].as_bytes()), (body, &b"1"[..]));
            let headers: Vec<_> =
                received.headers.values().map(|it| it.to_str().unwrap()).collect();
            assert!(headers.concat().contains(KEY) && !headers.concat().contains(TOKEN));
        }
        let id = only_session(&dsh).await;
        for (seq, body) in seqs_of(&dsh.events(&id).await, "assistant/message").iter().zip(&bodies)
        {
            let sent = dsh.ok("session.request", json!({"sessionId": id, "seq": seq})).await;
            assert_eq!((&sent["body"], &sent["protocol"]), (body, &json!(protocol)));
        }
        let settings = dsh.ok("session.get", json!({"sessionId": id})).await["settings"].take();
        assert_eq!((&settings["provider"], &settings["model"]), (&json!("custom"), &json!("m")));
        assert_eq!(dsh.ask(&id, "Go on.").await["text"], "Fine.");
        assert!(dsh.mock.last_body().to_string().contains("Next."));
    }
}

#[tokio::test]
async fn a_connection_goes_on_to_requests_that_came_right_behind_a_stream() {
    let dsh = Dsh::start(Chat, "").await;
    dsh.mock.improvise(|protocol, _| Answer::new(protocol).text(["A", "B"]).finish().paced(2));
    let (host, body) = (&dsh.url["http://".len()..], history(&["Hi."]).to_string());
    let request = |path: &str, body: &str, then: &str| {
        let length = body.len();
        format!(
            "POST {path} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {TOKEN}\r\nconnection: {then}\r\n\
             content-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}"
        )
    };
    let stream = request("/proxy/custom/v1/chat/completions", &body, "keep-alive");
    let requests = stream.repeat(3) + &request("/api/session.list", r#"{"payload":{}}"#, "close");
    let (mut connection, mut replies) = (TcpStream::connect(host).await.unwrap(), String::new());
    connection.write_all(requests.as_bytes()).await.unwrap();
    tokio::time::timeout(PATIENCE, connection.read_to_string(&mut replies)).await.unwrap().unwrap();
    assert_eq!(["200 OK", "[DONE]"].map(|text| replies.matches(text).count()), [4, 3], "{replies}");
}

#[tokio::test]
async fn errors_cuts_and_nonsense_pass_once_and_are_recorded() {
    let dsh = Dsh::start(Chat, "").await;
    let cut = Answer::new(Chat).text(["Half"]).unfinished().then(Step::Pause(50)).then(Step::Reset);
    dsh.mock.script([Reply::raw(500, "Down."), cut, Reply::raw(200, &b"\xff\xfe"[..])]);
    let send = async || proxied(&dsh, &history(&["Hi."])).send().await.unwrap();
    let refused = send().await;
    assert_eq!((refused.status().as_u16(), &refused.text().await.unwrap()[..]), (500, "Down."));
    assert!(send().await.bytes().await.is_err());
    assert_eq!(send().await.bytes().await.unwrap(), &b"\xff\xfe"[..]);
    send().await.bytes().await.unwrap();
    let events = dsh.events(&only_session(&dsh).await).await;
    let counts = ["step/start", "assistant/attempt", "assistant/message", "response/received"];
    assert_eq!(counts.map(|kind| of_type(&events, kind).len()), [1, 3, 1, 4]);
    assert_eq!(dsh.mock.received().len(), 4);

    assert_eq!(dsh.get("/proxy/custom/v1/models").send().await.unwrap().status(), 200);
    assert!(dsh.mock.received()[4].path.ends_with("/models"));
    let upgrade = dsh.get("/proxy/custom/v1/responses").header("upgrade", "websocket");
    assert_eq!(upgrade.send().await.unwrap().status(), 426);
}

#[tokio::test]
async fn it_is_no_open_relay_and_keeps_no_key() {
    const OWN_KEY: &str = "sk-the-clients-own";
    let dsh = Dsh::start(Chat, "").await;
    let (plain, allowed) = (
        dsh.mint(json!({"user": "a"})).await,
        dsh.mint(json!({"user": "a", "proxy": ["custom"]})).await,
    );
    let post = |path: &str, key: &str| {
        dsh.http
            .post(format!("{}{path}", dsh.url))
            .bearer_auth(key)
            .body(history(&["Hi."]).to_string())
    };
    let chat = "/proxy/custom/v1/chat/completions";
    for (request, status) in [
        (post(chat, OWN_KEY), 401),
        (post("/record/guess/openai/v1/chat/completions", TOKEN), 401),
        (post("/proxy/nowhere/v1/chat/completions", TOKEN), 404),
        (post(chat, &plain), 403),
        (post("/proxy/custom/v1/files", &allowed), 403),
        (post(&format!("{chat}?key={TOKEN}"), TOKEN), 400),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    assert!(dsh.mock.received().is_empty());

    dsh.mock.script([Reply::raw(401, format!("{OWN_KEY} is wrong"))]);
    let request = post(chat, OWN_KEY).header("x-dsh-token", &allowed).header("x-dsh-user", "b");
    assert!(exchange(request).await.contains(OWN_KEY));
    let headers = dsh.mock.received().pop().unwrap().headers;
    assert!(
        headers["authorization"] == format!("Bearer {OWN_KEY}")
            && !headers.contains_key("x-dsh-token")
    );
    let session = &sessions(&dsh).await[0];
    assert_eq!(session["user"], "a");
    let id = session["sessionId"].as_str().unwrap();
    let page = dsh.ok("session.history", json!({"sessionId": id})).await.to_string();
    assert!(page.contains("request/sent") && !page.contains("/chat/completions"));
    assert_eq!(of_type(&dsh.follow(id).await.events, "request/sent"), [&json!({})]);
    exchange(
        post(chat, "anything")
            .header("x-dsh-token", TOKEN)
            .body(history(&["Is there anything else?"]).to_string()),
    )
    .await;
    assert_eq!(sessions(&dsh).await[1]["title"], "Is there anything else?");
    let (start, end) = OWN_KEY.split_at(7);
    dsh.mock.script([
        Reply::raw(401, format!("{KEY} is wrong")),
        Reply::raw(401, [OWN_KEY.as_bytes(), b"\xff"].concat()),
        Answer::new(Chat).text([start, end]).finish(),
    ]);
    assert_eq!(exchange(post(chat, &allowed)).await, "[key] is wrong");
    for _ in 0..2 {
        assert!(exchange(post(chat, OWN_KEY).header("x-dsh-token", TOKEN)).await.contains(end));
    }
    sessions(&dsh).await;
    let kept = dsh.stdout(&["export", "--all"]).await + &dsh.log();
    assert!(kept.contains(r#""base64":"W2tleV3/""#) && !kept.contains(end));
    assert!(kept.contains("[key] is wrong") && !kept.contains(OWN_KEY) && !kept.contains(&allowed));
}

#[tokio::test]
async fn leaving_cancelling_deleting_and_a_crash_end_the_providers_request() {
    let mut dsh = Dsh::start(Chat, "").await;
    for id in ["leave", "session.cancel", "session.delete", "crash"] {
        dsh.mock.script([Answer::stalling(Chat, "Half")]);
        let mut response =
            proxied(&dsh, &history(&["Hi."])).header("x-dsh-session", id).send().await.unwrap();
        while !String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).contains("Half") {
        }
        assert_eq!(
            dsh.refusal("session.prompt", json!({"sessionId": id, "content": text("X")})).await,
            "409 conflict"
        );
        match id {
            "leave" => drop(response),
            "crash" => {
                tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
                dsh.stop("KILL").await;
                dsh.serve().await;
            }
            method => {
                dsh.ok(method, json!({"sessionId": id})).await;
                assert!(response.bytes().await.is_err());
            }
        }
        eventually("the request to end", async || dsh.mock.open_replies() == 0).await;
        let is_listed = sessions(&dsh).await.iter().any(|it| it["sessionId"] == id);
        assert_eq!(is_listed, id != "session.delete");
        assert!(
            !is_listed
                || of_type(&dsh.events(id).await, "assistant/attempt")[0]
                    .to_string()
                    .contains("Half")
        );
    }
    assert_eq!(dsh.mock.received().len(), 4);
    exchange(proxied(&dsh, &history(&["Hi."])).header("x-dsh-session", "crash")).await;
    assert_eq!(sessions(&dsh).await.len(), 3);
}
