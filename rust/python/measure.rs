//! What a value will take in a commit, found without encoding it.

use super::canonical::{deeper, exactly};
use crate::cbor::head_size;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

/// An event, or one of its parts, is stored as an array of its name and its fields. This bounds
/// the array's head and the name.
const NAME: u64 = 12;

/// Exact for JSON values, and an upper bound for events.
pub fn size(value: &Bound<PyAny>, depth: usize) -> PyResult<u64> {
    Ok(if let Some(integer) = exactly::<PyInt>(value) {
        integer_size(integer)?
    } else if let Some(text) = exactly::<PyString>(value) {
        let length = text.to_str()?.len() as u64;
        head_size(length) + length
    } else if value.is_none() || value.is_exact_instance_of::<PyBool>() {
        1
    } else if value.is_exact_instance_of::<PyFloat>() {
        9
    } else if let Some(dict) = exactly::<PyDict>(value) {
        let parts = dict.iter().flat_map(|(key, item)| [key, item]);
        head_size(dict.len() as u64) + total(parts, depth)?
    } else if let Some(list) = exactly::<PyList>(value) {
        head_size(list.len() as u64) + total(list.iter(), depth)?
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        head_size(tuple.len() as u64) + total(tuple.iter(), depth)?
    } else {
        object_size(value, deeper(depth)?)?
    })
}

/// The size of an attrs object, as `core/encoding/codec.py` stores it.
fn object_size(value: &Bound<PyAny>, depth: usize) -> PyResult<u64> {
    let py = value.py();
    let positional = value.getattr(intern!(py, "__match_args__"))?;
    let positional = positional.cast::<PyTuple>()?;
    let mut sum = NAME;
    for name in positional.iter_borrowed() {
        sum += size(&value.getattr(name.cast::<PyString>()?)?, depth)?;
    }
    // A keyword-only field was added later, and takes nothing unless it is set. So adding one
    // does not change how many bytes a stored run is counted to have used.
    let fields = value.getattr(intern!(py, "__attrs_attrs__"))?;
    let fields = fields.cast::<PyTuple>()?;
    if fields.len() > positional.len() {
        let (mut unseen, mut added) = (fields.len() - positional.len(), 0);
        // They tend to come last.
        for field in fields.iter_borrowed().rev() {
            if !field.getattr(intern!(py, "kw_only"))?.is_truthy()? {
                continue;
            }
            let name = field.getattr(intern!(py, "name"))?;
            let item = value.getattr(name.cast::<PyString>()?)?;
            if !item.is_none() {
                sum += size(&name, depth)? + size(&item, depth)?;
                added += 1;
            }
            unseen -= 1;
            if unseen == 0 {
                break;
            }
        }
        if added > 0 {
            sum += head_size(added);
        }
    }
    Ok(sum)
}

fn total<'py>(items: impl Iterator<Item = Bound<'py, PyAny>>, depth: usize) -> PyResult<u64> {
    let depth = deeper(depth)?;
    items.map(|item| size(&item, depth)).sum()
}

/// CBOR stores a negative integer as its complement, and one past 64 bits as tagged bytes.
fn integer_size(integer: &Bound<PyInt>) -> PyResult<u64> {
    if let Ok(small) = integer.extract::<i64>() {
        return Ok(head_size(small.max(!small) as u64));
    }
    let magnitude = match integer.lt(0)? {
        true => integer.bitnot()?,
        false => integer.clone().into_any(),
    };
    let bits: u64 = magnitude.call_method0("bit_length")?.extract()?;
    Ok(match bits.div_ceil(8) {
        ..=8 => 9,
        bytes => 1 + head_size(bytes) + bytes,
    })
}
