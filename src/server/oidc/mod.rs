//! Accepts the ID tokens that CI platforms give their jobs, in place of a token of our own.
//!
//! Each is verified on every request. Only configured issuers are ever asked for keys, whatever a token says.

mod keys;
mod rules;
mod signatures;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation, dangerous};
use keys::Keys;
use rules::Rule;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::api::{Answer, Problem};
use crate::analysis::printable;
use crate::records::{Time, quoted};
use crate::registry::{AccessError, Subject};

/// How far an issuer's clock may be from ours.
const LEEWAY: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Claims {
    iss: String,
    sub: String,
    exp: f64,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Claims {
    /// A claim's values as text. A list has several.
    fn values(&self, name: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        match (name, self.others.get(name)) {
            ("iss", _) => vec![self.iss.clone()],
            ("sub", _) => vec![self.sub.clone()],
            (_, None | Some(Value::Null)) => Vec::new(),
            (_, Some(Value::Array(values))) => values.iter().map(text).collect(),
            (_, Some(value)) => vec![text(value)],
        }
    }
}

struct Issuer {
    keys: Keys,
    rules: Vec<Rule>,
}

/// The issuers that are trusted, by their `iss`.
pub struct Issuers(BTreeMap<String, Issuer>);

fn refusal(reason: impl std::fmt::Display) -> Problem {
    AccessError::Unauthenticated(format!("this ID token is refused: {reason}")).into()
}

impl Issuers {
    pub fn read(file: &Path) -> anyhow::Result<Self> {
        signatures::install();
        let mut issuers = BTreeMap::new();
        for rule in rules::read(file).with_context(|| format!("cannot use --oidc {}", file.display()))? {
            let issuer = match issuers.entry(rule.issuer.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Issuer { keys: Keys::new(&rule.issuer)?, rules: Vec::new() }),
            };
            issuer.rules.push(rule);
        }
        Ok(Self(issuers))
    }

    /// Whom a token stands for, with what the first rule that it matches allows.
    pub async fn verify(&self, token: &str) -> Answer<Subject> {
        let unverified = dangerous::insecure_decode::<Claims>(token)
            .map_err(|_| refusal("it is not a JWT with `iss`, `sub` and `exp`, whose algorithm is RS256 or ES256"))?;
        let algorithm = unverified.header.alg;
        if !matches!(algorithm, Algorithm::RS256 | Algorithm::ES256) {
            return Err(refusal(format_args!("its algorithm is {algorithm:?}, not RS256 or ES256")));
        }
        let iss = &unverified.claims.iss;
        let issuer = self.0.get(iss).ok_or_else(|| refusal(format_args!("its issuer `{iss}` is not trusted here")))?;
        let key = issuer.keys.find(unverified.header.kid.as_deref()).await?;
        let key = key.ok_or_else(|| refusal("its issuer has no key of that id"))?;

        let mut validation = Validation::new(algorithm);
        validation.leeway = LEEWAY.as_secs();
        validation.validate_nbf = true;
        validation.set_required_spec_claims(&["exp", "aud"]);
        validation.set_audience(&Vec::from_iter(issuer.rules.iter().map(|rule| &rule.audience)));
        let explain = |error: jsonwebtoken::errors::Error| match error.kind() {
            ErrorKind::ExpiredSignature => refusal("it has expired; ask for a new one"),
            ErrorKind::ImmatureSignature => refusal("it is not valid yet"),
            ErrorKind::InvalidSignature => refusal("its signature is wrong"),
            ErrorKind::InvalidAudience => {
                refusal(format_args!("no rule has its audience, {}", quoted(unverified.claims.values("aud"))))
            }
            _ => refusal(error),
        };
        let claims = jsonwebtoken::decode::<Claims>(token, &key, &validation).map_err(explain)?.claims;

        let unmatched = || AccessError::Forbidden(format!("no rule admits the claims of `{}`", claims.sub));
        let rule = issuer.rules.iter().find(|rule| rule.admits(&claims)).ok_or_else(unmatched)?;
        Ok(Subject {
            expires_at: Time(0) + Duration::from_secs(claims.exp as u64) + LEEWAY,
            issuer: claims.iss,
            name: printable(&claims.sub),
            scope: rule.scope,
            models: rule.models.clone().unwrap_or_default(),
        })
    }
}
