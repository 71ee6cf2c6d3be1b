"""Extreme values for the fields of a request, from its JSON schema or its protobuf descriptor."""

import json
from contextlib import suppress

from google.protobuf.descriptor import FieldDescriptor

# Stands in every text, so that a log can be searched for it.
SECRET = "Quetzalcoatl"

INTEGERS = (0, 1, 2, 3, -1, -2, 20, 21, 129, 49_151, 49_152, 2**31 - 1, 2**31, -(2**31) - 1, 2**32)
INTEGERS += (2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64 - 1, 2**64, 10**30)
NUMBERS = (0.0, -0.0, 1e-300, 1e-45, 1e-7, 0.5, 1.0, 2.0, -2.0, 100.0, -100.0, 1e30, 3e38, 1e39, -1e39, 1e308)
TEXTS = (
    *("", " ", "a", "0", "-1", "\x00", "\n", "🙂\u200d", "{}", "[", "null", "1" * 30, SECRET, SECRET * 9000),
    *("<|im_end|>", "<think>", "<tool_call>", "{{ 1 / 0 }}", "{% x", "%s", "(", r"[^\s\S]", "a{3}", "../x"),
    *('root ::= "a"', "root ::= root", '{"type": "integer"}', '{"$ref": "#"}', "data:image/png;base64,AA=="),
)
LENGTHS = (0, 1, 1, 1, 2, 3, 128, 129, 1025)
SCHEMAS = (
    *({"type": "boolean"}, {"enum": []}, {"not": {}}, {"$ref": "#"}, {"$ref": "#/nowhere"}, {"type": 7}),
    {"type": "string", "minLength": 5, "maxLength": 2},
    {"type": "object", "properties": {SECRET: {"const": 2**64}}, "required": [SECRET, "other"]},
)


def anything(chance):
    return chance.choice(
        chance.choice((INTEGERS, NUMBERS, TEXTS, SCHEMAS, (None, True, False, [], {}, [[]])))
    )


class Json:
    """Mostly of the type that the schema names, since a wrong one is refused before it can do harm."""

    def __init__(self, schema, chance):
        self.fields = self._resolved(schema, schema)["properties"]
        self._root, self._chance = schema, chance

    def value(self, schema, depth=0):
        chance, schema = self._chance, self._resolved(schema, self._root)
        if chance.random() < 0.03 or depth > 6:
            return anything(chance)
        if options := [
            s for s in schema.get("anyOf") or schema.get("oneOf") or () if s.get("type") != "null"
        ]:
            return self.value(chance.choice(options), depth)
        if "enum" in schema or "const" in schema:
            return chance.choice(schema.get("enum") or [schema.get("const")])
        match schema.get("type"):
            case "boolean":
                return chance.random() < 0.7
            case "integer":
                return chance.choice(INTEGERS)
            case "number":
                return chance.choice(NUMBERS)
            case "string":
                return chance.choice(TEXTS)
            case "array":
                return self._list(schema.get("items") or {}, depth)
            case "object":
                return self._object(schema, depth)
        return anything(chance)

    def _list(self, item, depth):
        length = self._chance.choice(LENGTHS)
        if item.get("type") == "integer" and self._chance.random() < 0.7:
            return list(range(3, 3 + length))
        values = [self.value(item, depth + 1) for _ in range(min(length, 3))]
        if length > 3 and depth < 2 and len(json.dumps(values[0])) < 200:
            return values[:1] * length
        return values

    def _object(self, schema, depth):
        chance = self._chance
        if properties := schema.get("properties"):
            names = [*schema.get("required", ()), *chance.sample(sorted(properties), min(2, len(properties)))]
            names += ["type"] * ("type" in properties)
            return {name: self.value(properties[name], depth + 1) for name in names}
        values = schema.get("additionalProperties")
        if isinstance(values, dict) and values.get("type") == "number":
            return dict.fromkeys(map(str, self._list({"type": "integer"}, depth)), chance.choice(NUMBERS))
        if chance.random() < 0.5:
            return chance.choice(SCHEMAS)
        return {chance.choice(TEXTS): anything(chance)}

    @staticmethod
    def _resolved(schema, root):
        return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def set_field(message, path, chance):
    """`path` holds the descriptors down to one field. A value that does not fit it is left out."""
    *parents, field = path
    for parent in parents:
        message = getattr(message, parent.name).add() if parent.is_repeated else getattr(message, parent.name)
    target, length = getattr(message, field.name), chance.choice(LENGTHS)
    values = {
        FieldDescriptor.CPPTYPE_BOOL: (True, True, False),
        FieldDescriptor.CPPTYPE_FLOAT: (*NUMBERS, float("nan"), float("inf")),
        FieldDescriptor.CPPTYPE_STRING: TEXTS,
    }.get(field.cpp_type, INTEGERS)
    value = chance.choice(values)
    with suppress(ValueError, TypeError, OverflowError):
        if field.message_type and field.is_repeated:
            target.update(dict.fromkeys(range(length), chance.choice((*NUMBERS, float("nan")))))
        elif field.message_type:
            target.update({chance.choice(TEXTS): anything(chance)})
        elif field.is_repeated:
            counted = isinstance(value, int) and length > 3
            target.extend(range(length) if counted else [value] * min(length, 3))
        else:
            setattr(message, field.name, value.encode() if field.type == field.TYPE_BYTES else value)
