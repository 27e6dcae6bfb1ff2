"""What the core is told of an agent's model: its prices, its caps and the size of its preamble."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from exagent.core import (
    ModelPolicy,
)
from exagent.core.rules.tokens import token_bound
from exagent.models import Model
from exagent.models.extras import TOKENS_PER_USE
from exagent.models.model import account_of
from exagent.models.prices import OWN_PRICE
from exagent.values.errors import UnknownPrice
from exagent.values.messages import ModelRequest
from exagent.values.normalise import normalise
from exagent.values.text import clip


def model_policy(model: Model, request: ModelRequest) -> ModelPolicy:
    preamble: list[object] = [[spec.name, spec.description, spec.schema] for spec in request.tools]
    # Settings can be input too, such as a `response_format`.
    preamble += filter(None, [request.output_schema, request.settings and repr(request.settings)])
    tokens = sum(map(token_bound, [request.instructions, *normalise(preamble)]))
    return _under_settings(model, request.settings, model.overhead_tokens + tokens, changed={})


def _under_settings(
    model: Model, own: Mapping[str, Any], preamble_tokens: int, changed: Mapping[str, Any]
) -> ModelPolicy:
    """Return the model's policy under the agent's `own` settings, with a hook's changes applied.

    A value of None in `changed` removes that setting.
    """
    settings = {key: value for key, value in {**own, **changed}.items() if value is not None}
    extras, rates, why_unpriced = model.extras(settings), None, OWN_PRICE
    try:
        rates = model.price.rates_for(extras) if model.price else None
    except UnknownPrice as error:
        why_unpriced = str(error)
    return ModelPolicy(
        name=clip(model.name, 128),
        effect=model.effect,
        retries=model.retries,
        rates=rates,
        why_unpriced=why_unpriced,
        account=account_of(model),
        max_tokens=model.output_cap(settings),
        default_cap=model.default_cap(settings),
        preamble_tokens=preamble_tokens,
        passes=extras.passes,
        added_tokens=extras.uses * TOKENS_PER_USE,
        with_settings=partial(_under_settings, model, own, preamble_tokens),
    )
