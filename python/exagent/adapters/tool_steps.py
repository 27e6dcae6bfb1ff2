"""Ad hoc steps: calls of tools that belong to another framework, or of any function at hand."""

import copy
import math
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from contextvars import copy_context
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any, Literal, Unpack, cast, get_args

from attrs import frozen

from exagent._native import digest
from exagent.adapters.variables import adopt
from exagent.core import ToolPolicy
from exagent.core.types.policy import fingerprints, last_wait_ms
from exagent.definitions.approval import ApprovalRule, Findings
from exagent.definitions.context import Context, steps_of
from exagent.definitions.mending import fields_in, mend
from exagent.definitions.reach import reached_from
from exagent.definitions.schemas import SchemaCheck
from exagent.definitions.signatures import binder
from exagent.definitions.tool_options import Options, check_options, is_number, legal
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.tools import over
from exagent.definitions.typed_values import restore
from exagent.definitions.versions import version_of
from exagent.values.errors import DefinitionError
from exagent.values.messages import ToolSpec
from exagent.values.money import dollars, to_pico
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.tool_outcomes import ModelRetry, Outdated
from exagent.values.type_notes import Types

MAX_NAMESAKES = 16
"""A framework may make a tool anew for each run, so only the latest of one name are kept."""

Told = Literal["denied", "not_executed", "validation_error"]
"""The ends of a call that its model is to be told of, and that fail nothing."""


class StepOptions(Options, total=False):
    """The options of `@tool`, and those of its reconciler."""

    reconcile: Callable[..., Any]
    settle: float


@frozen
class CallResult:
    """What became of a model's call."""

    status: Literal["succeeded"] | Told
    value: Json
    """What the function, a reconciler or a person gave. Without success, the text for the model."""
    note: str = ""
    """What else the model must be told, such as that an approver has changed the arguments."""


class ToolStep(Tool):
    """The safeguards of one tool, whose function is given anew with each call."""

    is_remote = True
    """The function may have work on a thread, so a call that is no read is never cancelled."""

    def __init__(
        self,
        name: str,
        /,
        *,
        source: object = None,
        schema: Json = None,
        about: str | None = None,
        parse: Callable[[Json], Mapping[str, Any]] | None = None,
        framework: tuple[str, ...] = (),
        **options: Unpack[StepOptions],
    ) -> None:
        """An approval is bound to `schema` and to `source`: the tool's own function, a list of
        functions, or JSON that identifies code which cannot be seen. It covers what they reach,
        except in the packages whose names begin as one in `framework` does.

        `parse` makes of the arguments the Python values that the function will get, or raises
        `ValueError`. Those are what an approver sees, and what tells a repeated write. Without
        it, arguments must fit the schema. `about` is the description that approvers read.
        """
        check_step_options(name, options)
        self.options, self._parse, self._defined_at = options, parse, time.time()
        self._schema = {"type": "object", "properties": {}} | normalise(schema or {})
        self.spec = ToolSpec(legal(options.get("name", name))[:64], "", self._schema)
        self._alias, self._framework, self._description = name, framework, normalise(about or "")
        self.timeout = options.get("timeout", 300)
        self._sources = source if isinstance(source, list | tuple) else [source]
        self._versions = [version_of(it) if callable(it) else normalise(it) for it in self._sources]
        fields = self._schema["properties"]
        # A server's refusal of wrong arguments could not be told from a write that has gone wrong.
        self._check = SchemaCheck(self._schema) if fields and parse is None else None
        self._defaults = {
            name: field["default"]
            for name, field in fields.items()
            if isinstance(field, dict) and "default" in field
        }
        self._approval, reconcile = options.get("approval", False), options.get("reconcile")
        self._rule = ApprovalRule(self._approval)
        self._judge = self._rule.bound(lambda function: binder(function, fields))
        self._reconciler = binder(reconcile, fields) if reconcile else None
        self._function: Callable[[Json], Awaitable[object]] | None = None
        self._validated: Json = None

    def __repr__(self) -> str:
        return f"<step {self.spec.name}>"

    async def call(
        self,
        ctx: Context,
        function: Callable[[Json], Awaitable[object]],
        args: Json,
        *,
        are_validated: bool = False,
    ) -> CallResult:
        """Carry out a model's call with `await function(args)`, unless that has been done.

        Calls take their turns, and repeat no write, as an agent's do. `function` gets the arguments
        with any approver's changes. Give `are_validated` if `function` will not validate these
        again. Raises `RunError` if the call fails.
        """
        if not isinstance(args, dict):
            return CallResult("validation_error", "The arguments must be a JSON object.")
        steps, step = steps_of(ctx, "run"), self.with_function(function)
        step._validated = args if are_validated else None
        node = await steps.node(step, args, None, by_model=True)
        if node.status == "succeeded":
            return CallResult("succeeded", restore(node.output, None), node.note)
        if node.reason in get_args(Told):
            return CallResult(cast(Told, node.reason), node.detail)
        raise steps.error_for(node)

    def with_function(self, function: Callable[[Json], Awaitable[object]]) -> "ToolStep":
        """A tool for `ctx.run`, which calls `function` with the dict of its arguments."""
        variables = copy_context()

        async def call(args: Json) -> object:
            adopt(variables)
            return await function(copy_json(args))

        _ = self.policy  # Copies share it.
        twin = copy.copy(self)
        twin._function = call
        return twin

    # What the runtime needs of a `Tool`

    @cached_property
    def policy(self) -> ToolPolicy:
        options, schema, approval = self.options, self._schema, self._approval
        effect = options.get("effect", "write")
        parts = {
            "its code": options.get("version", self._versions),
            "its schema": schema,
            "its effect class": effect,
            "its approval rule": self._rule.version,
        }
        for source in filter(callable, () if "version" in options else self._sources):
            parts |= reached_from(
                source, loaded_by=self._defined_at, libraries=self._framework
            ).parts
        return ToolPolicy(
            contract=digest([self.spec.name, parts])[:32],
            parts=fingerprints(parts),
            schema=schema,
            effect=effect,
            retries=options.get("retries", 2),
            last_wait_ms=last_wait_ms(effect, options.get("retries")),
            concurrent=options.get("concurrent", False),
            repeatable=options.get("repeatable", False),
            max_picodollars=to_pico(dollars(options.get("max_usd", 0))),
            settle_ms=math.ceil(options.get("settle", 60) * 1000) if self._reconciler else None,
            mend=partial(mend, schema) if approval or self._check else lambda given: given,
            validate=None if self._rule.functions or self._parse else self._shown,
            gated=self._rule.always,
            terms=self._rule.fixed_terms,
            description=self._description,
            judges=self._rule.may_look_outside(fields_in(schema)),
            starts_writes=effect != "write",
            aliases=(self._alias,) if self._alias != self.spec.name else (),
        )

    def check(self, ctx: Context, given: Json) -> tuple[Json, Findings]:
        args = self._shown(given)
        return args, self._judge(ctx, partial(self._values, given), args)

    def bind(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        if self._function is None:
            raise DefinitionError(f"Give {self.spec.name} its function with `with_function`.")
        if self._parse is None or (self.policy.effect == "read" and not self._approval):
            return partial(self._function, given)
        # The framework validates again, so a default that differs each time must come from `args`.
        for source in (given, args):
            with suppress(ModelRetry):
                if self._shown(source) == args:
                    return partial(self._function, source)
        raise Outdated("Not called, because its stored arguments now validate to other values.")

    def bind_reconciler(self, ctx: Context, given: Json, args: Json) -> Callable[[], Any]:
        if self._reconciler is None:
            raise DefinitionError(f"{self.spec.name} has no reconciler.")
        return self._reconciler(ctx, self._values(given))

    def _shown(self, given: Json, _: Types = None) -> Json:
        """The arguments as the function will get them."""
        if self._check and (problems := self._check.problems(given)):
            raise ModelRetry(f"Invalid arguments. {problems}")
        unparsed = self._defaults | given
        if self._parse is None or given == self._validated:
            return unparsed
        try:
            values = normalise(self._parsed(given))
        except Exception:
            if self._approval:
                raise
            return unparsed  # The framework will deal with them in its own way.
        unknown = given.keys() - values.keys() - self._schema["properties"].keys()
        if unknown and self.policy.effect != "read":  # It would disguise a repeat.
            raise ModelRetry(f"Invalid arguments. The tool takes no {min(unknown)!r}.")
        return over(unparsed, values)

    def _values(self, given: Json) -> dict[str, Any]:
        """What a predicate or a reconciler gets."""
        absent = dict.fromkeys(self._schema["properties"])
        values: dict[str, Any] = absent | copy_json(self._defaults | given)
        return values | self._parsed(given)

    def _parsed(self, given: Json) -> dict[str, Any]:
        try:
            return dict(self._parse(copy_json(given)) if self._parse else {})
        except ValueError as error:
            raise ModelRetry(f"Invalid arguments. {error}") from None


class ToolTable:
    """The `tools=` of an adapter: options by the name of a tool. One that has none is a write."""

    def __init__(
        self, options: Mapping[str, StepOptions] | None, framework: tuple[str, ...] = ()
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise DefinitionError(
                f"tools is a dict of options by each tool's name, not {options!r}."
            )
        self._options, self._framework = dict(options or {}), framework
        for name, each in self._options.items():
            if not isinstance(name, str):
                raise DefinitionError(f"The keys of tools are the tools' names, not {name!r}.")
            check_step_options(name, each)
        self._steps: dict[str, list[tuple[object, Json, ToolStep]]] = {}

    @property
    def steps(self) -> list[ToolStep]:
        return [step for made in self._steps.values() for *_, step in made]

    @property
    def names(self) -> Collection[str]:
        """The names of the steps that it has made so far."""
        return self._steps.keys()

    def options(self, name: str) -> StepOptions:
        return self._options.get(name, {})

    def check_names(self, names: Collection[str]) -> None:
        """Raise for an entry that is none of these tools, since its safeguards would not apply."""
        for name in sorted(self._options.keys() - set(names)):
            nearest = get_close_matches(name, names, n=1, cutoff=0)
            hint = f"The nearest is {nearest[0]!r}." if nearest else "The agent has none."
            raise DefinitionError(f"{name!r} in tools matches no tool. {hint}")

    def step(
        self,
        name: str,
        source: object,
        schema: Json,
        parse: Callable[[Json], Mapping[str, Any]] | None = None,
        defaults: StepOptions | None = None,
        about: str | None = None,
    ) -> ToolStep:
        """The step for a tool. It is made again only for another source, schema or `defaults`.

        `defaults` are what the framework's own flags say, for options that the user has not given.
        """
        options, identity = (defaults or {}) | self.options(name), (source, defaults)
        made = self._steps.setdefault(name, [])
        for known, known_schema, step in made:
            if known == identity and known_schema == schema:
                return step
        step = ToolStep(
            name,
            source=source,
            schema=schema,
            parse=parse,
            about=about,
            framework=self._framework,
            **options,
        )
        made[:] = [(identity, copy.deepcopy(schema), step), *made[:MAX_NAMESAKES]]
        return step


def check_step_options(name: str, options: StepOptions) -> None:
    if not isinstance(options, Mapping):
        raise DefinitionError(f"The options of the tool {name} are a dict, not {options!r}.")
    own = {key: value for key, value in options.items() if key not in ("reconcile", "settle")}
    check_options(name, cast(Options, own))
    if "description" in options:
        raise DefinitionError(
            f"The framework describes {name} to its model, so drop `description`."
        )
    if "reconcile" in options and not callable(options["reconcile"]):
        raise DefinitionError(f"reconcile of the tool {name} must be a function.")
    if "reconcile" in options and options.get("effect") == "read":
        raise DefinitionError(f"{name} is a read, so it has nothing to reconcile.")
    if "settle" in options and not ("reconcile" in options and is_number(options["settle"])):
        raise DefinitionError(f"settle of the tool {name} is a number of seconds, for `reconcile`.")
