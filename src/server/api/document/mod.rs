//! Completes the OpenAPI document with what every route shares, so that no route can forget it.

mod answers;
pub mod swagger;

use serde_json::{Value, json};
use utoipa::OpenApi;

use super::problem::Problem;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Statehouse",
        description = "A model checkpoint registry that understands what it stores. Publish with `POST /v1/models/{model}/versions`, \
            then download, compare and promote. Errors are `application/problem+json`, with a stable `code`.",
    ),
    components(schemas(Problem)),
    security(("token" = []), ()),
    tags(
        (name = "versions", description = "Publish checkpoints, and look at them"),
        (name = "drafts", description = "Collect a checkpoint's files from several machines, then publish them"),
        (name = "downloads", description = "Get weights and files back"),
        (name = "models"),
        (name = "aliases", description = "Promote versions, through gates"),
        (name = "events", description = "A feed of changes, and webhooks"),
        (name = "analysis", description = "Diffs and metrics"),
        (name = "jobs", description = "Stored casts, and the workers that make them"),
        (name = "uploads", description = "Resumable uploads, by tus 1.0"),
        (name = "transfers", description = "Move only what changed, as `push` and `pull` do"),
        (name = "admin", description = "Tokens, the audit log, collection and checks"),
        (name = "service"),
    ),
)]
pub struct Base;

fn path_parameter(path: &str, name: &str) -> Value {
    const WORD: &str = "[A-Za-z0-9][A-Za-z0-9._-]{0,95}";
    let word = json!({"type": "string", "pattern": format!("^{WORD}$")});
    let model = json!({"type": "string", "pattern": format!("^({WORD}/)?{WORD}$")});
    let (description, schema, example) = match name {
        "model" => ("The model's name, or `owner/name` with its slash as `%2F`.", model, json!("resnet")),
        "ref" => ("A version number, an alias, or `latest`.", word, json!("latest")),
        "alias" => ("The alias.", word, json!("prod")),
        "key" => ("The draft's key, which the caller chooses.", word, json!("step-4000")),
        "name" => ("The file's name, which may be a relative path.", json!({"type": "string"}), json!("config.json")),
        "id" if !path.starts_with("/v1/uploads") => {
            ("Its id.", json!({"type": "integer", "format": "int64"}), json!(1))
        }
        _ => ("As the server gave it.", json!({"type": "string"}), json!("0")),
    };
    json!({"name": name, "in": "path", "required": true, "description": description, "schema": schema, "example": example})
}

pub fn complete(api: &utoipa::openapi::OpenApi) -> Value {
    let mut document = json!(api);
    document["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer", "description": "Needed when the server runs with `--auth`."}});
    let request_id =
        json!({"description": "The request's own, or else a new one. The log has it.", "schema": {"type": "string"}});
    document["components"]["headers"] = json!({"RequestId": request_id});
    let mut paths = serde_json::Map::new();
    for (path, mut item) in document["paths"].as_object().cloned().unwrap_or_default() {
        let path = path.replace("{*", "{");
        let has_post = item.get("post").map(|post| post["operationId"].clone());
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            answers::describe(method, &path, operation);
            if method == "put" && has_post.as_ref() == Some(&operation["operationId"]) {
                operation["operationId"] =
                    json!(format!("{}_by_put", operation["operationId"].as_str().unwrap_or_default()));
            }
            let mut own = operation["parameters"].as_array().cloned().unwrap_or_default();
            for parameter in own.iter_mut().filter(|parameter| parameter["in"] != "path") {
                tidy(parameter);
            }
            let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
            let shared = names
                .filter(|name| !own.iter().any(|parameter| parameter["name"] == *name && parameter["in"] == "path"));
            operation["parameters"] = shared.map(|name| path_parameter(&path, name)).chain(own.clone()).collect();
            // Swagger UI offers the first type. Bytes get a file picker there, and only a form sends the files' names.
            if let Some(types) = operation.pointer_mut("/requestBody/content").and_then(Value::as_object_mut) {
                for kind in ["application/octet-stream", "multipart/form-data"] {
                    if let Some(content) = types.shift_remove(kind) {
                        types.shift_insert(0, kind.into(), content);
                    }
                }
            }
        }
        paths.insert(path, item);
    }
    document["paths"] = paths.into();
    drop_null_defaults(&mut document["components"]["schemas"]);
    open_flattened(&mut document["components"]["schemas"]);
    document
}

/// Generated clients send defaults, and in a body a null means something: it erases a field, or expects no version.
fn drop_null_defaults(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(drop_null_defaults),
        Value::Object(fields) => {
            fields.retain(|name, value| name != "default" || !value.is_null());
            fields.values_mut().for_each(drop_null_defaults);
        }
        _ => {}
    }
}

/// An answer that adds fields to a request's schema cannot refer to it, since that one forbids other fields.
fn open_flattened(schemas: &mut Value) {
    let all = schemas.clone();
    let wholes = schemas.as_object_mut().into_iter().flat_map(|schemas| schemas.values_mut());
    for part in wholes.filter_map(|schema| schema.get_mut("allOf")?.as_array_mut()).flatten() {
        let name = part["$ref"].as_str().and_then(|reference| reference.rsplit('/').next()).unwrap_or_default();
        if let Some(mut closed) = all[name].as_object().cloned()
            && closed.shift_remove("additionalProperties") == Some(json!(false))
        {
            *part = closed.into();
        }
    }
}

/// A query has no nulls, and Swagger UI would send a default as though the user had typed it.
fn tidy(parameter: &mut Value) {
    let schema = &mut parameter["schema"];
    if let Some(inner) = schema
        .get("oneOf")
        .and_then(Value::as_array)
        .and_then(|options| options.iter().find(|option| option["type"] != "null"))
    {
        *schema = inner.clone();
    }
    if let Some(kind) = schema.get("type").and_then(Value::as_array).and_then(|kinds| kinds.first()) {
        schema["type"] = kind.clone();
    }
    // Or it would start each new item as `string`.
    if schema["items"] == json!({"type": "string"}) {
        schema["items"]["examples"] = json!([""]);
    }
    if let Some(schema) = schema.as_object_mut() {
        schema.shift_remove("default");
        schema.shift_remove("description");
    }
}
