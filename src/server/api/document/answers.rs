//! The refusals and the response headers of each operation. The API's tests check every problem that they meet
//! against this.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use crate::codec::packet::{SIZE_HEADER, START_HEADER};

/// Statuses, each with its codes.
type Refusals = &'static [(u16, &'static str)];

const ANY_REQUEST: Refusals = &[(403, "foreign_host"), (500, "internal")];
const GUARDED: Refusals = &[
    (400, "invalid_request"),
    (401, "unauthenticated"),
    (403, "forbidden"),
    (503, "database_unavailable issuer_unavailable"),
];
const WRITES: Refusals = &[(403, "cross_origin"), (507, "storage_full")];
const WITH_A_BODY: Refusals = &[(400, "invalid_body"), (408, "stalled"), (413, "too_large")];
const READS_THE_STORE: Refusals = &[(404, "not_found"), (429, "busy"), (500, "damaged"), (503, "store_unavailable")];
const CHOOSES_WEIGHTS: Refusals = &[
    (400, "invalid_glob"),
    (409, "not_ready"),
    (410, "original_released"),
    (422, "no_match unknown_key no_tensors name_collision limit_exceeded"),
];
const PLANS_A_DOWNLOAD: Refusals =
    &[(422, "overflow unsupported_entry no_original several_files"), (507, "storage_full")];
const SENDS_BYTES: Refusals =
    &[(410, "original_released"), (412, "precondition_failed"), (416, "range_not_satisfiable")];
const TAKES_FILES: Refusals = &[
    (400, "empty_upload"),
    (409, "upload_offset unknown_chunk"),
    (422, "digest_mismatch limit_exceeded"),
    (503, "lease_lost"),
];
const READS_A_CHECKPOINT: Refusals = &[
    (409, "draft_changed"),
    (413, "too_large"),
    (
        422,
        "lfs_pointer not_a_checkpoint unsupported_format truncated corrupt checksum_mismatch missing_file unknown_file \
         ambiguous_checkpoint incomplete_weights mismatched_ranks no_weights original_needed",
    ),
];
const MAKES_A_VERSION: Refusals = &[
    (404, "model_not_found version_not_found"),
    (409, "cast_failed locked"),
    (422, "overflow gate_failed unknown_parent idempotency_key_reused"),
    (503, "no_worker chunk_lost lease_lost database_restored"),
];
const PLANS_A_DERIVATION: Refusals = &[(
    422,
    "already_quantized base_does_not_fit invalid_adapter invalid_config mismatch non_finite nothing_to_convert \
     several_components shape_does_not_fit source_gone unknown_architecture unknown_base unsupported_entry unsupported_option",
)];
const MOVES_AN_ALIAS: Refusals = &[(404, "version_not_found"), (409, "alias_conflict not_ready"), (422, "gate_failed")];
const SPEAKS_TUS: Refusals = &[(412, "tus_version"), (413, "too_large")];

/// Those that follow from what an operation does.
fn own_refusals(operation: &str) -> Vec<Refusals> {
    match operation {
        "publish" | "publish_named" | "publish_draft" => {
            vec![TAKES_FILES, READS_A_CHECKPOINT, CHOOSES_WEIGHTS, MAKES_A_VERSION, READS_THE_STORE]
        }
        "derive" => vec![MAKES_A_VERSION, READS_THE_STORE, CHOOSES_WEIGHTS, PLANS_A_DERIVATION],
        "put_draft_file" => vec![TAKES_FILES, READS_THE_STORE],
        "download" | "pull_weights" => vec![CHOOSES_WEIGHTS, PLANS_A_DOWNLOAD, SENDS_BYTES, READS_THE_STORE],
        "download_sha256" | "create_link" | "convert" => vec![CHOOSES_WEIGHTS, PLANS_A_DOWNLOAD, READS_THE_STORE],
        "download_file" | "pull_file" => vec![SENDS_BYTES, READS_THE_STORE],
        "list_tensors" | "reading" => vec![CHOOSES_WEIGHTS, READS_THE_STORE],
        "diff" => vec![CHOOSES_WEIGHTS, READS_THE_STORE, &[(404, "model_not_found version_not_found")]],
        "find_versions" => vec![&[(404, "model_not_found version_not_found")]],
        "version_summary" | "fsck" | "missing_chunks" => vec![READS_THE_STORE],
        "import_metrics" => vec![&[
            (409, "locked"),
            (415, "unsupported_media_type"),
            (422, "invalid_metrics idempotency_key_reused"),
            (429, "busy"),
        ]],
        "patch_version" => vec![&[(409, "locked")]],
        "delete_version" | "delete_model" => vec![&[(409, "aliased job_active locked"), (503, "store_unavailable")]],
        "restore_version" => vec![&[(404, "not_restorable"), (409, "database_behind"), (503, "store_unavailable")]],
        "get_alias" => vec![&[(404, "version_not_found")]],
        "move_alias" => vec![MOVES_AN_ALIAS, READS_THE_STORE],
        "roll_back_alias" => vec![MOVES_AN_ALIAS, READS_THE_STORE, &[(409, "nothing_to_roll_back")]],
        "gate_verdict" => vec![READS_THE_STORE, &[(404, "version_not_found"), (409, "not_ready")]],
        "cancel_job" => vec![&[(409, "job_ended")]],
        "create_upload" | "upload_offset" | "delete_upload" => vec![SPEAKS_TUS],
        "append_upload" => {
            vec![
                SPEAKS_TUS,
                READS_THE_STORE,
                &[(409, "upload_offset"), (415, "unsupported_media_type"), (503, "lease_lost")],
            ]
        }
        "collect" => vec![READS_THE_STORE, &[(409, "database_behind"), (503, "lease_lost")]],
        "readyz" => vec![&[(503, "not_ready database_unavailable store_unavailable")]],
        _ => Vec::new(),
    }
}

/// The codes of each status with which an operation can refuse.
fn refusals(method: &str, path: &str, name: &str, operation: &Value) -> BTreeMap<u16, BTreeSet<&'static str>> {
    let names = |parameters: &[&str]| parameters.iter().any(|parameter| path.contains(parameter));
    let shared: [(bool, Refusals); 7] = [
        (true, ANY_REQUEST),
        (operation.get("security").is_none(), GUARDED),
        (!matches!(method, "get" | "head" | "options"), WRITES),
        (operation.get("requestBody").is_some() || name == "create_link", WITH_A_BODY),
        (names(&["{model}"]), &[(404, "model_not_found")]),
        (names(&["{ref}"]), &[(404, "version_not_found")]),
        (names(&["{alias}", "{key}", "{id}"]), &[(404, "not_found")]),
    ];
    let groups = shared.into_iter().filter_map(|(applies, group)| applies.then_some(group)).chain(own_refusals(name));
    let mut refusals = BTreeMap::<u16, BTreeSet<&str>>::new();
    for (status, codes) in groups.flatten() {
        refusals.entry(*status).or_default().extend(codes.split_whitespace());
    }
    refusals
}

fn headers(operation: &str, status: &str) -> Vec<(&'static str, &'static str)> {
    let validators = [
        ("ETag", "Strong; it covers the format, the names and the values."),
        ("Cache-Control", "`private, no-cache`, since an alias may move."),
        ("Accept-Ranges", "`bytes`."),
    ];
    let file =
        [("Content-Length", "The exact size."), ("Content-Disposition", "A name that is unique to the content.")];
    let range = [("Content-Range", "The range, and the whole size.")];
    let progress = [
        ("Upload-Offset", "The next byte to send."),
        ("Upload-Length", "The whole size."),
        ("Upload-Expires", "When it is dropped, unless more is sent."),
        ("Cache-Control", "`no-store`."),
    ];
    match (operation, status) {
        (_, "401") => vec![("WWW-Authenticate", "`Bearer`.")],
        (_, "429" | "503") => vec![("Retry-After", "Seconds to wait before trying again.")],
        (_, "416") => range.into(),
        ("publish" | "publish_named" | "publish_draft" | "derive", "200" | "201" | "202") => vec![
            ("Location", "The version or, with a 202, its job. A dry run has none."),
            ("Server-Timing", "The time of each stage."),
        ],
        ("convert", "202") => vec![("Location", "The job.")],
        ("download" | "download_file", "200") => [&validators[..], &file].concat(),
        ("download" | "download_file", "206") => [&validators[..], &file, &range].concat(),
        ("download" | "download_file", "304") => validators.into(),
        ("pull_weights" | "pull_file", "200") => vec![
            validators[0],
            (START_HEADER, "The byte of the file at which the packets start."),
            (SIZE_HEADER, "The file's whole size."),
        ],
        ("describe_uploads", "204") => {
            vec![("Tus-Extension", "The extensions that are served."), ("Tus-Max-Size", "The largest upload.")]
        }
        ("create_upload", "201") => [&progress[..], &[("Location", "The upload.")]].concat(),
        ("upload_offset", "200") => [&progress[..], &[("Upload-Metadata", "As it was given.")]].concat(),
        ("append_upload", "204") => progress.into(),
        _ => Vec::new(),
    }
}

/// Adds an operation's refusals to its responses, and to each response its headers.
pub fn describe(method: &str, path: &str, operation: &mut Value) {
    let name = operation["operationId"].as_str().unwrap_or_default().to_owned();
    for (status, codes) in refusals(method, path, &name, operation) {
        let listed = Vec::from_iter(codes.iter().map(|code| format!("`{code}`"))).join(", ");
        let content = json!({"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
        operation["responses"][status.to_string()] =
            json!({"description": listed, "x-codes": codes, "content": content});
    }
    for (status, response) in operation["responses"].as_object_mut().into_iter().flatten() {
        let header =
            |(name, text): (&str, &str)| (name.into(), json!({"description": text, "schema": {"type": "string"}}));
        let mut all: Map<String, Value> = headers(&name, status).into_iter().map(header).collect();
        all.insert("X-Request-Id".into(), json!({"$ref": "#/components/headers/RequestId"}));
        if path.starts_with("/v1/uploads") {
            all.extend([header(("Tus-Resumable", "`1.0.0`.")), header(("Tus-Version", "`1.0.0`."))]);
        }
        response["headers"] = all.into();
    }
}
