//! The OpenAPI document, made from the methods' own types.

use serde_json::{Map, Value, json};
use utoipa::{PartialSchema, ToSchema};

use super::transfer::{ATTACHMENT_PARAMETERS, EXPORT_PARAMETERS, IMPORT_PARAMETERS};
use crate::ApiError;
use crate::ops::{self, Method, Visitor};

#[derive(Default)]
pub(super) struct Document {
    paths: Map<String, Value>,
    schemas: Map<String, Value>,
}

impl Document {
    /// Adds a type and those that it uses, and returns a reference to it.
    fn add_schema<T: ToSchema>(&mut self) -> Value {
        let mut schemas = vec![(T::name().into_owned(), <T as PartialSchema>::schema())];
        T::schemas(&mut schemas);
        self.schemas.extend(schemas.into_iter().map(|(name, schema)| (name, json!(schema))));
        json!({"$ref": format!("#/components/schemas/{}", T::name())})
    }

    fn responses<Success: ToSchema>(&mut self) -> Value {
        let envelope = |description: &str, ok: bool, key: &str, schema: Value| {
            let result = json!({"type": "object", "required": ["ok", key], "properties": {"ok": {"const": ok}, key: schema}});
            let properties = json!({"type": {"const": "server-response"}, "rpcId": {"type": "string"}, "result": result});
            let schema =
                json!({"type": "object", "required": ["type", "result"], "properties": properties});
            json!({"description": description, "content": {"application/json": {"schema": schema}}})
        };
        json!({
            "200": envelope("Success", true, "value", self.add_schema::<Success>()),
            "default": envelope("Failure", false, "error", self.add_schema::<ApiError>()),
        })
    }

    fn add_method<M: Method>(&mut self) {
        let properties = json!({
            "type": {"const": "client-request"},
            "rpcId": {"type": "string", "description": "Echoed in the response."},
            "method": {"const": M::NAME},
            "payload": self.add_schema::<M>(),
        });
        let request = json!({"type": "object", "required": ["payload"], "properties": properties});
        let operation = json!({
            "operationId": M::NAME,
            "summary": self.schemas[&*M::name()]["description"],
            "requestBody": {"required": true, "content": {"application/json": {"schema": request}}},
            "responses": self.responses::<M::Value>(),
        });
        self.paths.insert(format!("/api/{}", M::NAME), json!({"post": operation}));
    }

    /// Adds a route that is not a method. `query` holds each parameter's name and type.
    fn add_route(
        &mut self,
        verb: &str,
        path: &str,
        summary: &str,
        query: &[(&str, &str)],
        responses: Value,
    ) {
        let parameters: Value = query
            .iter()
            .map(|(name, kind)| json!({"name": name, "in": "query", "schema": {"type": kind}}))
            .collect();
        let mut operation =
            json!({"summary": summary, "parameters": parameters, "responses": responses});
        if verb == "post" {
            operation["requestBody"] =
                json!({"required": true, "content": {"application/octet-stream": {}}});
        }
        if path == "/healthz" {
            operation["security"] = json!([]);
        }
        self.paths.entry(path).or_insert(Value::Null)[verb] = operation;
    }
}

impl Visitor for Document {
    fn visit<M: Method>(&mut self) {
        self.add_method::<M>();
    }
}

pub(super) fn document() -> Value {
    let mut document = Document::default();
    ops::for_each_method(&mut document);
    let gives = |status: &str, description: &str| json!({status: {"description": description}});
    let (imported, accepted) =
        (document.responses::<ops::Imported>(), document.responses::<ops::Accepted>());
    for (verb, path, summary, query, responses) in [
        (
            "get",
            "/api/session.export",
            "Streams sessions as jsonl, zstd or zip.",
            EXPORT_PARAMETERS,
            gives("200", "The file"),
        ),
        (
            "post",
            "/api/session.import",
            "Imports a log, a bundle or a ZIP archive.",
            IMPORT_PARAMETERS,
            imported,
        ),
        (
            "get",
            "/api/attachment",
            "Gives an attachment's bytes.",
            ATTACHMENT_PARAMETERS,
            gives("200", "The bytes"),
        ),
        (
            "post",
            "/api/attachment",
            "Supplies an attachment that an imported log names.",
            &[],
            accepted,
        ),
        (
            "get",
            "/api/events.mux",
            "A WebSocket of sessions' events and tokens.",
            &[],
            gives("101", "The socket"),
        ),
        (
            "get",
            "/api/events.host",
            "A WebSocket of changes to the list of sessions.",
            &[],
            gives("101", "The socket"),
        ),
        ("get", "/metrics", "Prometheus metrics.", &[], gives("200", "OpenMetrics text")),
        ("get", "/healthz", "503 while the store refuses writes.", &[], gives("200", "Healthy")),
    ] {
        document.add_route(verb, path, summary, query, responses);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "dsh", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": document.paths,
        "components": {"schemas": document.schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}
