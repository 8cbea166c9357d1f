use std::os::unix::fs::PermissionsExt;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

const CONFIG: &str = "access = { hosts = ['chat.example'], origins = ['https://app.example'] }";

#[tokio::test]
async fn every_route_checks_the_token_the_host_and_the_origin() {
    let dsh = Dsh::start(Chat, CONFIG).await;
    let document: Value = dsh.get("/api/openapi.json").send().await.unwrap().json().await.unwrap();
    let documented = document["paths"].as_object().unwrap().iter();
    let mut routes: Vec<_> = documented
        .flat_map(|(path, verbs)| {
            verbs.as_object().unwrap().keys().map(move |verb| (verb.to_uppercase(), path.as_str()))
        })
        .collect();
    routes.extend(["/", "/app.js", "/nothing"].map(|path| ("GET".to_owned(), path)));
    assert!(routes.len() > 30);
    for (verb, path) in routes {
        let status = async |headers: &[(&str, &str)]| {
            let request = dsh.http.request(
                Method::from_bytes(verb.as_bytes()).unwrap(),
                format!("{}{path}", dsh.url),
            );
            headers
                .iter()
                .fold(request, |request, (name, value)| request.header(*name, *value))
                .send()
                .await
                .unwrap()
                .status()
                .as_u16()
        };
        let bearer = ("authorization", &format!("Bearer {TOKEN}")[..]);
        for wrong in [&[][..], &[("authorization", "Bearer test-toke")], &[("cookie", "dsh_1=x")]] {
            let is_public = ["/healthz", "/", "/app.js"].contains(&path);
            assert_eq!(status(wrong).await, if is_public { 200 } else { 401 }, "{path}");
        }
        for foreign in [
            ("host", "evil.example"),
            ("host", "localhost.evil.example"),
            ("origin", "https://evil.example"),
            ("origin", "null"),
            ("origin", "http://127.0.0.1:1"),
        ] {
            assert_eq!(status(&[bearer, foreign]).await, 403, "{path} {foreign:?}");
        }
        for allowed in [
            ("host", "localhost:9"),
            ("host", "chat.example"),
            ("origin", &dsh.url),
            ("origin", "https://app.example"),
        ] {
            assert!(![401, 403].contains(&status(&[bearer, allowed]).await), "{path} {allowed:?}");
        }
    }
}

#[tokio::test]
async fn both_sockets_refuse_a_foreign_page_that_has_the_token() {
    use tokio_tungstenite::tungstenite::{Error, client::IntoClientRequest};
    let dsh = Dsh::start(Chat, "").await;
    for socket in ["mux", "host"] {
        let mut request =
            format!("{}/api/events.{socket}?token={TOKEN}", dsh.url.replace("http", "ws"))
                .into_client_request()
                .unwrap();
        request.headers_mut().insert("origin", "https://evil.example".parse().unwrap());
        assert!(
            matches!(tokio_tungstenite::connect_async(request).await, Err(Error::Http(response)) if response.status() == 403)
        );
    }
}

#[tokio::test]
async fn no_cookie_is_set_and_that_of_0_1_opens_nothing() {
    let dsh = Dsh::start(Chat, "").await;
    let page = dsh.http.get(format!("{}/?token={TOKEN}", dsh.url)).send().await.unwrap();
    assert_eq!((page.status().as_u16(), page.headers().get("set-cookie")), (200, None));
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'"));

    let port = page.url().port().unwrap();
    let cookie = format!("dsh_{port}={}", dsh::storage::ContentId::of(TOKEN.as_bytes()));
    let metrics = dsh.http.get(format!("{}/metrics", dsh.url)).header("cookie", cookie);
    assert_eq!(metrics.send().await.unwrap().status(), 401);
}

#[tokio::test]
async fn a_ticket_opens_one_download_once() {
    let (dsh, _viewer) = start(Chat, "").await;
    let ask = async |url| dsh.post("/api/ticket").query(&[("url", url)]).send().await.unwrap();
    assert_eq!(ask("/api/events.mux").await.status(), 400);
    let reply: Value = ask("/api/session.export?sessionId=s").await.json().await.unwrap();
    let ticket = reply["result"]["value"]["ticket"].as_str().unwrap();
    let get = async |path: &str, more: &str| {
        dsh.http.get(format!("{}{path}?ticket={ticket}{more}", dsh.url)).send().await.unwrap()
    };

    assert_eq!(get("/metrics", "").await.status(), 401);
    assert_eq!(get("/api/session.export", "&all=true").await.status(), 401);
    let export = get("/api/session.export", "").await.text().await.unwrap();
    assert_eq!(export, dsh.stdout(&["export", "s"]).await);
    assert_eq!(get("/api/session.export", "").await.status(), 401);
}

#[tokio::test]
async fn only_a_listed_origin_passes_a_preflight_and_may_read_a_refusal() {
    let dsh = Dsh::start(Chat, CONFIG).await;
    let send = async |method, origin| {
        let request = dsh.http.request(method, format!("{}/api/session.list", dsh.url));
        request.header("origin", origin).send().await.unwrap()
    };
    let preflight = send(Method::OPTIONS, "https://app.example").await;
    assert!(preflight.status().is_success());
    assert_eq!(preflight.headers()["access-control-allow-origin"], "https://app.example");
    let allowed = &preflight.headers()["access-control-allow-headers"];
    assert_eq!(allowed, "authorization,content-type,last-event-id,user-agent");

    let tokenless = send(Method::POST, "https://app.example").await;
    assert_eq!(tokenless.status(), 401);
    assert_eq!(tokenless.headers()["access-control-allow-origin"], "https://app.example");

    let foreign = send(Method::OPTIONS, "https://evil.example").await;
    assert_eq!(foreign.status(), 403);
    assert_eq!(foreign.headers().get("access-control-allow-origin"), None);

    for response in [preflight, tokenless, foreign] {
        assert_eq!(response.headers()["x-content-type-options"], "nosniff");
        assert_eq!(response.headers()["referrer-policy"], "no-referrer");
        assert_eq!(response.headers()["cache-control"], "no-store");
    }
}

#[tokio::test]
async fn the_pages_files_are_served_but_not_its_type_declarations() {
    let dsh = Dsh::start(Chat, "").await;
    let script = dsh.get("/app.js").send().await.unwrap();
    assert_eq!(script.headers()["content-type"], "text/javascript; charset=utf-8");
    assert_eq!(dsh.get("/types.d.ts").send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn the_token_alone_cannot_point_the_service_at_a_url() {
    let dsh = Dsh::start(Chat, "").await;
    assert_eq!(
        dsh.refusal(
            "provider.lend",
            json!({"ownerKey": TOKEN, "config": {"base_url": dsh.mock.url}})
        )
        .await,
        "403 forbidden"
    );
}

#[tokio::test]
async fn a_generated_token_is_kept_and_every_file_is_private() {
    let mut dsh = Dsh::new(Chat, "").await;
    let mut tokens = Vec::new();
    for _ in 0..2 {
        let mut command = dsh.command(&["serve", "--port", "0"]);
        command.env_remove("DSH_TOKEN");
        dsh.serve_with(command).await;
        assert!(dsh.url.starts_with("http://127.0.0.1:"));
        tokens.push(std::fs::read_to_string(dsh.path("data/token")).unwrap());
        dsh.stdout(&["compact"]).await;
        dsh.stdout(&["export", "--all", "-o", "all.jsonl"]).await;
        for path in ["data", "data/token", "data/server.json", "data/sessions.v2.redb", "all.jsonl"]
        {
            assert_eq!(
                dsh.path(path).metadata().unwrap().permissions().mode() & 0o077,
                0,
                "{path}"
            );
        }
        dsh.stop("TERM").await;
    }
    assert!(tokens[0].len() >= 32 && tokens[0] == tokens[1]);
}

#[tokio::test]
async fn a_session_id_stays_text_in_a_header() {
    let dsh = Dsh::start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "a\"\r\nb/../c"})).await;
    let export = dsh
        .get("/api/session.export")
        .query(&[("sessionId", "a\"\r\nb/../c"), ("format", "zip")])
        .send()
        .await
        .unwrap();
    assert_eq!(
        export.headers()["content-disposition"],
        "attachment; filename=\"dsh-session-a___b____c.zip\""
    );
}
