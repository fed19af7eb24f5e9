"""What must be known of an ONNX file before a runtime may open it. A server has no `onnx` package to ask."""

from collections.abc import Iterator

# These numbers are those of the fields in onnx.proto.
_GRAPH, _METADATA = 7, 14
_KEY, _VALUE = 1, 2
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
# For each kind of message, the fields under which a tensor can lie, and their own kinds.
_WAYS_TO_TENSORS = {
    "ModelProto": {_GRAPH: "GraphProto", 20: "TrainingInfoProto", 25: "FunctionProto"},
    "GraphProto": {1: "NodeProto", 5: "TensorProto", 15: "SparseTensorProto"},
    "NodeProto": {5: "AttributeProto"},
    "AttributeProto": {
        5: "TensorProto",
        6: "GraphProto",
        10: "TensorProto",
        11: "GraphProto",
        22: "SparseTensorProto",
        23: "SparseTensorProto",
    },
    "SparseTensorProto": {1: "TensorProto", 2: "TensorProto"},
    "TrainingInfoProto": {1: "GraphProto", 2: "GraphProto"},
    "FunctionProto": {7: "NodeProto", 11: "AttributeProto"},
}
# Protobuf's own parsers stop here too.
_MAX_DEPTH = 100
# Protobuf's ways of storing a value. The other two have a fixed size in bytes.
_VARINT, _WITH_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def read_metadata(model: memoryview) -> dict[str, str]:
    """Raises `ValueError` for what is no ONNX file, as does the next."""
    parts = list(_parts(model))
    if _GRAPH not in dict(parts):
        raise ValueError("it has no graph.")
    entries = [
        {field: str(text, "utf-8") for field, text in _parts(part)} for number, part in parts if number == _METADATA
    ]
    return {entry.get(_KEY, ""): entry.get(_VALUE, "") for entry in entries}


def has_external_data(message: memoryview, kind: str = "ModelProto", depth: int = 0) -> bool:
    """Whether any tensor's values are stored in another file."""
    if depth > _MAX_DEPTH:
        raise ValueError("its graphs are nested too deeply.")
    if kind == "TensorProto":
        return any(number in (_EXTERNAL_DATA, _DATA_LOCATION) and value for number, value in _fields(message))
    ways = _WAYS_TO_TENSORS[kind]
    return any(has_external_data(part, ways[number], depth + 1) for number, part in _parts(message) if number in ways)


def _parts(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The fields that are messages or text."""
    return ((number, value) for number, value in _fields(message) if isinstance(value, memoryview))


def _fields(rest: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """A protobuf message's fields, by number. Protobuf's own reader would copy all the weights at each level."""
    while rest:
        tag, rest = _varint(rest)
        number, storage = divmod(tag, 8)
        if not 0 < number < 2**29 or storage not in (_VARINT, _WITH_LENGTH, *_FIXED_SIZES):
            raise ValueError("it is not a protobuf message.")
        value, rest = (_FIXED_SIZES[storage], rest) if storage in _FIXED_SIZES else _varint(rest)
        if storage == _VARINT:
            yield number, value
        elif value > len(rest):
            raise ValueError("it ends in the middle of a field.")
        else:
            yield number, rest[:value]
            rest = rest[value:]


def _varint(content: memoryview) -> tuple[int, memoryview]:
    """The number that `content` starts with, and what follows it."""
    value = 0
    for place, byte in enumerate(content[:10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, content[place + 1 :]
    raise ValueError("it ends in the middle of a number.")
