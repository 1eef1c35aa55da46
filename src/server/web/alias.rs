//! An alias: its gate and its history, and the forms that move it and roll it back.
//!
//! A form says where the alias was and where its button leads, so nobody moves it on the strength of an old page.

use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde::Deserialize;

use super::form::Form;
use super::frame::Page;
use super::links::Links;
use super::parts::{alias_url, model_url, pager, sentence, table, time, url};
use crate::analysis::printable;
use crate::records::{AliasMove, AliasName, Cause, Gate, ModelName, Scope, Verdict, VersionRef, Warning};
use crate::registry::{AliasRequest, Error, NumberOrText, Previous, PromoteError};
use crate::server::api::extract::Route;
use crate::server::api::paging::Window;
use crate::server::api::query::Query;
use crate::server::api::{Answer, App, Problem};

const MOVES: u64 = 25;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Asked {
    /// Only where the path has none.
    alias: String,
    /// The one to ask the gate about.
    version: String,
    cursor: Option<String>,
}

/// Where a form leads in which the alias is typed.
pub async fn choose(route: Route, Query(asked): Query<Asked>) -> Answer<Redirect> {
    let alias: AliasName = asked.alias.trim().parse().map_err(Problem::invalid)?;
    Ok(Redirect::to(&url(&alias_url(&route.model()?, &alias), &[("version", &asked.version)])))
}

pub async fn alias(State(app): State<App>, route: Route, Query(asked): Query<Asked>) -> Answer<Response> {
    page(&app, &route, asked, None).await
}

#[derive(Deserialize)]
pub struct Decision {
    /// A rollback has none.
    version: Option<i64>,
    expect: Option<i64>,
    expect_to: Option<i64>,
    reason: Option<String>,
}

pub async fn decide(State(app): State<App>, route: Route, Form(decision): Form<Decision>) -> Answer<Response> {
    let model = route.model()?;
    let alias = route.alias()?;
    let cause = if decision.version.is_some() { Cause::Move } else { Cause::Rollback };
    let request = AliasRequest {
        version: decision.version.map(NumberOrText::Number),
        expect: Some(decision.expect),
        override_reason: decision.reason,
        ignore_metrics: cause == Cause::Rollback,
        expect_to: decision.expect_to,
        dry_run: false,
    };
    match app.registry.promote.move_alias(&model, &alias, request, cause, route.actor()).await {
        Ok(_) => Ok(Redirect::to(&alias_url(&model, &alias)).into_response()),
        Err(error) => {
            let version = decision.version.map(|number| number.to_string()).unwrap_or_default();
            page(&app, &route, Asked { version, ..Asked::default() }, Some(error.into())).await
        }
    }
}

/// A move that the page offers.
struct Offer {
    verdict: Verdict,
    cause: Cause,
    warning: Option<Warning>,
}

async fn offer_to_move(app: &App, model: &ModelName, alias: &AliasName, typed: &str) -> Answer<Offer> {
    let reference = typed.trim().trim_start_matches(&format!("{model}@"));
    let at = VersionRef::new(model, reference.parse().map_err(Problem::invalid)?);
    Ok(Offer { verdict: app.registry.promote.verdict(model, alias, &at).await?, cause: Cause::Move, warning: None })
}

/// Or else why there is none.
async fn offer_to_roll_back(app: &App, model: &ModelName, alias: &AliasName) -> Answer<Result<Offer, String>> {
    let Previous { version, warning } = match app.registry.promote.previous(model, alias).await {
        Err(Error::Promote(refusal @ PromoteError::NothingToRollBack { .. })) => return Ok(Err(refusal.to_string())),
        previous => previous?,
    };
    let verdict = app.registry.promote.verdict(model, alias, &version.at()).await?;
    Ok(Ok(Offer { verdict, cause: Cause::Rollback, warning }))
}

async fn page(app: &App, route: &Route, asked: Asked, mut refusal: Option<Problem>) -> Answer<Response> {
    let model = app.registry.models.model(&route.model()?).await?;
    let name = &model.name;
    let alias = route.alias()?;
    let current = model.aliases.get(alias.as_str()).copied();
    let gate = app.registry.promote.gates(name).await?.remove(&alias);
    let window = Window::new(None, asked.cursor, MOVES)?;
    let moves = app.registry.promote.history(name, &alias, window.before(), MOVES + 1).await?;
    let moves = window.keyed(moves, |entry| entry.id);
    let rollback = offer_to_roll_back(app, name, &alias).await?;
    let mut forward = None;
    if !asked.version.is_empty() {
        match offer_to_move(app, name, &alias, &asked.version).await {
            Ok(offer) => forward = Some(offer),
            Err(problem) => refusal = refusal.or(Some(problem)),
        }
    }
    let in_history = moves.items.iter().flat_map(|entry| [entry.from, entry.to]).chain([current]).flatten();
    let offered = forward.iter().chain(&rollback).map(|offer| offer.verdict.version.clone());
    let links =
        Links::new(app, &route.caller, &[], in_history.map(|number| name.at(number)).chain(offered).collect()).await?;
    let path = alias_url(name, &alias);
    let may_move = route.caller.require(Scope::Write).is_ok();
    let body = html! {
        div.heading {
            h1 { a href=(model_url(name)) { (name) } span.muted { " / " } (alias) }
            p #current { @match current {
                Some(number) => { "is at " (links.version(&name.at(number), format!("v{number}"))) }
                None => "is not set",
            } }
        }
        @if let Some(problem) = &refusal { p.warning role="alert" { (sentence(&problem.detail)) "." } }
        div.columns {
            section #move {
                h2 { "Move" }
                div.card.padded {
                    form.row action=(path) {
                        input name="version" value=(asked.version) placeholder="A number, an alias or latest" aria-label="Version" required;
                        button { "Check" }
                    }
                    @if let Some(offer) = &forward { (decision(&path, offer, &links, may_move)) }
                }
                h2 { "Gate" }
                div #gate .card.padded { (demands(name, &alias, gate.as_ref())) }
            }
            section #rollback {
                h2 { "Roll back" }
                div.card.padded { @match &rollback {
                    Ok(offer) => (decision(&path, offer, &links, may_move)),
                    Err(reason) => p.muted { (sentence(reason)) "." },
                } }
            }
        }
        @if !moves.items.is_empty() {
            section #history {
                h2 { "History" }
                (history(name, &moves.items, &links))
                (pager(window.cursor, moves.next.as_deref(), |cursor| url(&path, &[("cursor", cursor)]) + "#history"))
            }
        }
    };
    let page = Page::new(format!("{name}@{alias}"), body).seen_by(&route.caller);
    Ok(match refusal {
        Some(problem) => page.explaining(problem),
        None => page.into_response(),
    })
}

fn demands(model: &ModelName, alias: &AliasName, gate: Option<&Gate>) -> Markup {
    html! {
        @match gate {
            Some(gate) => ul { @for demand in gate.demands() { li { (sentence(&demand)) "." } } },
            None => p.muted { "It has none. An admin sets one with " code { "statehouse gate " (model) " " (alias) } "." },
        }
    }
}

/// The gate's verdict on a move, and the form that makes it.
fn decision(path: &str, offer: &Offer, links: &Links, may_move: bool) -> Markup {
    let Verdict { alias, version, current, gate, checks, .. } = &offer.verdict;
    let number = &version.reference;
    let is_rollback = offer.cause == Cause::Rollback;
    let is_refused = checks.iter().any(|check| !(is_rollback && check.is_of_a_metric()));
    let current_version = current.map(|number| version.model.at(number));
    let action = if is_rollback { format!("Roll back to v{number}") } else { format!("Move {alias} to v{number}") };
    html! {
        @if let Some(warning) = &offer.warning { p.warning { (sentence(&warning.message)) "." } }
        p.verdict {
            (links.version(version, format!("v{number}"))) " "
            @if current_version.as_ref() == Some(version) { "has this alias already." }
            @else if is_refused { span.alarm { "fails the gate." } }
            @else if !checks.is_empty() { "fails on its metrics, which do not stop a rollback." }
            @else if gate.is_some() { span.best { "passes the gate." } }
            @else { "has no gate to pass." }
            @if let Some(diff) = current_version.as_ref().and_then(|current| links.diff(current, version)) {
                " " a href=(diff) { "Compare with " (alias) }
            }
        }
        @if !checks.is_empty() { ul { @for check in checks { li { (sentence(&check.detail)) "." } } } }
        @if !may_move {
            p.muted { "Your token can only read. " a href=(url("/login", &[("next", path)])) { "Use another token" } " to move it." }
        } @else if current_version.as_ref() != Some(version) {
            form.row method="post" action=(path) {
                input type="hidden" name=(if is_rollback { "expect_to" } else { "version" }) value=(number);
                input type="hidden" name="expect" value=[current];
                @if is_refused { input name="reason" placeholder="Why, for the history" aria-label="Reason to override the gate" required; }
                button.primary { (action) @if is_refused { " anyway" } }
            }
        }
    }
}

fn history(model: &ModelName, moves: &[AliasMove], links: &Links) -> Markup {
    let version = |number: Option<i64>| match number {
        Some(number) => links.version(&model.at(number), format!("v{number}")),
        None => html! { span.muted { "none" } },
    };
    let rows = html! {
        @for entry in moves {
            tr {
                td.tight { (version(entry.from)) " → " (version(entry.to)) }
                td { (entry.cause.name()) }
                td { code { (printable(&entry.actor)) } }
                td.tight { (time(entry.at)) }
                td.wide.brief { @if let Some(reason) = &entry.override_reason { (printable(reason)) } }
            }
        }
    };
    table(&["Move", "Cause", "By", "When", "Past the gate because"], rows)
}
