//! Signing in. The browser keeps a token in a cookie that scripts cannot read, and that the guard takes for reads,
//! and for forms that come from our own pages.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use serde::Deserialize;

use super::form::Form;
use super::frame::Page;
use super::parts::sentence;
use crate::server::api::extract::Origin;
use crate::server::api::guard::{COOKIE, authenticate};
use crate::server::api::query::Query;
use crate::server::api::{Answer, App};

/// `next` is where to go afterwards.
pub fn form(next: Option<&str>, refusal: Option<&str>) -> Page {
    let body = html! {
        form.card.notice method="post" action="/login" {
            h1 { "Sign in" }
            p { "This registry needs a token. Its operator makes one with " code { "statehouse token create --scope read" } "." }
            @if let Some(refusal) = refusal { p.warning role="alert" { (sentence(refusal)) "." } }
            input type="hidden" name="next" value=[next];
            label for="token" { "Token" }
            p.row {
                input #token type="password" name="token" autocomplete="current-password" required autofocus;
                button.primary { "Sign in" }
            }
            p.muted { "This signs in to these pages. To write through the API's page, give the token to its Authorize button too." }
        }
    };
    Page::new("Sign in", body)
}

#[derive(Deserialize)]
pub struct Wanted {
    next: Option<String>,
}

pub async fn ask(State(app): State<App>, Query(Wanted { next }): Query<Wanted>) -> Response {
    if app.admission.auth { form(next.as_deref(), None).into_response() } else { Redirect::to("/").into_response() }
}

#[derive(Deserialize)]
pub struct Credentials {
    token: String,
    next: Option<String>,
}

pub async fn login(
    State(app): State<App>,
    Origin(origin): Origin,
    Form(credentials): Form<Credentials>,
) -> Answer<Response> {
    let Credentials { token, next } = credentials;
    let token = token.trim();
    let next = next.as_deref().filter(|next| is_local(next));
    match authenticate(&app, token).await {
        Err(refusal) if refusal.status == 401 => {
            let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
            Ok((StatusCode::UNAUTHORIZED, challenge, form(next, Some(&refusal.detail))).into_response())
        }
        Err(problem) => Err(problem),
        Ok(_) => Ok(set_cookie(token, if origin.starts_with("https:") { "; Secure" } else { "" }, next.unwrap_or("/"))),
    }
}

pub async fn logout() -> Response {
    set_cookie("", "; Max-Age=0", "/login")
}

/// `Lax`, so that a link from a pull request opens its page.
fn set_cookie(value: &str, attributes: &str, next: &str) -> Response {
    let cookie = format!("{COOKIE}={value}; Path=/; HttpOnly; SameSite=Lax{attributes}");
    ([(header::SET_COOKIE, cookie)], Redirect::to(next)).into_response()
}

/// Browsers take `//host` and `/\host` for other sites, and skip tabs and line breaks.
fn is_local(path: &str) -> bool {
    path.starts_with('/')
        && !path.starts_with("//")
        && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
}
