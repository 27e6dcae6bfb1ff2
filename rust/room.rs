//! Byte reservation: what is stored, plus what is promised, stays within the limit.

/// Whether `wanted` more bytes fit beside those `stored` and those `reserved`.
pub fn fits(limit: u64, stored: u64, reserved: u64, wanted: u64) -> bool {
    stored
        .checked_add(reserved)
        .and_then(|taken| taken.checked_add(wanted))
        .is_some_and(|total| total <= limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_itself_fits_and_one_more_does_not() {
        assert!(fits(10, 3, 3, 4));
        assert!(!fits(10, 3, 3, 5));
    }

    #[test]
    fn a_sum_that_overflows_does_not_fit() {
        assert!(!fits(u64::MAX, u64::MAX, 1, 0));
    }
}
