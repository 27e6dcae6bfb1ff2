//! No input may panic the validator, a body that it passes must be CBOR to a second reader, and no
//! commit may pass once a byte of it has changed.

#![no_main]

use exagent::cbor::check_body;
use exagent::record::{Role, Tip, Writer, admit, verify};

#[derive(arbitrary::Arbitrary, Debug)]
struct Case<'a> {
    role: u8,
    fence: u32,
    place: usize,
    mask: u8,
    bytes: &'a [u8],
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let origin = Tip::origin([7; 12]);
    let _ = admit(Tip::from_bytes(case.bytes).ok(), case.bytes, None);
    let _ = verify(origin, &[case.bytes]);

    let is_sound = check_body(case.bytes).is_ok();
    if is_sound {
        let mut rest = case.bytes;
        let _: ciborium::Value = ciborium::from_reader(&mut rest).unwrap();
        assert!(rest.is_empty());
    }

    let (role, fence) = (Role::try_from(case.role % 3).unwrap(), case.fence);
    let nonce = [0; 8];
    let writer = Writer { role, fence, nonce };
    let (commit, tip) = origin.seal(writer, case.bytes, u64::MAX, 0).unwrap();
    let may_follow = is_sound && fence == u32::from(role == Role::Claim);
    assert_eq!(
        admit(None, &commit, None).ok(),
        may_follow.then_some(Some(tip))
    );

    let mut damaged = commit.clone();
    damaged[case.place % commit.len()] ^= case.mask.max(1);
    assert!(verify(origin, &[&damaged]).is_err());
    assert!(admit(Some(tip), &damaged, Some(&commit)).is_err());
});
