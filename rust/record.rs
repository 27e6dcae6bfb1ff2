//! A record is a chain of commits. This module frames them and decides which may follow which.
//! `docs/journal.md` gives the layout.

use crate::{cbor, room};
use sha2::{Digest, Sha256};

/// The format that is written. Every earlier one is read too, and has the same framing.
pub const FORMAT: u8 = 2;
pub const MAX_BODY: usize = 128 << 20;
const MAGIC: &[u8; 3] = b"exj";

pub type Lifetime = [u8; 12];
pub type Hash = [u8; 32];

#[derive(Debug, PartialEq)]
pub enum Refusal {
    Corrupt(&'static str),
    Newer(u8),
    /// The record was pruned, or is another one under the same id.
    Lifetime,
    /// The operation was already committed with other bytes.
    Receipt,
    Revision,
    Fence,
    Full,
}

/// In what capacity a commit is appended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Holds the current fence.
    Owner,
    /// Raises the fence by one.
    Claim,
    /// Needs no fence: an operator, or an attempt with a late outcome.
    Guest,
}

impl TryFrom<u8> for Role {
    type Error = Refusal;

    fn try_from(byte: u8) -> Result<Self, Refusal> {
        let role = [Role::Owner, Role::Claim, Role::Guest].get(usize::from(byte));
        role.copied().ok_or(Refusal::Corrupt("its role is unknown"))
    }
}

/// Who appends a commit. With the revision, `nonce` is the operation's id.
#[derive(Clone, Copy)]
pub struct Writer {
    pub role: Role,
    pub fence: u32,
    pub nonce: [u8; 8],
}

/// The end of a chain: all that is needed to check the next commit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tip {
    pub lifetime: Lifetime,
    pub revision: u32,
    pub fence: u32,
    pub size: u64,
    pub chain: Hash,
}

/// A commit whose framing is sound. Its place in a chain is not yet checked.
pub struct Commit<'a> {
    writer: Writer,
    lifetime: Lifetime,
    revision: u32,
    pub body: &'a [u8],
    covered: &'a [u8],
    chain: Hash,
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Refusal> {
    let (first, rest) = bytes
        .split_first_chunk()
        .ok_or(Refusal::Corrupt("it is cut short"))?;
    *bytes = rest;
    Ok(*first)
}

fn link(previous: &Hash, covered: &[u8]) -> Hash {
    let hasher = Sha256::new().chain_update(previous);
    hasher.chain_update(covered).finalize().into()
}

impl<'a> Commit<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let mut rest = bytes;
        if take(&mut rest)? != *MAGIC {
            return Err(Refusal::Corrupt("it is not an exagent commit"));
        }
        match take(&mut rest)? {
            [1..=FORMAT] => {}
            [0] => return Err(Refusal::Corrupt("its format is 0")),
            [newer] => return Err(Refusal::Newer(newer)),
        }
        let role = Role::try_from(u8::from_be_bytes(take(&mut rest)?))?;
        let lifetime = take(&mut rest)?;
        let revision = u32::from_be_bytes(take(&mut rest)?);
        let fence = u32::from_be_bytes(take(&mut rest)?);
        let nonce = take(&mut rest)?;
        let length = u32::from_be_bytes(take(&mut rest)?) as usize;
        let (body, chain) = rest
            .split_last_chunk()
            .filter(|(body, _)| body.len() == length && length <= MAX_BODY)
            .ok_or(Refusal::Corrupt("its length is wrong"))?;
        cbor::check_body(body).map_err(Refusal::Corrupt)?;
        Ok(Commit {
            writer: Writer { role, fence, nonce },
            lifetime,
            revision,
            body,
            covered: &bytes[..bytes.len() - chain.len()],
            chain: *chain,
        })
    }
}

impl Tip {
    /// The tip of a record that has no commit yet.
    pub fn origin(lifetime: Lifetime) -> Self {
        Tip {
            lifetime,
            revision: 0,
            fence: 0,
            size: 0,
            chain: [0; 32],
        }
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self, Refusal> {
        let tip = Tip {
            lifetime: take(&mut bytes)?,
            revision: u32::from_be_bytes(take(&mut bytes)?),
            fence: u32::from_be_bytes(take(&mut bytes)?),
            size: u64::from_be_bytes(take(&mut bytes)?),
            chain: take(&mut bytes)?,
        };
        match bytes {
            [] => Ok(tip),
            _ => Err(Refusal::Corrupt("its head has trailing bytes")),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [
            &self.lifetime[..],
            &self.revision.to_be_bytes(),
            &self.fence.to_be_bytes(),
            &self.size.to_be_bytes(),
            &self.chain,
        ]
        .concat()
    }

    /// Frames `body` as the next commit, if it leaves `reserved` bytes free under `limit`.
    pub fn seal(
        &self,
        writer: Writer,
        body: &[u8],
        limit: u64,
        reserved: u64,
    ) -> Result<(Vec<u8>, Tip), Refusal> {
        let revision = self.revision.checked_add(1).ok_or(Refusal::Full)?;
        let mut bytes = [
            &MAGIC[..],
            &[FORMAT, writer.role as u8],
            &self.lifetime,
            &revision.to_be_bytes(),
            &writer.fence.to_be_bytes(),
            &writer.nonce,
            &(body.len() as u32).to_be_bytes(),
            body,
        ]
        .concat();
        let chain = link(&self.chain, &bytes);
        bytes.extend_from_slice(&chain);
        if body.len() > MAX_BODY || !room::fits(limit, self.size, reserved, bytes.len() as u64) {
            return Err(Refusal::Full);
        }
        let tip = self.after(writer.fence, bytes.len(), chain);
        Ok((bytes, tip))
    }

    /// The tip after `commit`, if it may come next.
    pub fn follow(&self, commit: &Commit) -> Result<Tip, Refusal> {
        let Writer { role, fence, .. } = commit.writer;
        if commit.lifetime != self.lifetime {
            return Err(Refusal::Lifetime);
        }
        // Before the revision, so that a deposed owner learns it and does not try again.
        if role == Role::Owner && fence != self.fence {
            return Err(Refusal::Fence);
        }
        if self.revision.checked_add(1) != Some(commit.revision) {
            return Err(Refusal::Revision);
        }
        if self.fence.checked_add((role == Role::Claim).into()) != Some(fence) {
            return Err(Refusal::Fence);
        }
        if link(&self.chain, commit.covered) != commit.chain {
            return Err(Refusal::Corrupt("its hash does not match"));
        }
        Ok(self.after(fence, commit.covered.len() + 32, commit.chain))
    }

    fn after(&self, fence: u32, length: usize, chain: Hash) -> Tip {
        Tip {
            lifetime: self.lifetime,
            revision: self.revision + 1,
            fence,
            size: self.size.saturating_add(length as u64),
            chain,
        }
    }
}

/// The compare-and-swap. `stored` is the commit that already has this revision, if there is one.
/// Gives the new tip, or `None` for a replay, which changes nothing.
pub fn admit(
    tip: Option<Tip>,
    bytes: &[u8],
    stored: Option<&[u8]>,
) -> Result<Option<Tip>, Refusal> {
    let commit = Commit::parse(bytes)?;
    if let Some(stored) = stored {
        if stored == bytes {
            return Ok(None);
        }
        let receipt = Commit::parse(stored)?;
        if (receipt.lifetime, receipt.writer.nonce) == (commit.lifetime, commit.writer.nonce) {
            return Err(Refusal::Receipt);
        }
    }
    match tip {
        Some(tip) => tip.follow(&commit).map(Some),
        None if commit.revision == 1 => Tip::origin(commit.lifetime).follow(&commit).map(Some),
        None => Err(Refusal::Lifetime),
    }
}

/// Its index, and what is wrong with it.
pub type BadCommit = (usize, Refusal);

/// Checks stored commits in bulk. Gives their bodies, or the first bad one.
pub fn verify<'a>(mut tip: Tip, commits: &[&'a [u8]]) -> Result<(Tip, Vec<&'a [u8]>), BadCommit> {
    let mut bodies = Vec::with_capacity(commits.len());
    for (index, bytes) in commits.iter().enumerate() {
        let commit = Commit::parse(bytes).map_err(|why| (index, why))?;
        tip = tip.follow(&commit).map_err(|why| (index, why))?;
        bodies.push(commit.body);
    }
    Ok((tip, bodies))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seal(tip: Tip, role: Role, fence: u32, nonce: u8, event: u8) -> (Vec<u8>, Tip) {
        let nonce = [nonce; 8];
        let writer = Writer { role, fence, nonce };
        tip.seal(writer, &[0x81, event], u64::MAX, 0).unwrap()
    }

    fn first() -> (Vec<u8>, Tip) {
        seal(Tip::origin([7; 12]), Role::Claim, 1, 1, 0)
    }

    #[test]
    fn admitting_gives_the_tip_that_sealing_promised() {
        let (commit, tip) = first();
        assert_eq!(admit(None, &commit, None), Ok(Some(tip)));
        assert_eq!(Tip::from_bytes(&tip.to_bytes()), Ok(tip));
    }

    #[test]
    fn the_receipt_is_checked_before_the_fence() {
        let (_, one) = first();
        let (commit, two) = seal(one, Role::Owner, 1, 1, 0);
        let (_, taken) = seal(two, Role::Claim, 2, 2, 0);
        assert_eq!(admit(Some(taken), &commit, Some(&commit)), Ok(None));
        let (other, _) = seal(one, Role::Owner, 1, 1, 1);
        let refusal = admit(Some(taken), &other, Some(&commit));
        assert_eq!(refusal, Err(Refusal::Receipt));
    }

    #[test]
    fn a_deposed_owner_is_refused_even_at_the_right_revision() {
        let (_, taken) = seal(first().1, Role::Claim, 2, 2, 0);
        let (commit, _) = seal(taken, Role::Owner, 1, 1, 0);
        assert_eq!(admit(Some(taken), &commit, None), Err(Refusal::Fence));
    }

    #[test]
    fn of_two_writers_at_one_revision_the_second_loses() {
        let (winner, tip) = seal(first().1, Role::Guest, 1, 2, 0);
        let (loser, _) = seal(first().1, Role::Owner, 1, 1, 0);
        let refusal = admit(Some(tip), &loser, Some(&winner));
        assert_eq!(refusal, Err(Refusal::Revision));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        let (commit, tip) = first();
        let origin = Tip::origin(tip.lifetime);
        assert!(verify(origin, &[&commit]).is_ok());
        for bit in 0..commit.len() * 8 {
            let mut damaged = commit.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(verify(origin, &[&damaged]).is_err());
            assert!(verify(origin, &[&commit[..bit / 8]]).is_err());
        }
    }

    #[test]
    fn a_commit_may_not_take_reserved_bytes() {
        let (commit, tip) = first();
        let writer = Commit::parse(&commit).unwrap().writer;
        let exact = 2 * tip.size + 10;
        assert!(tip.seal(writer, &[0x81, 0], exact, 10).is_ok());
        assert_eq!(tip.seal(writer, &[0x81, 0], exact, 11), Err(Refusal::Full));
    }
}
