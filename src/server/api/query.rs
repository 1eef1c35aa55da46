//! Parses queries strictly: an unknown parameter is refused by name.

use std::fmt::Display;
use std::str::FromStr;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::{Answer, App, Problem};
use crate::manifest::Download;
use crate::records::Label;

pub struct Query<T>(pub T);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// For routes that take no parameters.
pub type NoQuery = Query<Nothing>;

/// A query, from which parameters are taken in groups, so that routes and commands can share a group.
pub struct RawQuery {
    pairs: Vec<(String, String)>,
    /// The names in the groups that have been taken.
    known: Vec<String>,
}

fn declared<T: IntoParams>() -> impl Iterator<Item = String> {
    T::into_params(|| None).into_iter().map(|parameter| parameter.name)
}

impl RawQuery {
    pub fn parse(query: &str) -> Answer<Self> {
        if query.contains("%00") || percent_encoding::percent_decode_str(query).decode_utf8().is_err() {
            return Err(Problem::invalid("the query must be UTF-8, without NUL characters"));
        }
        Ok(Self { pairs: form_urlencoded::parse(query.as_bytes()).into_owned().collect(), known: Vec::new() })
    }

    /// Takes every `PREFIX.NAME=value`.
    pub fn take<T: FromStr<Err: Display>>(&mut self, prefix: &str) -> Answer<Vec<(Label, T)>> {
        let taken = self.pairs.extract_if(.., |(key, _)| key.split_once('.').is_some_and(|(start, _)| start == prefix));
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
        let mut taken: Vec<_> = self.pairs.extract_if(.., |(key, _)| key == name).collect();
        match taken.len() {
            ..=1 => Ok(taken.pop().map(|(_, value)| value)),
            _ => Err(Problem::invalid(format!("parameter `{name}` may be given only once"))),
        }
    }

    /// Takes the parameters that `T` declares.
    pub fn group<T: DeserializeOwned + IntoParams>(&mut self) -> Answer<T> {
        let names: Vec<String> = declared::<T>().collect();
        let pairs = self.pairs.extract_if(.., |(key, _)| names.contains(key)).collect();
        self.known.extend(names);
        Self { pairs, known: Vec::new() }.rest()
    }

    /// Takes a group, and refuses whatever would then be left.
    pub fn last_group<T: DeserializeOwned + IntoParams>(mut self) -> Answer<T> {
        self.known.extend(declared::<T>());
        if let Some((key, _)) = self.pairs.iter().find(|(key, _)| !self.known.contains(key)) {
            let known = self.known.join("`, `");
            return Err(Problem::invalid(format!("unknown parameter `{key}`, expected one of `{known}`")));
        }
        self.rest()
    }

    pub fn download(mut self) -> Answer<Download> {
        Ok(Download { casting: self.group()?, names: self.group()?, ..self.last_group()? })
    }

    pub fn rest<T: DeserializeOwned>(self) -> Answer<T> {
        let text = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.pairs).finish();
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
                    if self.pairs.iter().filter(|(key, _)| *key == name).count() > 1
                        && reason.contains("unsupported") =>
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

impl FromRequestParts<App> for Download {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        RawQuery::from_request_parts(parts, app).await?.download()
    }
}
