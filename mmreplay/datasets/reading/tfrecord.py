"""TensorFlow's files of records, each a `tf.train.Example`, read without TensorFlow."""

import functools
import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..._util.optional import require
from ...errors import DatasetError

_HEADER = struct.Struct("<QI")  # the length of the record, and the checksum of that length
_CHECKSUM_BYTES = 4

# For each message, its fields in the order of their numbers: the name, whether it repeats, and the type.
_MESSAGES = {
    "Bytes": [("value", True, "BYTES")],
    "Floats": [("value", True, "FLOAT")],
    "Integers": [("value", True, "INT64")],
    "Feature": [("bytes", False, "Bytes"), ("floats", False, "Floats"), ("integers", False, "Integers")],
    "Entry": [("key", False, "STRING"), ("value", False, "Feature")],
    "Features": [("feature", True, "Entry")],
    "Example": [("features", False, "Features")],
}


def records(path: Path, count: int, wanted: Collection[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the bytes of the `wanted` records of a file, which must have `count` of them."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        for number in range(count):
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise DatasetError(f"it is cut short: it has {number} records, expected {count}")
            length, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                raise DatasetError(f"the length of record {number} fails its CRC, so the file is damaged")
            if file.tell() + length + _CHECKSUM_BYTES > size:
                raise DatasetError(f"it is cut short: it ends in record {number} of {count}")
            if number not in wanted:
                file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
                continue
            data = file.read(length)
            if int.from_bytes(file.read(_CHECKSUM_BYTES), "little") != _checksum(data):
                raise DatasetError(f"record {number} fails its CRC, so the file is damaged")
            yield number, data
        if file.tell() < size:
            raise DatasetError(f"it has more than the {count} records that dataset_info.json lists")


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format requires."""
    crc: int = require("google_crc32c", "datasets").value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def parse_example(data: bytes) -> dict[str, Any]:
    """The flat sequence of bytes, floats or integers that each feature has."""
    features = {}
    for entry in _example_class().FromString(data).features.feature:
        lists = entry.value.ListFields()
        features[entry.key] = lists[0][1].value if lists else []
    return features


@functools.cache
def _example_class() -> Any:
    descriptions = require("google.protobuf.descriptor_pb2", "datasets")
    file = descriptions.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, repeats, kind) in enumerate(fields, 1):
            typed = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"} if kind in _MESSAGES else {"type": f"TYPE_{kind}"}
            message.field.add(
                name=field, number=number, label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL", **typed
            )
    pool = require("google.protobuf.descriptor_pool", "datasets").DescriptorPool()
    pool.Add(file)
    return require("google.protobuf.message_factory", "datasets").GetMessageClass(pool.FindMessageTypeByName("Example"))
