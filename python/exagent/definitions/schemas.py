"""Checks values against a JSON schema that comes from elsewhere: a server, or the journal."""

from exagent.values.errors import DefinitionError
from exagent.values.normalise import Json
from exagent.values.text import clip


class SchemaCheck:
    """A validator for one JSON schema."""

    def __init__(self, schema: Json) -> None:
        import jsonschema_rs

        try:
            # Without `offline`, the validator would fetch any URL that a `$ref` names.
            self._validator = jsonschema_rs.validator_for(schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise DefinitionError(f"Its schema is not valid: {clip(str(error), 200)}") from None

    def problems(self, args: Json) -> str:
        """Describe how `args` breaks the schema. The text is empty if `args` is valid."""
        found = (
            f"{'.'.join(map(str, each.instance_path)) or 'args'}: {each.message}"
            for each in self._validator.iter_errors(args)
        )
        return clip("; ".join(found), 500)
