//! Walks Python objects into canonical JSON.

use crate::{MAX_DEPTH, json};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTypeInfo, prelude::*};
use smallvec::SmallVec;

pub fn encode(value: &Bound<PyAny>) -> PyResult<Vec<u8>> {
    let mut out = Vec::with_capacity(512);
    write(&mut out, value, 0)?;
    Ok(out)
}

fn write(out: &mut Vec<u8>, value: &Bound<PyAny>, depth: usize) -> PyResult<()> {
    if let Some(text) = exactly::<PyString>(value) {
        json::write_string(out, text.to_str()?);
    } else if let Some(integer) = exactly::<PyInt>(value) {
        match integer.extract() {
            Ok(small) => json::write_integer(out, small),
            Err(_) => out.extend_from_slice(integer.str()?.to_str()?.as_bytes()),
        }
    } else if let Some(float) = exactly::<PyFloat>(value) {
        json::write_float(out, float.value())
            .map_err(|_| PyValueError::new_err(format!("JSON has no number {float}")))?;
    } else if let Some(dict) = exactly::<PyDict>(value) {
        write_object(out, dict, deeper(depth)?)?;
    } else if let Some(list) = exactly::<PyList>(value) {
        write_array(out, list.iter(), deeper(depth)?)?;
    } else if value.is_none() {
        out.extend_from_slice(b"null");
    } else if let Some(flag) = exactly::<PyBool>(value) {
        out.extend_from_slice(if flag.is_true() { b"true" } else { b"false" });
    } else if let Some(tuple) = exactly::<PyTuple>(value) {
        write_array(out, tuple.iter(), deeper(depth)?)?;
    } else {
        let name = value.get_type().name()?;
        return Err(PyTypeError::new_err(format!("{name} is not a JSON type")));
    }
    Ok(())
}

/// A cast that fails builds an error, which costs more than asking first.
pub fn exactly<'a, 'py, T: PyTypeInfo>(value: &'a Bound<'py, PyAny>) -> Option<&'a Bound<'py, T>> {
    T::is_exact_type_of(value).then(|| value.cast_exact().ok())?
}

pub fn deeper(depth: usize) -> PyResult<usize> {
    if depth < MAX_DEPTH {
        return Ok(depth + 1);
    }
    let message = format!("the value nests deeper than {MAX_DEPTH} levels");
    Err(PyValueError::new_err(message))
}

fn write_array<'py>(
    out: &mut Vec<u8>,
    items: impl Iterator<Item = Bound<'py, PyAny>>,
    depth: usize,
) -> PyResult<()> {
    out.push(b'[');
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(out, &item, depth)?;
    }
    out.push(b']');
    Ok(())
}

fn write_object(out: &mut Vec<u8>, dict: &Bound<PyDict>, depth: usize) -> PyResult<()> {
    let mut entries = SmallVec::<[_; 8]>::new();
    for (key, value) in dict {
        let key = key.cast_into_exact::<PyString>().map_err(|error| {
            PyTypeError::new_err(format!("the key {:?} is not a str", error.into_inner()))
        })?;
        entries.push((PyBackedStr::try_from(key)?, value));
    }
    entries.sort_unstable_by(|a, b| json::key_order(&a.0, &b.0));
    out.push(b'{');
    for (index, (key, value)) in entries.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        json::write_string(out, key);
        out.push(b':');
        write(out, value, depth)?;
    }
    out.push(b'}');
    Ok(())
}
