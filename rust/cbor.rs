//! The subset of CBOR that a commit's body may use: JSON's data model, with integers of any size.
//!
//! The check allocates nothing, and every step consumes a byte, so a claimed length costs nothing.

use crate::MAX_DEPTH;

const TEXT: u8 = 3;
const ARRAY: u8 = 4;
const MAX_INTEGER_BYTES: u64 = 1024;

type Checked<T> = Result<T, &'static str>;

/// Accepts one non-empty array of events with nothing after it.
pub fn check_body(body: &[u8]) -> Checked<()> {
    let mut reader = Reader(body);
    let (major, _, count) = reader.head()?;
    if major != ARRAY || count == 0 {
        return Err("its body is not a list of events");
    }
    (0..count).try_for_each(|_| reader.item(1))?;
    match reader.0 {
        [] => Ok(()),
        _ => Err("its body has trailing bytes"),
    }
}

/// The encoded size of an item's head, for an integer or a length.
pub fn head_size(argument: u64) -> u64 {
    match argument {
        0..24 => 1,
        24..0x100 => 2,
        0x100..0x1_0000 => 3,
        0x1_0000..0x1_0000_0000 => 5,
        _ => 9,
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: u64) -> Checked<&'a [u8]> {
        usize::try_from(count)
            .ok()
            .and_then(|count| self.0.split_off(..count))
            .ok_or("its body ends early")
    }

    /// The major type, the additional information and the argument.
    fn head(&mut self) -> Checked<(u8, u8, u64)> {
        let first = self.take(1)?[0];
        let info = first & 31;
        let argument = match info {
            0..24 => u64::from(info),
            24..28 => {
                let bytes = self.take(1 << (info - 24))?;
                bytes.iter().fold(0, |sum, &b| sum << 8 | u64::from(b))
            }
            _ => return Err("its body has an indefinite or reserved length"),
        };
        Ok((first >> 5, info, argument))
    }

    fn text(&mut self, length: u64) -> Checked<()> {
        match str::from_utf8(self.take(length)?) {
            Ok(_) => Ok(()),
            Err(_) => Err("its body has text that is not UTF-8"),
        }
    }

    fn item(&mut self, depth: usize) -> Checked<()> {
        match self.head()? {
            (0 | 1, ..) | (7, 20..=22, _) => Ok(()),
            (TEXT, _, length) => self.text(length),
            (ARRAY | 5, ..) if depth >= MAX_DEPTH => Err("its body nests too deeply"),
            (ARRAY, _, count) => (0..count).try_for_each(|_| self.item(depth + 1)),
            (5, _, count) => (0..count).try_for_each(|_| self.entry(depth + 1)),
            (6, _, 2 | 3) => match self.head()? {
                (2, _, length @ ..=MAX_INTEGER_BYTES) => self.take(length).map(drop),
                _ => Err("its body has a malformed big integer"),
            },
            (6, ..) => Err("its body has a foreign tag"),
            (7, 27, bits) if f64::from_bits(bits).is_finite() => Ok(()),
            _ => Err("its body has a value that JSON lacks"),
        }
    }

    fn entry(&mut self, depth: usize) -> Checked<()> {
        match self.head()? {
            (TEXT, _, length) => self.text(length)?,
            _ => return Err("its body has a key that is not text"),
        }
        self.item(depth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_values_and_big_integers_pass() {
        let body = b"\x84\xa1\x61k\xf6\x20\xc2\x41\x01\xfb\x3f\xf0\0\0\0\0\0\0";
        assert_eq!(check_body(body), Ok(()));
    }

    #[test]
    fn everything_else_is_refused_by_name() {
        let cases: [(&[u8], &str); 9] = [
            (b"\x80", "not a list"),
            (b"\x81\x00\x00", "trailing"),
            (b"\x81\x9b\xff\xff\xff\xff\xff\xff\xff\xff", "ends early"),
            (b"\x81\x9f\xff", "indefinite"),
            (b"\x81\x61\xff", "UTF-8"),
            (b"\x81\xd8\x1b\x00", "foreign tag"),
            (b"\x81\xa1\x00\x00", "key"),
            (b"\x81\x41\x00", "JSON lacks"),
            (b"\x81\xfb\x7f\xf8\0\0\0\0\0\0", "JSON lacks"),
        ];
        for (body, cause) in cases {
            assert!(check_body(body).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn depth_is_limited_exactly() {
        let nested = |depth| [vec![0x81; depth], vec![0]].concat();
        assert!(check_body(&nested(MAX_DEPTH)).is_ok());
        assert!(check_body(&nested(MAX_DEPTH + 1)).is_err());
    }
}
