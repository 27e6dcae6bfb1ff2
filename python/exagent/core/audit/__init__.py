"""The invariants that can be read off a journal, checked apart from the code that upholds them.

The audit keeps its own books from the events. It reads the fields of a folded state, but calls no
rule, method or property of the core, so a mistake in one of those cannot pass its own check.
`docs/verification.md` says where the invariants about the outside world are checked.
"""
