//! Runs a command on a pseudo-terminal, which `script` provides.

use std::process::Stdio;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::support::*;

pub struct Terminal {
    child: Child,
    screen: Vec<u8>,
}

impl Terminal {
    /// `args` are read by a shell.
    pub fn run(dsh: &Dsh, args: &str) -> Self {
        let plain = dsh.command(&[]);
        let variables = plain.as_std().get_envs().filter_map(|(name, value)| Some((name, value?)));
        let line = format!("'{}' {args}", env!("CARGO_BIN_EXE_dsh"));
        let child = Command::new("script")
            .args(["--quiet", "--return", "--command", &line, "/dev/null"])
            .current_dir(dsh.path(""))
            .env_clear()
            .envs(variables)
            .env("NO_COLOR", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self { child, screen: Vec::new() }
    }

    /// Waits for the next yes-or-no question, and types `answer`.
    pub async fn answer(&mut self, answer: &str) {
        let (seen, stdout) = (self.screen.len(), self.child.stdout.as_mut().unwrap());
        while !String::from_utf8_lossy(&self.screen[seen..]).contains("[y/N]") {
            let read = timeout(PATIENCE, stdout.read_buf(&mut self.screen)).await.unwrap().unwrap();
            assert!(read > 0, "nothing was asked: {}", String::from_utf8_lossy(&self.screen));
        }
        let keyboard = self.child.stdin.as_mut().unwrap();
        keyboard.write_all(format!("{answer}\n").as_bytes()).await.unwrap();
    }

    /// The exit status, and all that was shown.
    pub async fn finish(mut self) -> (i32, String) {
        let _keyboard = self.child.stdin.take();
        let rest = Output::of(self.child).await;
        let screen = String::from_utf8_lossy(&self.screen) + &rest.stdout[..];
        (rest.code, screen.replace('\r', ""))
    }
}
