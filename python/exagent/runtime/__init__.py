"""Drives runs: `execute`, the owner, leases, the operator's calls and the worker."""
