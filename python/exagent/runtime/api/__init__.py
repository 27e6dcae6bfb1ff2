"""The parts of `AsyncRuntime`'s methods: checking inputs, operators' calls and streams."""
