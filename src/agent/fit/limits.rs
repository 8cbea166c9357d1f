//! Leaves out what the model is known not to take.

use dsh_storage::log::{Adjustment, ImagePlace};
use dsh_storage::model::Attachment;
use dsh_storage::view::Journal;

use super::{Change, images_of, request_with, without_images, without_tools};
use crate::agent::plan::Plan;
use crate::wire::{Facts, Request};

/// Logs a notice for whatever is past a limit and has none yet.
pub fn keep_known_limits(plan: &Plan, journal: &mut Journal) {
    let facts = &plan.facts;
    let has_images = journal.state().surface().iter().any(|(_, it)| images_of(it).next().is_some());
    let has_many_tools = facts.most_tools.is_some_and(|most| plan.request.tools.len() > most);
    if !has_images && !has_many_tools && plan.request.temperature.is_none() {
        return;
    }
    let request = request_with(plan, journal.state(), &[]);
    let (too_large, too_many) = images_past_limits(facts, &request);
    let images = [
        (too_large, "for being larger than the model takes."),
        (too_many, "since no more fit in a request. The newest are sent."),
    ];
    for (images, cause) in images.into_iter().filter(|(images, _)| !images.is_empty()) {
        without_images(images, cause).log(journal);
    }
    if let Some(most) = facts.most_tools.filter(|most| request.tools.len() > *most) {
        // The client's own tools come first.
        let names = request.tools[most..].iter().map(|tool| tool.name.clone()).collect();
        without_tools(names, &format!("since the provider takes at most {most}.")).log(journal);
    }
    let name = "no-temperature".to_owned();
    if request.temperature.is_some()
        && facts.temperature(&request).is_none()
        && !request.remedies.contains(&name)
    {
        let told = "The temperature is left out, since the model takes none as it is set up.";
        Change { adjustment: Adjustment::Remedy { name }, told: told.to_owned() }.log(journal);
    }
}

/// Those that are too large by themselves, and the older ones for which there is no room.
fn images_past_limits(facts: &Facts, request: &Request) -> (Vec<ImagePlace>, Vec<ImagePlace>) {
    let images: Vec<_> = request.messages.iter().flat_map(images_of).collect();
    let side = |image: &Attachment| image.width.max(image.height).unwrap_or_default();
    let is_past = |value, most: Option<u64>| most.is_some_and(|most| value > most);
    let (mut too_large, mut too_many) = (Vec::new(), Vec::new());
    let (mut kept, mut kept_bytes, mut longest_side) = (0, 0_u64, 0);
    for (place, image) in images.into_iter().rev() {
        let bytes = image.bytes.div_ceil(3).saturating_mul(4);
        let is_crowded = |(count, most)| kept >= count && side(image).max(longest_side) > most;
        if is_past(side(image), facts.most_image_side) || is_past(bytes, facts.most_image_bytes) {
            too_large.push(place);
        } else if facts.most_images == Some(kept)
            || facts.crowded_images.is_some_and(is_crowded)
            || is_past(kept_bytes.saturating_add(bytes), facts.most_images_bytes)
        {
            too_many.push(place);
        } else {
            kept += 1;
            kept_bytes = kept_bytes.saturating_add(bytes);
            longest_side = longest_side.max(side(image));
        }
    }
    (too_large, too_many)
}
