//! Parses a request's path and JSON body strictly: an unknown field is refused by name.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use super::App;
use super::body::small_body;
use super::problem::{Answer, Problem};
use crate::records::{AliasName, ModelName, VersionRef};
use crate::registry::Caller;

const MAX_JSON: u64 = 1 << 20;

/// A JSON body, whatever its `Content-Type`, since `curl -d` sends another. An empty one is `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<App> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &App) -> Answer<Self> {
        let bytes = small_body(request.into_body(), app, MAX_JSON).await?;
        let invalid = |reason: &dyn Display| {
            Problem::invalid(format!("the body is not the JSON object that this route takes: {reason}"))
        };
        let object: serde_json::Map<_, _> =
            serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(|error| invalid(&error))?;
        let value = serde_json::Value::Object(object);
        if has_nul(&value) {
            return Err(invalid(&"text may not hold NUL characters"));
        }
        serde_path_to_error::deserialize(value).map(Self).map_err(|error| invalid(&error))
    }
}

fn has_nul(value: &serde_json::Value) -> bool {
    match value {
        serde_json::Value::String(text) => text.contains('\0'),
        serde_json::Value::Array(items) => items.iter().any(has_nul),
        serde_json::Value::Object(fields) => fields.values().any(has_nul),
        _ => false,
    }
}

/// The path's parameters. A model is only ever given out after the caller's token is checked against it.
pub struct Route {
    parameters: HashMap<String, String>,
    pub caller: Caller,
}

impl FromRequestParts<App> for Route {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        let Path(parameters) = Path::<HashMap<String, String>>::from_request_parts(parts, app)
            .await
            .map_err(|error| Problem::invalid(error.body_text()))?;
        if parameters.values().any(|value| value.contains('\0')) {
            return Err(Problem::invalid("the path may not hold NUL characters"));
        }
        let caller = parts
            .extensions
            .get()
            .cloned()
            .ok_or_else(|| Problem::new(401, "unauthenticated", "this route needs a token"))?;
        Ok(Self { parameters, caller })
    }
}

impl Route {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Answer<T> {
        self.text(name)
            .unwrap_or_default()
            .parse()
            .map_err(|error| Problem::invalid(format!("the path's {name}: {error}")))
    }

    pub fn model(&self) -> Answer<ModelName> {
        if self.text("owner").is_some() {
            return self.reached(&self.repository());
        }
        let model = self.get("model")?;
        self.caller.reach(&model)?;
        Ok(model)
    }

    /// The id of a Hub repository, whose owner is a segment of its own.
    pub fn repository(&self) -> String {
        Vec::from_iter(["owner", "model"].into_iter().filter_map(|name| self.text(name))).join("/")
    }

    pub fn reached(&self, repository: &str) -> Answer<ModelName> {
        let model = ModelName::of_repository(repository).map_err(Problem::invalid)?;
        self.caller.reach(&model)?;
        Ok(model)
    }

    pub fn at(&self) -> Answer<VersionRef> {
        Ok(VersionRef { model: self.model()?, reference: self.get("ref")? })
    }

    pub fn alias(&self) -> Answer<AliasName> {
        self.get("alias")
    }

    pub fn actor(&self) -> &str {
        &self.caller.name
    }
}

/// The scheme and host by which the client reached the server. It holds nothing that a shell or a URL would act on.
pub struct Origin(pub String);

impl FromRequestParts<App> for Origin {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Answer<Self> {
        let header = |name| parts.headers.get(name).and_then(|value| value.to_str().ok());
        let is_plain = |host: &&str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
        let is_secure = header("x-forwarded-proto").is_some_and(|scheme| scheme.starts_with("https"));
        let host = header("host").filter(is_plain).unwrap_or("localhost");
        Ok(Self(format!("{}://{host}", if is_secure { "https" } else { "http" })))
    }
}
