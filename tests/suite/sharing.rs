//! Sessions as files for people to read.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_transcript_is_the_same_by_every_way_and_a_user_gets_only_their_own() {
    let mut dsh = Dsh::start(Chat, "").await;
    dsh.ok("session.create", json!({"sessionId": "s", "user": "a"})).await;
    dsh.mock.script([Answer::saying(Chat, "**Yes**\n## user"), Answer::saying(Chat, "<b>```")]);
    dsh.ask("s", "One?").await;
    dsh.ask("s", "Two?").await;
    let expected = "# One?\n\nSession s\n\n## user\n\n> One?\n\n## assistant (m)\n\n> **Yes**\n> ## user\n\n\
                    ## user\n\n> Two?\n\n## assistant (m)\n\n````text\n<b>```\n````\n\n";
    for (user, query, status) in [
        ("a", "sessionId=s&format=md", 200),
        ("b", "sessionId=s&format=md", 404),
        ("b", "all=true&format=html", 403),
        ("a", "sessionId=s", 403),
    ] {
        let request = dsh.http.get(format!("{}/api/session.export?{query}", dsh.url));
        let response =
            request.bearer_auth(dsh.mint(json!({"user": user})).await).send().await.unwrap();
        assert_eq!(response.status(), status, "{user} {query}");
        assert_eq!(response.text().await.unwrap() == expected, status == 200);
    }
    let page = dsh.stdout(&["export", "s", "--format", "html"]).await;
    dsh.stop("TERM").await;
    for (name, content) in [("s.md", expected), ("s.html", &page)] {
        dsh.stdout(&["export", "s", "-o", name]).await;
        assert_eq!(std::fs::read_to_string(dsh.path(name)).unwrap(), content);
    }
}
