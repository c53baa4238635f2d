"""The format of messages that cross the network."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from orchestrator.distributed.serialization import MessageCodec
from orchestrator.engine.request import PoolingParams, Request, RequestOutput, SamplingParams
from orchestrator.executor.cluster.coordinator import ENVELOPE_CODEC
from orchestrator.executor.messages import BroadcastResult, Envelope, SetTokenBytes, WorkerFailure, WorkerProgress

ARRAY_KEY = "\ud800array"
RANGE_KEY = "\ud800range"


def round_trip(message):
    envelope = ENVELOPE_CODEC.loads(ENVELOPE_CODEC.dumps(Envelope(3, message)))
    assert envelope.session_id == 3
    return envelope.message


def encode_document(message):
    document = json.dumps([0, message]).encode()
    return len(document).to_bytes(8) + document + bytes(8)


def test_messages_round_trip():
    sampling_params = SamplingParams(
        seed=2**70, temperature=float("inf"), bad_words_ids=((1, 2), (3,)), stop_strings=("\ud800é",)
    )
    messages = [
        [Request(0, [], [1, 2], sampling_params=sampling_params)],
        SetTokenBytes([b"\xff", b""]),
        WorkerFailure("cannot open \udcff.safetensors", traceback_text="In rank 1:\n"),
        BroadcastResult(0, [{"input": {"id": 2**100, "array": ["<f4", 1], "type": None}}]),
    ]
    for message in messages:
        assert repr(round_trip(message)) == repr(message)


def test_range_decodes_as_its_annotation():
    (request,) = round_trip([Request(1, [3], [4], pooling_params=PoolingParams("score", range(2, 5)))])
    assert request.pooling_params.positions == [2, 3, 4]
    codec = MessageCodec(tuple[range, ...])
    assert repr(codec.loads(codec.dumps((range(2, 9), range(6, 6))))) == "(range(2, 9), range(6, 6))"


def test_arrays_round_trip():
    arrays = [np.arange(12, dtype=np.float32).reshape(3, 4).T, np.empty((0, 2), np.int64), np.array([np.nan, 1e300])]
    progress = round_trip(WorkerProgress([RequestOutput(0, [], pooling_output=array) for array in arrays], 1))
    for output, expected in zip(progress.outputs, arrays, strict=True):
        np.testing.assert_array_equal(output.pooling_output, expected, strict=True)
    (record,) = round_trip(BroadcastResult(0, [{"logits": arrays[0]}])).value
    np.testing.assert_array_equal(record["logits"], arrays[0], strict=True)


@pytest.mark.parametrize(
    "value",
    [
        {ARRAY_KEY: ["O", 1]},
        {ARRAY_KEY: ["<f4", 10**12]},
        {ARRAY_KEY: 1},
        {RANGE_KEY: [0, 10**12, 1]},
        {RANGE_KEY: [0, 10**30, 1]},
    ],
)
def test_invalid_array_or_range_is_rejected(value):
    message = {"type": "BroadcastResult", "call_id": 0, "value": None}
    assert ENVELOPE_CODEC.loads(encode_document(message)).message == BroadcastResult(0, None)
    with pytest.raises(ValueError):
        ENVELOPE_CODEC.loads(encode_document(message | {"value": value}))


@pytest.mark.parametrize(
    "message",
    [{}, {"type": "Popen"}, {"type": "WorkerUsage"}, {"type": "WorkerUsage", "peak_bytes": "1", "busy_seconds": 0}],
)
def test_message_that_violates_its_annotations_is_rejected(message):
    with pytest.raises(ValueError):
        ENVELOPE_CODEC.loads(encode_document(message))


def test_pickle_is_rejected_without_being_loaded(tmp_path):
    marker_path = tmp_path / "marker"

    class CreatesMarkerOnLoad:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    with pytest.raises(ValueError):
        ENVELOPE_CODEC.loads(pickle.dumps(CreatesMarkerOnLoad()))
    assert not marker_path.exists()
