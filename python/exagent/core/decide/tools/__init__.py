"""Tool calls: validation, approval, dispatch and reconciliation."""
