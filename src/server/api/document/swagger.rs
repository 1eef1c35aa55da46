//! Swagger UI at `/docs`, with our own start-up script and style sheet in place of the stock ones.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use serde_json::Value;
use utoipa_swagger_ui::SwaggerUi;

use crate::server::api::App;

pub fn routes(document: Value) -> Router<App> {
    let file = |kind: &'static str, text: &'static str| get(move || async move { ([(CONTENT_TYPE, kind)], text) });
    Router::from(SwaggerUi::new("/docs").external_url_unchecked("/openapi.json", document))
        .route("/docs/swagger-initializer.js", file("text/javascript; charset=utf-8", include_str!("swagger.js")))
        .route("/docs/index.css", file("text/css; charset=utf-8", include_str!("swagger.css")))
}
