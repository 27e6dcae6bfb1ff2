//! The encoder, on real Python objects, must agree with a second implementation of RFC 8785.

#![no_main]

use exagent::{MAX_DEPTH, python::canonical::encode};
use pyo3::{IntoPyObjectExt, prelude::*, types::PyDict};
use serde_json::{Number, Value};
use std::collections::BTreeMap;

#[derive(arbitrary::Arbitrary, Debug)]
enum Json {
    Null,
    Flag(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Json>),
    Dict(BTreeMap<String, Json>),
}

/// The second implementation rounds integers past 2^53, where ours is exact by design.
const TOO_MANY_BITS: u32 = 10;

fn in_python<'py>(json: &Json, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
    match json {
        Json::Null => py.None().into_bound_py_any(py),
        Json::Flag(flag) => flag.into_bound_py_any(py),
        Json::Integer(integer) => (integer >> TOO_MANY_BITS).into_bound_py_any(py),
        Json::Float(float) => float.into_bound_py_any(py),
        Json::Text(text) => text.into_bound_py_any(py),
        Json::List(items) => {
            let items: PyResult<Vec<_>> = items.iter().map(|item| in_python(item, py)).collect();
            items?.into_bound_py_any(py)
        }
        Json::Dict(entries) => {
            let dict = PyDict::new(py);
            for (key, item) in entries.iter().rev() {
                dict.set_item(key, in_python(item, py)?)?;
            }
            Ok(dict.into_any())
        }
    }
}

/// None if it must be refused.
fn in_serde(json: &Json, depth: usize) -> Option<Value> {
    let inner = |item| in_serde(item, depth + 1);
    match json {
        Json::Null => Some(Value::Null),
        Json::Flag(flag) => Some((*flag).into()),
        Json::Integer(integer) => Some((integer >> TOO_MANY_BITS).into()),
        Json::Float(float) => Number::from_f64(*float).map(Value::Number),
        Json::Text(text) => Some(text.as_str().into()),
        _ if depth == MAX_DEPTH => None,
        Json::List(items) => items.iter().map(inner).collect(),
        Json::Dict(entries) => entries
            .iter()
            .map(|(key, item)| Some((key, inner(item)?)))
            .collect(),
    }
}

libfuzzer_sys::fuzz_target!(|json: Json| {
    let expected =
        in_serde(&json, 0).map(|value| serde_json_canonicalizer::to_vec(&value).unwrap());
    let found = Python::attach(|py| encode(&in_python(&json, py).unwrap()).ok());
    assert_eq!(found, expected);
});
