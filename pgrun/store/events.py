"""TensorBoard event files, a column of scalars at a time.

`SummaryWriter` takes about 80 µs a scalar. Here TensorBoard's own protos lay out one record, and
NumPy repeats it and fills in the numbers.
"""

import functools
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import plugin_data_pb2

_LENGTH_BYTES = 12  # a record: length (8), its checksum (4), the event, the event's checksum (4)
_STEP_BYTES = 8


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _frame(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    checksums = [struct.pack("<I", _masked(google_crc32c.value(part))) for part in (length, event)]
    return length + checksums[0] + event + checksums[1]


def record(**fields: Any) -> bytes:
    return _frame(Event(wall_time=time.time(), **fields).SerializeToString())


def opening(first_step: int) -> bytes:
    """How each file starts. After a restart, TensorBoard drops what it had from `first_step` on."""
    start = SessionLog(status=SessionLog.START)
    return record(file_version="brain.Event:2") + record(step=first_step, session_log=start)


def hyperparameters(values: Mapping[str, Any]) -> bytes:
    """The session-start summary alone; `add_hparams` would add stray runs and lose columns."""
    data = plugin_data_pb2.HParamsPluginData(version=0)
    for name, value in values.items():
        entry = data.session_start_info.hparams[name]
        if isinstance(value, int | float) and not isinstance(value, bool):
            entry.number_value = value
        elif value is not None:
            entry.string_value = str(value)
        else:
            del data.session_start_info.hparams[name]
    summary = Summary()
    plugin = summary.value.add(tag="_hparams_/session_start_info").metadata.plugin_data
    plugin.plugin_name, plugin.content = "hparams", data.SerializeToString()
    return record(summary=summary)


def margin_chart(title: str, value: str, lower: str, upper: str) -> bytes:
    """A chart on the Custom Scalars tab that shades the area between two tags."""
    layout = layout_pb2.Layout()
    chart = layout.category.add(title="Across seeds").chart.add(title=title)
    chart.margin.series.add(value=value, lower=lower, upper=upper)
    summary = Summary()
    entry = summary.value.add(tag="custom_scalars__config__")
    entry.metadata.plugin_data.plugin_name = "custom_scalars"
    entry.tensor.dtype = DT_STRING
    entry.tensor.string_val.append(layout.SerializeToString())
    return record(summary=summary)


@functools.cache
def _template(tags: tuple[str, ...]) -> tuple[np.ndarray, list[int]]:
    """A record with room for any step, and where each tag's value lies in it."""
    marker = b"\xf1\xf2\xf3\xf4"  # not valid UTF-8, so no tag contains it
    (placeholder,) = struct.unpack("<f", marker)
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=placeholder) for tag in tags])
    event = Event(
        wall_time=1.0, step=1 << (7 * _STEP_BYTES - 1), summary=summary
    ).SerializeToString()
    places = [_LENGTH_BYTES + at for at in range(len(event)) if event.startswith(marker, at)]
    return np.frombuffer(_frame(event), np.uint8), places


def scalars(tags: Sequence[str], steps: np.ndarray, values: np.ndarray, times: Any) -> bytes:
    """A record for each of `steps`, holding that row of `values` [steps, tags]."""
    template, places = _template(tuple(tags))
    records = np.tile(template, (len(steps), 1))

    def column(at: int, kind: str) -> np.ndarray:
        return np.ndarray(len(steps), kind, records, at, records.strides[:1])

    # An event starts with the time and then the step, each after a one-byte field number. The step is
    # a varint, padded with empty groups, as protobuf allows, so that all records are one length.
    column(_LENGTH_BYTES + 1, "<f8")[:] = times
    varints = np.full(len(steps), 0x0080808080808080)
    for group in range(-(-int(steps.max()).bit_length() // 7)):
        varints |= ((steps >> 7 * group) & 0x7F) << 8 * group
    column(_LENGTH_BYTES + 10, "<i8")[:] = varints
    for index, at in enumerate(places):
        column(at, "<f4")[:] = values[:, index]

    length = len(template) - _LENGTH_BYTES - 4
    events = column(_LENGTH_BYTES, f"V{length}").tolist()
    checksums = np.fromiter(map(google_crc32c.value, events), np.uint32, len(events))
    column(_LENGTH_BYTES + length, "<u4")[:] = _masked(checksums)
    return records.tobytes()
