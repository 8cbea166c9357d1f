use dsh_storage::codec::Streams;
use dsh_storage::json;
use dsh_storage::log::{Event, EventType, LoggedEvent, Row, TurnEnd};
use dsh_storage::view::Reader;
use serde_json::{Value, json};
use utoipa::{PartialSchema, ToSchema};

const MANUAL: &str = include_str!("../../../docs/events.md");

fn read(line: &str) -> Event {
    Reader::new(Streams::Include).event(&Row::parse(line).unwrap())
}

fn read_data(event_type: &str, data: Value) -> Event {
    read(&json!({"type": event_type, "seq": 0, "time": 0, "data": data}).to_string())
}

/// Each example in the manual, with the type that its heading names.
fn examples() -> Vec<(&'static str, &'static str)> {
    let mut heading = "";
    let mut examples = Vec::new();
    for line in MANUAL.lines() {
        if let Some(name) = line.strip_prefix("### ") {
            heading = name.trim_matches('`');
        } else if line.starts_with('{') {
            examples.push((heading, line));
        }
    }
    examples
}

#[test]
fn each_example_in_the_manual_is_read_and_written_again_with_the_same_bytes() {
    for (heading, line) in examples() {
        let row = Row::parse(line).unwrap();
        let event = read(line);
        assert_eq!(event.event_type().map(EventType::name), Some(heading), "{line}");
        let cited = json::parse::<Value>(line).unwrap()["sourceEventSeqs"].take();
        let source_event_seqs = serde_json::from_value(cited).unwrap_or_default();
        let logged = LoggedEvent {
            seq: row.seq,
            time: row.time,
            event,
            source_event_seqs,
            surface_op: row.surface_op,
        };
        assert_eq!(json::to_string(&logged), line);
    }
}

#[test]
fn each_type_has_an_example_unless_the_manual_says_that_it_is_only_read() {
    let (_, only_read) = MANUAL.split_once("## Types that are only read").unwrap();
    for name in EventType::ALL.iter().map(|event_type| event_type.name()) {
        let has_example = examples().iter().any(|(heading, _)| *heading == name);
        assert_ne!(
            has_example,
            only_read.contains(&format!("| `{name}`"))
                || only_read.contains(&format!(", `{name}`")),
            "{name}"
        );
    }
}

#[test]
fn each_way_that_a_turn_ends_has_an_example() {
    let schema = json!(TurnEnd::schema());
    let cases = schema["oneOf"].as_array().unwrap().iter();
    let known: Vec<_> =
        cases.filter_map(|case| case["properties"]["kind"]["enum"][0].as_str()).collect();
    let mut shown = Vec::new();
    for (_, line) in examples() {
        if let Event::TurnEnd(ended) = read(line) {
            assert!(!matches!(ended.reason, TurnEnd::Other(_)), "{line}");
            shown.push(ended.reason.kind().to_owned());
        }
    }
    assert_eq!(shown, known);
}

#[test]
fn the_schema_has_a_case_for_each_type_and_an_open_one() {
    let mut components = Vec::new();
    LoggedEvent::schemas(&mut components);
    let resolve = |case: &Value| {
        let wanted = case["$ref"].as_str().unwrap().rsplit('/').next().unwrap();
        json!(components.iter().find(|(name, _)| name == wanted).unwrap().1)
    };
    let schema = json!(LoggedEvent::schema());
    let cases: Vec<_> = schema["oneOf"].as_array().unwrap().iter().map(resolve).collect();
    let tags: Vec<_> =
        cases.iter().map(|case| case["properties"]["type"]["enum"][0].as_str()).collect();
    let known = EventType::ALL.iter().map(|event_type| Some(event_type.name()));
    assert_eq!(tags, known.chain([None]).collect::<Vec<_>>());
}

#[test]
fn an_odd_member_does_not_cost_the_event() {
    let Event::TurnEnd(ended) =
        read_data("turn/end", json!({"turn": "one", "reason": {"kind": "blocked"}}))
    else {
        panic!("the turn did not end");
    };
    assert_eq!(ended.reason.kind(), "blocked");

    let Event::Title(named) = read_data("session/title", json!({"title": "Kept", "source": 7}))
    else {
        panic!("the title was lost");
    };
    assert_eq!(named.title, "Kept");

    let header = json!({"header": {"config": [], "system": "Kept"}, "reason": "whim"});
    let Event::RequestHeader(request) = read_data("request/header", header) else {
        panic!("the header was lost");
    };
    assert_eq!(request.header.system.as_deref(), Some("Kept"));
}

#[test]
fn an_event_without_its_one_needed_member_is_passed_over() {
    assert_eq!(read_data("session/title", json!({"title": 7})), Event::Other);
    assert_eq!(read_data("tool/call", json!({"name": "ls"})), Event::Other);
    assert_eq!(read_data("plugin:acme/note", json!({})), Event::Other);
}
