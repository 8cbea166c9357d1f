//! `reasoning_details`, in which gateways pass on a model's signed reasoning.

use serde_json::Value;

/// The details of one answer. They must go back whole, each with its signature.
#[derive(Default)]
pub struct Details(pub Vec<Value>);

impl Details {
    /// Joins a fragment to the detail that it continues.
    pub fn push(&mut self, detail: Value) {
        let continues = |last: &&mut Value| {
            last["type"] == detail["type"]
                && last["index"] == detail["index"]
                && detail["type"] != "reasoning.encrypted"
        };
        let (Some(Value::Object(last)), Value::Object(fields)) =
            (self.0.last_mut().filter(continues), &detail)
        else {
            return self.0.push(detail);
        };
        for (key, value) in fields {
            match (last.entry(key).or_insert(Value::Null), value) {
                (Value::String(kept), Value::String(more))
                    if matches!(&key[..], "text" | "summary" | "signature") =>
                {
                    kept.push_str(more)
                }
                (kept @ Value::Null, _) => *kept = value.clone(),
                _ => {}
            }
        }
    }
}
