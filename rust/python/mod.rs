//! The Python binding. `python/exagent/_native/__init__.pyi` documents it.

pub mod canonical;
mod measure;

use crate::record::{self, Refusal, Role, Tip, Writer};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sha2::{Digest, Sha256};

pyo3::create_exception!(exagent._native, CommitRejected, PyException);

type ByteStrings<'py> = Vec<Bound<'py, PyBytes>>;

fn explain(refusal: &Refusal) -> (&'static str, String) {
    match refusal {
        Refusal::Corrupt(why) => ("corrupt", (*why).into()),
        Refusal::Newer(format) => ("newer", format!("it has format {format}")),
        Refusal::Lifetime => ("lifetime", "it belongs to another run".into()),
        Refusal::Receipt => ("receipt", "its operation id is already used".into()),
        Refusal::Revision => ("revision", "it is out of sequence".into()),
        Refusal::Fence => ("fence", "it has the wrong fence".into()),
        Refusal::Full => ("full", "it does not fit the byte budget".into()),
    }
}

impl From<Refusal> for PyErr {
    fn from(refusal: Refusal) -> Self {
        CommitRejected::new_err(explain(&refusal))
    }
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use super::CommitRejected;
    #[pymodule_export]
    const FORMAT: u8 = record::FORMAT;

    #[pyfunction(name = "canonical")]
    fn canonical_json(value: &Bound<PyAny>) -> PyResult<Vec<u8>> {
        canonical::encode(value)
    }

    #[pyfunction]
    fn digest(value: &Bound<PyAny>) -> PyResult<String> {
        Ok(hex::encode(Sha256::digest(canonical::encode(value)?)))
    }

    #[pyfunction(name = "measure")]
    fn stored_size(value: &Bound<PyAny>) -> PyResult<u64> {
        measure::size(value, 0)
    }

    #[pyfunction]
    fn fits(limit: u64, stored: u64, reserved: u64, wanted: u64) -> bool {
        crate::room::fits(limit, stored, reserved, wanted)
    }

    #[pyfunction]
    fn origin(lifetime: &str) -> PyResult<Vec<u8>> {
        let lifetime = hex::FromHex::from_hex(lifetime)
            .map_err(|_| Refusal::Corrupt("its head is missing or malformed"))?;
        Ok(Tip::origin(lifetime).to_bytes())
    }

    #[pyfunction]
    fn seal(
        tip: &[u8],
        writer: (u8, u32, u64),
        body: &[u8],
        limit: u64,
        reserved: u64,
    ) -> PyResult<(Vec<u8>, Vec<u8>)> {
        let writer = Writer {
            role: Role::try_from(writer.0)?,
            fence: writer.1,
            nonce: writer.2.to_be_bytes(),
        };
        let (commit, tip) = Tip::from_bytes(tip)?.seal(writer, body, limit, reserved)?;
        Ok((commit, tip.to_bytes()))
    }

    #[pyfunction]
    fn admit(
        tip: Option<&[u8]>,
        commit: &[u8],
        stored: Option<&[u8]>,
    ) -> PyResult<Option<(Vec<u8>, u32, u32)>> {
        let tip = record::admit(tip.map(Tip::from_bytes).transpose()?, commit, stored)?;
        Ok(tip.map(|tip| (tip.to_bytes(), tip.revision, tip.fence)))
    }

    #[pyfunction]
    fn verify<'py>(
        py: Python<'py>,
        tip: &[u8],
        commits: ByteStrings<'py>,
    ) -> PyResult<(Vec<u8>, ByteStrings<'py>)> {
        let start = Tip::from_bytes(tip)?;
        let commits: Vec<_> = commits.iter().map(|commit| commit.as_bytes()).collect();
        let (tip, bodies) = record::verify(start, &commits).map_err(|(index, refusal)| {
            let (code, why) = explain(&refusal);
            let revision = start.revision as usize + index + 1;
            CommitRejected::new_err((code, format!("commit {revision}: {why}")))
        })?;
        let bodies = bodies.iter().map(|body| PyBytes::new(py, body)).collect();
        Ok((tip.to_bytes(), bodies))
    }
}
