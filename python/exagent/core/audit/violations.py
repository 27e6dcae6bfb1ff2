"""How the audit says what it has found."""

from exagent.values.errors import InvariantViolated


def require(holds: object, invariant: str, otherwise: str) -> None:
    if not holds:
        raise InvariantViolated(f"{invariant}: {otherwise}")
