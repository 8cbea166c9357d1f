//! The `dsh` binary, with a data directory and a mock provider of its own.

use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{Mock, PATIENCE, Protocol, Viewer, text};

pub const TOKEN: &str = "test-token";
pub const KEY: &str = "sk-test-secret-key";

pub struct Dsh {
    pub mock: Mock,
    pub url: String,
    pub http: reqwest::Client,
    pub protocol: Protocol,
    /// Takes the place of the data directory.
    pub database: Option<String>,
    child: Option<Child>,
    home: TempDir,
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Dsh {
    /// With no server running yet.
    pub async fn new(protocol: Protocol, config: &str) -> Self {
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let dsh = Self {
            mock: Mock::start().await,
            url: String::new(),
            http,
            protocol,
            database: crate::database::new_schema(),
            child: None,
            home: TempDir::new().unwrap(),
        };
        std::fs::write(dsh.path("config.toml"), config.replace("MOCK", &dsh.mock.url)).unwrap();
        dsh
    }

    pub async fn start(protocol: Protocol, config: &str) -> Self {
        let mut dsh = Self::new(protocol, config).await;
        dsh.serve().await;
        dsh
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// It sees none of this machine's keys, and so can reach no real provider.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dsh"));
        command
            .args(args)
            .current_dir(self.home.path())
            .kill_on_drop(true)
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap());
        command.envs([
            ("DSH_DATA_DIR", "data"),
            ("DSH_CONFIG", "config.toml"),
            ("DSH_TOKEN", TOKEN),
            ("DSH_API_KEY", KEY),
            ("DSH_LOG", "trace"),
        ]);
        command.envs(self.database.iter().map(|url| ("DSH_DATABASE_URL", url)));
        command.env("DSH_THREADS", super::token_threads().to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn model_args(&self) -> [&str; 6] {
        [
            "--base-url",
            &self.mock.url,
            "--model",
            "m",
            "--protocol",
            match self.protocol {
                Protocol::Chat => "chat",
                Protocol::Messages => "messages",
                Protocol::Responses => "responses",
            },
        ]
    }

    pub async fn serve(&mut self) {
        self.serve_with(
            self.command(&[&["serve", "--port", "0"][..], &self.model_args()].concat()),
        )
        .await;
    }

    pub async fn serve_with(&mut self, mut command: Command) {
        let log =
            std::fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut child = command.stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let line = timeout(PATIENCE, lines.next_line())
            .await
            .unwrap()
            .unwrap()
            .unwrap_or_else(|| panic!("{}", self.log()));
        self.url = line[line.find("http://").unwrap()..line.find("/?token=").unwrap()].to_owned();
        self.child = Some(child);
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id().unwrap()
    }

    /// Sends a signal such as `KILL`, and waits for the server to exit.
    pub async fn stop(&mut self, signal: &str) -> Option<i32> {
        Self::signal(self.pid(), signal).await;
        let code = self.exited().await;
        // A test of a single server need not wait for the lease of the last one.
        if let Some(url) = self.database.as_ref().filter(|url| url.contains("search_path")) {
            crate::database::sql(url, "DELETE FROM dsh_nodes");
        }
        code
    }

    /// Kills the server, if it is running, and starts it again.
    pub async fn restart(&mut self) {
        if self.child.is_some() {
            self.stop("KILL").await;
        }
        self.serve().await;
    }

    pub async fn exited(&mut self) -> Option<i32> {
        timeout(PATIENCE, self.child.take().unwrap().wait()).await.unwrap().unwrap().code()
    }

    pub async fn signal(pid: u32, signal: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{signal} {pid}")])
                .status()
                .await
                .unwrap()
                .success()
        );
    }

    pub async fn run_with_input(&self, args: &[&str], input: &[u8]) -> Output {
        let mut child = self.command(args).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        tokio::spawn(async move { stdin.write_all(&input).await });
        Output::of(child).await
    }

    pub async fn run(&self, args: &[&str]) -> Output {
        self.run_with_input(args, b"").await
    }

    /// The output of a command that must succeed.
    pub async fn stdout(&self, args: &[&str]) -> String {
        let output = self.run(args).await;
        assert_eq!(output.code, 0, "dsh {args:?}: {}", output.stderr);
        output.stdout
    }

    pub async fn events(&self, id: &str) -> Vec<Value> {
        self.stdout(&["export", id])
            .await
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|line| line.get("seq").is_some())
            .collect()
    }

    pub fn get(&self, path: &str) -> reqwest::RequestBuilder {
        self.http.get(format!("{}{path}", self.url)).bearer_auth(TOKEN)
    }

    pub fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.http.post(format!("{}{path}", self.url)).bearer_auth(TOKEN)
    }

    /// The status and the `result` of a call whose whole body is given.
    pub async fn send(&self, method: &str, body: Value) -> (u16, Value) {
        self.send_as(TOKEN, method, body).await
    }

    pub async fn send_as(&self, token: &str, method: &str, body: Value) -> (u16, Value) {
        let request = self.http.post(format!("{}/api/{method}", self.url)).bearer_auth(token);
        let response = request.json(&body).send().await.unwrap();
        let (status, mut envelope) =
            (response.status().as_u16(), response.json::<Value>().await.unwrap());
        assert_eq!(
            (&envelope["type"], &envelope["rpcId"]),
            (&json!("server-response"), &body["rpcId"])
        );
        (status, envelope["result"].take())
    }

    pub async fn ok(&self, method: &str, payload: Value) -> Value {
        let (status, mut result) = self.send(method, json!({"payload": payload})).await;
        assert_eq!((status, &result["ok"]), (200, &json!(true)), "{method}: {result}");
        result["value"].take()
    }

    /// The status and code of a call that must fail, as in `404 session-not-found`.
    pub async fn refusal(&self, method: &str, payload: Value) -> String {
        let (status, result) = self.send(method, json!({"payload": payload})).await;
        format!("{status} {}", result["error"]["code"].as_str().unwrap_or("accepted"))
    }

    pub async fn prompt(&self, id: &str, prompt: &str) {
        let value =
            self.ok("session.prompt", json!({"sessionId": id, "content": text(prompt)})).await;
        assert!(value["accepted"] == true && value["promptId"].is_string(), "{value}");
    }

    /// Prompts, and gives the value that comes when the turn has ended or waits.
    pub async fn ask(&self, id: &str, prompt: &str) -> Value {
        self.ok("session.prompt", json!({"sessionId": id, "content": text(prompt), "wait": true}))
            .await
    }

    pub async fn mint(&self, grant: Value) -> String {
        self.ok("token.create", grant).await["token"].as_str().unwrap().to_owned()
    }

    /// A viewer that has been caught up from the start.
    pub async fn follow(&self, id: &str) -> Viewer {
        self.follow_with(json!({"sessionId": id, "afterSeq": -1})).await
    }

    pub async fn follow_with(&self, subscription: Value) -> Viewer {
        let mut viewer = Viewer::connect(&self.url, "mux").await.unwrap();
        viewer.subscribe(subscription).await;
        viewer.until(|frame| frame["type"] == "session/subscribed").await;
        viewer
    }

    pub async fn metric(&self, name: &str) -> f64 {
        let metrics = self.get("/metrics").send().await.unwrap().text().await.unwrap();
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0.0)
    }

    /// The user and system time of all the server's threads.
    #[cfg(target_os = "linux")]
    pub fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        ticks.map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    /// A figure in KiB from `/proc`, such as `VmRSS`.
    #[cfg(target_os = "linux")]
    pub fn memory(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok())
            .unwrap()
    }
}

impl Output {
    pub async fn of(child: Child) -> Self {
        let output = timeout(PATIENCE, child.wait_with_output()).await.unwrap().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}
