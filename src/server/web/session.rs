//! Signing in. The browser keeps a token in a cookie that scripts cannot read, and that the guard takes for reads alone.

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use serde::Deserialize;

use super::frame::Page;
use super::parts::sentence;
use crate::server::api::extract::Origin;
use crate::server::api::guard::{COOKIE, authenticate};
use crate::server::api::query::RawQuery;
use crate::server::api::{Answer, App, small_body};

const MAX_FORM: u64 = 16 << 10;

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
        }
    };
    Page::new("Sign in", body)
}

pub async fn ask(State(app): State<App>) -> Response {
    if app.admission.auth { form(None, None).into_response() } else { Redirect::to("/").into_response() }
}

#[derive(Deserialize)]
struct Credentials {
    token: String,
    next: Option<String>,
}

pub async fn login(State(app): State<App>, Origin(origin): Origin, body: Body) -> Answer<Response> {
    let body = small_body(body, &app, MAX_FORM).await?;
    let Credentials { token, next } = RawQuery::parse(&String::from_utf8_lossy(&body))?.rest()?;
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
