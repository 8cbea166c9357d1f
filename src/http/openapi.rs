//! The parts of the OpenAPI document that belong to no single route: the envelopes, the token, and
//! the failure that any route may give. Each route brings its own description.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use serde_json::Value;
use utoipa::openapi::path::{HttpMethod, Operation, OperationBuilder};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::schema::{AdditionalProperties, Object, ObjectBuilder, SchemaType, Type};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Info, Ref, RefOr, Required, Response, Schema};
use utoipa::{IntoResponses, OpenApi, PartialSchema, ToSchema};

use super::access::tickets::Issued;
use super::schemas;
use crate::ApiError;
use crate::ops::{self, Imported, Method, Visitor};
use crate::session::frames::{ClientMessage, ListFrame, MuxFrame};

const JSON: &str = "application/json";

/// Named schemas, in the form in which utoipa gathers them.
pub(super) type Schemas = Vec<(String, RefOr<Schema>)>;

/// The schemas listed here are those that no route's description brings along.
#[derive(OpenApi)]
#[openapi(
    security(("token" = [])),
    components(schemas(ApiError, Imported, Issued, ClientMessage, MuxFrame, ListFrame)),
)]
struct Base;

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(super) struct Binary(());

/// Describes the envelope that a route answers with when it succeeds with a `T`.
pub(super) struct Success<T>(PhantomData<T>);

impl<T: ToSchema> IntoResponses for Success<T> {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        let envelope = response_envelope(true, "value", Ref::from_schema_name(T::name()));
        BTreeMap::from([("200".to_owned(), json_response("Success", envelope).into())])
    }
}

/// Adds what all routes have in common to the document that they have made.
pub(super) fn complete(mut document: openapi::OpenApi) -> openapi::OpenApi {
    document.info = Info::new("dsh", env!("CARGO_PKG_VERSION"));
    ops::for_each_method(&mut document);
    document.merge(Base::openapi());

    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let envelope = response_envelope(false, "error", Ref::from_schema_name(ApiError::name()));
    components.schemas.insert("ErrorResponse".to_owned(), envelope.into());
    schemas::simplify(&mut components.schemas);

    let failure = json_response("Failure", Ref::from_schema_name("ErrorResponse"));
    for item in document.paths.paths.values_mut() {
        for operation in item.get.iter_mut().chain(&mut item.post) {
            operation.responses.responses.insert("default".to_owned(), failure.clone().into());
        }
    }
    document
}

impl Visitor for openapi::OpenApi {
    fn visit<M: Method>(&mut self) {
        let (operation, schemas) = describe_method::<M>();
        let path = format!("/api/{}", M::NAME);
        self.paths.add_path_operation(path, vec![HttpMethod::Post], operation);
        self.components.get_or_insert_default().schemas.extend(schemas);
    }
}

/// Describes a method by its payload and value, and gives the schemas that the description needs.
fn describe_method<M: Method>() -> (Operation, Schemas) {
    let mut schemas = referred_to::<M>();
    let mut payload = schemas::as_one_object(&M::schema(), &schemas.iter().cloned().collect())
        .expect("a payload is a struct");
    // Every payload refuses unknown members, but utoipa does not say so beside a flattened field.
    payload.additional_properties = Some(AdditionalProperties::FreeForm(false).into());
    let body = Content::new(Some(request_envelope(M::NAME, Ref::from_schema_name(M::name()))));
    let body = RequestBodyBuilder::new().required(Some(Required::True)).content(JSON, body);
    let mut operation = OperationBuilder::new()
        .operation_id(Some(M::NAME))
        .summary(payload.description.clone())
        .request_body(Some(body.build()))
        .build();
    operation.responses.responses = Success::<M::Value>::responses();

    schemas.extend(referred_to::<M::Value>());
    schemas.push((M::name().into_owned(), payload.into()));
    schemas.push((M::Value::name().into_owned(), M::Value::schema()));
    (operation, schemas)
}

fn referred_to<T: ToSchema>() -> Schemas {
    let mut schemas = Vec::new();
    T::schemas(&mut schemas);
    schemas
}

fn request_envelope(method: &str, payload: Ref) -> ObjectBuilder {
    let rpc_id =
        Object::builder().schema_type(Type::String).description(Some("Echoed in the response."));
    Object::builder()
        .property("type", constant(Type::String, "client-request"))
        .property("rpcId", rpc_id)
        .property("method", constant(Type::String, method))
        .property("payload", payload)
        .required("payload")
        .additional_properties(Some(AdditionalProperties::FreeForm(false)))
}

/// The `result` holds `ok`, and `content` under the name `member`.
fn response_envelope(ok: bool, member: &str, content: Ref) -> ObjectBuilder {
    let rpc_id = Object::builder()
        .schema_type(SchemaType::AnyValue)
        .description(Some("The request's, as it was sent."));
    let result = Object::builder()
        .property("ok", constant(Type::Boolean, ok))
        .required("ok")
        .property(member, content)
        .required(member);
    Object::builder()
        .property("type", constant(Type::String, "server-response"))
        .required("type")
        .property("rpcId", rpc_id)
        .property("result", result)
        .required("result")
}

fn constant(kind: Type, value: impl Into<Value>) -> ObjectBuilder {
    Object::builder().schema_type(kind).enum_values(Some([value]))
}

fn json_response(description: &str, schema: impl Into<RefOr<Schema>>) -> Response {
    Response::builder().description(description).content(JSON, Content::new(Some(schema))).build()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::for_each_method;

    impl Visitor for Schemas {
        fn visit<M: Method>(&mut self) {
            self.extend(describe_method::<M>().1);
        }
    }

    /// The document would silently keep only one of the two.
    #[test]
    fn no_two_schemas_share_a_name() {
        let mut schemas = Vec::from_iter(Base::openapi().components.unwrap().schemas);
        for_each_method(&mut schemas);
        let mut seen = BTreeMap::new();
        for (name, schema) in &schemas {
            let first = seen.entry(name).or_insert(schema);
            assert!(*first == schema, "{name} needs `#[schema(as = …)]`");
        }
    }
}
