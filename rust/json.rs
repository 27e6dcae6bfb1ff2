//! The scalars and the key order of RFC 8785, the JSON Canonicalization Scheme.

use std::cmp::Ordering;

/// NaN and the infinities have no JSON form.
#[derive(Debug, PartialEq)]
pub struct NotFinite;

pub fn write_integer(out: &mut Vec<u8>, value: i64) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub fn write_float(out: &mut Vec<u8>, value: f64) -> Result<(), NotFinite> {
    if !value.is_finite() {
        return Err(NotFinite);
    }
    out.extend_from_slice(ryu_js::Buffer::new().format_finite(value).as_bytes());
    Ok(())
}

pub fn write_string(out: &mut Vec<u8>, text: &str) {
    out.reserve(text.len() + 2);
    out.push(b'"');
    let (blocks, rest) = text.as_bytes().as_chunks::<64>();
    blocks.iter().for_each(|block| write_block(out, block));
    write_block(out, rest);
    out.push(b'"');
}

/// Keys sort by UTF-16 code unit, which differs from byte order above U+FFFF.
pub fn key_order(a: &str, b: &str) -> Ordering {
    match a.bytes().zip(b.bytes()).find(|(x, y)| x != y) {
        Some((x, y)) if x.min(y) >= 0xee => a.encode_utf16().cmp(b.encode_utf16()),
        Some((x, y)) => x.cmp(&y),
        None => a.len().cmp(&b.len()),
    }
}

/// Inlined, so that a block of a known size is tested and copied with a few vector instructions.
#[inline(always)]
fn write_block(out: &mut Vec<u8>, block: &[u8]) {
    // A fold has no early exit, so the compiler can test the whole block at once.
    if block.iter().fold(false, |any, &b| any | needs_escape(b)) {
        block.iter().for_each(|&byte| write_byte(out, byte));
    } else {
        out.extend_from_slice(block);
    }
}

fn needs_escape(byte: u8) -> bool {
    // Flipping this bit puts the quote, 0x22, just above the control characters.
    ((byte ^ 2) <= 0x20) | (byte == b'\\')
}

fn write_byte(out: &mut Vec<u8>, byte: u8) {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    match byte {
        b'"' | b'\\' => out.extend_from_slice(&[b'\\', byte]),
        0x08 => out.extend_from_slice(b"\\b"),
        b'\t' => out.extend_from_slice(b"\\t"),
        b'\n' => out.extend_from_slice(b"\\n"),
        0x0c => out.extend_from_slice(b"\\f"),
        b'\r' => out.extend_from_slice(b"\\r"),
        0..0x20 => {
            out.extend_from_slice(b"\\u00");
            out.extend_from_slice(&[HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
        _ => out.push(byte),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_escape_only_what_they_must() {
        let mut out = Vec::new();
        write_string(&mut out, "a\"\\\n\u{1}\u{7f}é/");
        assert_eq!(out, "\"a\\\"\\\\\\n\\u0001\u{7f}é/\"".as_bytes());
    }

    #[test]
    fn floats_are_written_as_in_ecmascript() {
        for (value, text) in [(1.0, "1"), (-0.0, "0"), (1e21, "1e+21"), (1e-7, "1e-7")] {
            let mut out = Vec::new();
            write_float(&mut out, value).unwrap();
            assert_eq!(out, text.as_bytes());
        }
        assert_eq!(write_float(&mut Vec::new(), f64::NAN), Err(NotFinite));
    }

    #[test]
    fn a_surrogate_pair_sorts_before_the_end_of_the_basic_plane() {
        assert_eq!(key_order("\u{1f600}", "\u{fb33}"), Ordering::Less);
    }
}
