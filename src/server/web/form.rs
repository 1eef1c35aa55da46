//! The body of a form that a page posts.

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;

use crate::server::api::query::RawQuery;
use crate::server::api::{Answer, App, Problem, small_body};

const MAX_FORM: u64 = 16 << 10;

pub struct Form<T>(pub T);

impl<T: DeserializeOwned> FromRequest<App> for Form<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &App) -> Answer<Self> {
        let body = small_body(request.into_body(), app, MAX_FORM).await?;
        RawQuery::parse(&String::from_utf8_lossy(&body))?.rest().map(Self)
    }
}
