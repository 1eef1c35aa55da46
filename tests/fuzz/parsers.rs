//! The registry's parsers alone, so that the targets build without its server.
#![allow(dead_code, unused_imports)]

#[path = "../../src/analysis/metrics"]
pub mod analysis {
    mod csv_log;
    mod csv_table;
    mod json_log;
    mod layout;
    pub mod log;
    mod mixed_runs;
}
#[path = "../../src/codec/mod.rs"]
mod codec;
#[path = "../../src/cpu/mod.rs"]
mod cpu;
#[path = "../../src/formats/mod.rs"]
mod formats;
#[path = "../../src/fuzz.rs"]
pub mod fuzz;
#[path = "../../src/normalize/mod.rs"]
mod normalize;
#[path = "../../src/records/mod.rs"]
mod records;
#[path = "../../src/tensor/mod.rs"]
mod tensor;
