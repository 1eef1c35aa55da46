//! Addresses that work without a token. One states what it allows, its end and its signer, so nothing is stored, and it
//! gives no more than the signer's token still could.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::App;
use super::problem::{Answer, Problem};
use crate::records::{ModelName, Time, TokenId};
use crate::registry::{AccessError, Error};

/// Each kind of `what` must have a field that the others lack.
#[derive(Serialize, Deserialize)]
pub struct Grant<T> {
    #[serde(flatten)]
    pub what: T,
    /// Milliseconds since 1970.
    pub until: i64,
    /// The id of the signer's token.
    pub by: TokenId,
}

pub fn invalid_link() -> Problem {
    Problem::new(403, "invalid_link", "this link was not signed here, or has been changed or cut short")
}

impl<T: Serialize + DeserializeOwned> Grant<T> {
    /// The signature, then the grant as JSON, without the empty fields of its parts.
    pub fn seal(&self, app: &App) -> String {
        let mut grant = json!(self);
        for part in
            grant.as_object_mut().into_iter().flat_map(|grant| grant.values_mut()).filter_map(Value::as_object_mut)
        {
            part.retain(|_, value| !value.is_null() && *value != json!([]));
        }
        let text = grant.to_string();
        URL_SAFE_NO_PAD.encode([app.registry.access.sign(text.as_bytes()).as_bytes(), text.as_bytes()].concat())
    }

    pub fn open(token: &str, app: &App) -> Answer<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(token).map_err(|_| invalid_link())?;
        let (signature, text) = bytes.split_first_chunk::<32>().ok_or_else(invalid_link)?;
        // A `blake3::Hash` compares in constant time.
        if app.registry.access.sign(text) != *signature {
            return Err(invalid_link());
        }
        let grant: Self = serde_json::from_slice(text).map_err(|_| invalid_link())?;
        if Time(grant.until) <= Time::now() {
            let detail = format!("this link expired at {}; ask for a new one", Time(grant.until));
            return Err(Problem::new(403, "link_expired", detail));
        }
        Ok(grant)
    }

    pub async fn check_signer(&self, app: &App, model: &ModelName) -> Answer<()> {
        // A link from an open server has no signer, and ends when the server starts to ask for tokens.
        if !app.admission.auth && self.by == TokenId(0) {
            return Ok(());
        }
        match app.registry.access.caller(self.by).await {
            Err(Error::Access(AccessError::Unauthenticated(_))) => {
                Err(Problem::new(403, "link_revoked", "the token behind this link is no longer good"))
            }
            signer => Ok(signer?.reach(model)?),
        }
    }
}
