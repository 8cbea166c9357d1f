//! Stands in for a model on a machine that has none. It produces the bytes of a real response,
//! which go through the same adapter as any other.

use std::time::Duration;

use bytes::Bytes;
use dsh_storage::model::Failure;
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::Request;

const REASONING: &str =
    "There is no model here, only a script. It will say so, and show how to choose one.";
const ADVICE: &str = "\
Each word of this reply was streamed, timed and stored just as a model's would be, so you can \
replay it, inspect it or export it. To talk to a real model, start `dsh` with one:

```sh
DEEPSEEK_API_KEY=... dsh serve
dsh serve --provider ollama --model NAME
dsh serve --base-url URL --protocol chat --model NAME
```
";

pub(super) fn body(request: &Request) -> impl Stream<Item = Result<Bytes, Failure>> + use<> {
    let prompt = request.messages.iter().rev().find(|message| message.is_prompt());
    let heard = prompt
        .and_then(|prompt| prompt.title())
        .map(|opening| format!(" You wrote:\n\n> {opening}"))
        .unwrap_or_default();
    let answer = format!(
        "This is the built-in **demo** provider. It is not a model, and cannot answer you.{heard}\n\n{ADVICE}"
    );
    let event = |choice: Value| format!("data: {}\n\n", json!({"choices": [choice]}));
    let words = |field: &str, text: &str| {
        text.split_inclusive(' ')
            .map(|word| event(json!({"delta": {field: word}})))
            .collect::<Vec<_>>()
    };
    let ending = vec![event(json!({"finish_reason": "stop"})), "data: [DONE]\n\n".to_owned()];
    stream::iter(
        [words("reasoning_content", REASONING), words("content", &answer), ending].concat(),
    )
    .then(|event| async {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(2..24))).await;
        Ok(Bytes::from(event))
    })
}
