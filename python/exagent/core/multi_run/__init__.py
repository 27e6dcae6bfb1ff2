"""The two kinds of record that span several runs: conversations and sessions."""
