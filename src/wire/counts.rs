//! Token counts in OpenAI's two protocols. Servers put them in several places, under several names.

use dsh_storage::model::Usage;
use serde_json::Value;

use super::decode::totalled;

const PLACES: [&str; 4] = ["/usage", "/choices/0/usage", "/x_groq/usage", "/usageMetadata"];
const PROMPT: [&str; 3] = ["/prompt_tokens", "/input_tokens", "/promptTokenCount"];
const COMPLETION: [&str; 3] = ["/completion_tokens", "/output_tokens", "/candidatesTokenCount"];
const TOTAL: [&str; 2] = ["/total_tokens", "/totalTokenCount"];
const CACHE_READ: [&str; 7] = [
    "/prompt_tokens_details/cached_tokens",
    "/input_tokens_details/cached_tokens",
    "/prompt_cache_hit_tokens",
    "/cached_tokens",
    "/num_cached_tokens",
    "/cache_read_input_tokens",
    "/cachedContentTokenCount",
];
const CACHE_WRITE: [&str; 3] = [
    "/prompt_tokens_details/cache_write_tokens",
    "/input_tokens_details/cache_write_tokens",
    "/cache_creation_input_tokens",
];
const REASONING: [&str; 4] = [
    "/completion_tokens_details/reasoning_tokens",
    "/output_tokens_details/reasoning_tokens",
    "/reasoning_tokens",
    "/thoughtsTokenCount",
];

/// The counts as OpenAI means them: the prompt includes what was cached.
#[derive(Default)]
pub(super) struct Counts {
    prompt: Option<u64>,
    completion: Option<u64>,
    total: Option<u64>,
    cache_read: Option<u64>,
    cache_write: Option<u64>,
    reasoning: Option<u64>,
}

impl Counts {
    /// Counts are running totals, so a null or a zero does not replace an earlier one.
    pub fn note(&mut self, chunk: &Value) {
        // llama.cpp's own counts, which it sends even when it is not asked for usage.
        let timing = |name: &str| chunk["timings"][name].as_u64();
        if let (Some(fresh), Some(predicted)) = (timing("prompt_n"), timing("predicted_n"))
            && self.total.is_none()
        {
            self.cache_read = timing("cache_n").or(self.cache_read);
            self.prompt = Some(fresh.saturating_add(timing("cache_n").unwrap_or(0)));
            self.completion = Some(predicted);
        }
        for usage in PLACES.into_iter().filter_map(|place| chunk.pointer(place)) {
            for (count, names) in [
                (&mut self.prompt, &PROMPT[..]),
                (&mut self.completion, &COMPLETION),
                (&mut self.total, &TOTAL),
                (&mut self.cache_read, &CACHE_READ),
                (&mut self.cache_write, &CACHE_WRITE),
                (&mut self.reasoning, &REASONING),
            ] {
                let reported = names.iter().filter_map(|name| usage.pointer(name)?.as_u64()).max();
                *count = reported.filter(|reported| *reported > 0).or(*count).or(reported);
            }
        }
    }

    pub fn usage(&self) -> Option<Usage> {
        let cached = self.cache_read.unwrap_or(0).saturating_add(self.cache_write.unwrap_or(0));
        // Gateways to Claude may count the cache apart from the prompt, as Claude does.
        let prompt = self.prompt.map(|prompt| {
            let with_cache = prompt.saturating_add(cached);
            let adds_up = self.completion.and_then(|it| it.checked_add(with_cache)) == self.total;
            if cached > prompt || (adds_up && self.total.is_some()) { with_cache } else { prompt }
        });
        // Some providers leave reasoning out of the completion, which shows in their total.
        let beyond_prompt = self.total.zip(prompt).and_then(|(all, it)| all.checked_sub(it));
        let output = self.completion.map(|completion| {
            let left_out = beyond_prompt.and_then(|output| output.checked_sub(completion));
            let is_reasoning = |count: &u64| self.reasoning.is_none_or(|known| known == *count);
            completion + left_out.filter(is_reasoning).unwrap_or(0)
        });
        totalled(Usage {
            input_tokens: prompt.map(|prompt| prompt.saturating_sub(cached)),
            output_tokens: output,
            cache_read_tokens: self.cache_read,
            cache_write_tokens: self.cache_write,
            reasoning_tokens: self.reasoning,
            total_tokens: None,
        })
    }
}
