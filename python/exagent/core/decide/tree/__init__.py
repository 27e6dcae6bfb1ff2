"""Child nodes, as flows, delegations and `ctx.run` open them."""
