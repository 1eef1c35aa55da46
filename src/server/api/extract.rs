//! Parses requests strictly: an unknown parameter or field is refused by name.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::body::small_body;
use super::problem::{Answer, Problem};
use crate::records::{AliasName, Label, ModelName, VersionRef, Warning};
use crate::registry::Caller;

const MAX_JSON: u64 = 1 << 20;
const MAX_LIMIT: u64 = 10_000;

pub struct Query<T>(pub T);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// For routes that take no parameters.
pub type NoQuery = Query<Nothing>;

/// A query, from which the parameters with dotted names are taken first.
pub struct RawQuery(Vec<(String, String)>);

impl RawQuery {
    pub fn parse(query: &str) -> Answer<Self> {
        if query.contains("%00") || percent_encoding::percent_decode_str(query).decode_utf8().is_err() {
            return Err(Problem::invalid("the query must be UTF-8, without NUL characters"));
        }
        Ok(Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect()))
    }

    /// Takes every `PREFIX.NAME=value`.
    pub fn take<T: FromStr<Err: Display>>(&mut self, prefix: &str) -> Answer<Vec<(Label, T)>> {
        let taken = self.0.extract_if(.., |(key, _)| key.split_once('.').is_some_and(|(start, _)| start == prefix));
        let parse = |(key, value): (String, String)| {
            let value = value
                .parse()
                .map_err(|error| Problem::invalid(format!("parameter `{key}` cannot be `{value}`: {error}")))?;
            Ok((key[prefix.len() + 1..].parse().map_err(Problem::invalid)?, value))
        };
        taken.map(parse).collect()
    }

    /// Takes a parameter that may be given once.
    pub fn take_one(&mut self, name: &str) -> Answer<Option<String>> {
        let mut taken: Vec<_> = self.0.extract_if(.., |(key, _)| key == name).collect();
        match taken.len() {
            ..=1 => Ok(taken.pop().map(|(_, value)| value)),
            _ => Err(Problem::invalid(format!("parameter `{name}` may be given only once"))),
        }
    }

    pub fn rest<T: DeserializeOwned>(self) -> Answer<T> {
        let text = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish();
        serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(text.as_bytes())).map_err(|error| {
            let reason = error.inner().to_string().replace("fields", "parameters").replace("field", "parameter");
            let name = error
                .path()
                .iter()
                .next()
                .map(ToString::to_string)
                .filter(|_| !reason.starts_with("unknown parameter"));
            Problem::invalid(match name {
                Some(name)
                    if self.0.iter().filter(|(key, _)| *key == name).count() > 1 && reason.contains("unsupported") =>
                {
                    format!("parameter `{name}` may be given only once")
                }
                Some(name) => format!("parameter `{name}`: {reason}"),
                None => reason,
            })
        })
    }
}

impl FromRequestParts<App> for RawQuery {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Answer<Self> {
        Self::parse(parts.uri.query().unwrap_or_default())
    }
}

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        RawQuery::from_request_parts(parts, app).await?.rest().map(Self)
    }
}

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
        let model = self.get("model")?;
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

/// One page of a list.
#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page; null on the last.
    pub next: Option<String>,
    /// Present if the list is not what its parameters suggest.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub warnings: Vec<Warning>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items to give.
    #[param(minimum = 1, maximum = 10000)]
    pub limit: Option<u64>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

/// A checked request for a page. Queries fetch one item more than `limit`, to learn whether another page follows.
pub struct Window {
    pub limit: u64,
    pub cursor: Option<i64>,
}

impl Window {
    pub fn new(limit: Option<u64>, cursor: Option<String>, default: u64) -> Answer<Self> {
        let limit = Some(limit.unwrap_or(default)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
        let cursor = cursor.map(|text| text.parse::<u64>().map(|cursor| cursor.min(1 << 62) as i64)).transpose();
        Ok(Self {
            limit: limit.ok_or_else(|| Problem::invalid(format!("parameter `limit` must be from 1 to {MAX_LIMIT}")))?,
            cursor: cursor.map_err(|_| Problem::invalid("parameter `cursor` must be the `next` of an earlier page"))?,
        })
    }

    pub fn skip(&self) -> usize {
        self.cursor.unwrap_or(0) as usize
    }

    /// A page whose cursor is a key of its last item.
    pub fn keyed<T>(&self, mut items: Vec<T>, key: impl Fn(&T) -> i64) -> Page<T> {
        let more = items.len() as u64 > self.limit;
        items.truncate(self.limit as usize);
        Page { next: items.last().filter(|_| more).map(|last| key(last).to_string()), items, warnings: Vec::new() }
    }

    /// A page whose cursor is a count. The items start after those skipped.
    pub fn counted<T>(&self, items: impl IntoIterator<Item = T>) -> Page<T> {
        self.keyed(items.into_iter().take(self.limit as usize + 1).collect(), |_| {
            self.skip() as i64 + self.limit as i64
        })
    }
}
