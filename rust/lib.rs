//! The four jobs that exagent does in Rust: canonical JSON, digests, byte reservation and the
//! validation of journal records. Only the `python` module knows about Python.

pub mod cbor;
pub mod json;
pub mod record;
pub mod room;

#[cfg(feature = "python")]
pub mod python;

/// How deep arrays and objects may nest, in canonical JSON and in a commit.
pub const MAX_DEPTH: usize = 128;
