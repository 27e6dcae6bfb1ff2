"""The data of the core: state, events, observations, work and policy. It makes no decisions."""
