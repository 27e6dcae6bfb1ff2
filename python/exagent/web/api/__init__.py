"""The JSON API. It has what the pages have, in the form of the command line's `--json`."""
