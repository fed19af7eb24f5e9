from uwcql.protos import policy_pb2 as _policy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PackedTensor(_message.Message):
    __slots__ = ("shape", "values")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    values: bytes
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., values: _Optional[bytes] = ...) -> None: ...

class PackedRequest(_message.Message):
    __slots__ = ("observation", "lanes", "applied_action", "ended_lanes", "cleared_lanes", "model", "proposed_action", "end_all", "clear_all", "observation_names", "expected", "resumption", "heartbeat")
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    APPLIED_ACTION_FIELD_NUMBER: _ClassVar[int]
    ENDED_LANES_FIELD_NUMBER: _ClassVar[int]
    CLEARED_LANES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_ACTION_FIELD_NUMBER: _ClassVar[int]
    END_ALL_FIELD_NUMBER: _ClassVar[int]
    CLEAR_ALL_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    RESUMPTION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    observation: PackedTensor
    lanes: _containers.RepeatedScalarFieldContainer[int]
    applied_action: PackedTensor
    ended_lanes: _containers.RepeatedScalarFieldContainer[int]
    cleared_lanes: _containers.RepeatedScalarFieldContainer[int]
    model: str
    proposed_action: PackedTensor
    end_all: bool
    clear_all: bool
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    expected: _policy_pb2.Layout
    resumption: _policy_pb2.Resumption
    heartbeat: bool
    def __init__(self, observation: _Optional[_Union[PackedTensor, _Mapping]] = ..., lanes: _Optional[_Iterable[int]] = ..., applied_action: _Optional[_Union[PackedTensor, _Mapping]] = ..., ended_lanes: _Optional[_Iterable[int]] = ..., cleared_lanes: _Optional[_Iterable[int]] = ..., model: _Optional[str] = ..., proposed_action: _Optional[_Union[PackedTensor, _Mapping]] = ..., end_all: _Optional[bool] = ..., clear_all: _Optional[bool] = ..., observation_names: _Optional[_Iterable[str]] = ..., expected: _Optional[_Union[_policy_pb2.Layout, _Mapping]] = ..., resumption: _Optional[_Union[_policy_pb2.Resumption, _Mapping]] = ..., heartbeat: _Optional[bool] = ...) -> None: ...

class PackedDecisions(_message.Message):
    __slots__ = ("action", "q_value", "q_variance", "novelty", "uncertainty", "alarm_level", "alarms")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    Q_VALUE_FIELD_NUMBER: _ClassVar[int]
    Q_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTY_FIELD_NUMBER: _ClassVar[int]
    ALARM_LEVEL_FIELD_NUMBER: _ClassVar[int]
    ALARMS_FIELD_NUMBER: _ClassVar[int]
    action: PackedTensor
    q_value: bytes
    q_variance: bytes
    novelty: bytes
    uncertainty: bytes
    alarm_level: bytes
    alarms: _containers.RepeatedCompositeFieldContainer[_policy_pb2.Alarm]
    def __init__(self, action: _Optional[_Union[PackedTensor, _Mapping]] = ..., q_value: _Optional[bytes] = ..., q_variance: _Optional[bytes] = ..., novelty: _Optional[bytes] = ..., uncertainty: _Optional[bytes] = ..., alarm_level: _Optional[bytes] = ..., alarms: _Optional[_Iterable[_Union[_policy_pb2.Alarm, _Mapping]]] = ...) -> None: ...

class PackedResponse(_message.Message):
    __slots__ = ("decisions", "lanes", "model_version", "refusal", "memories", "layout")
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    decisions: PackedDecisions
    lanes: _containers.RepeatedScalarFieldContainer[int]
    model_version: str
    refusal: _policy_pb2.Refusal
    memories: _containers.RepeatedScalarFieldContainer[bytes]
    layout: _policy_pb2.Layout
    def __init__(self, decisions: _Optional[_Union[PackedDecisions, _Mapping]] = ..., lanes: _Optional[_Iterable[int]] = ..., model_version: _Optional[str] = ..., refusal: _Optional[_Union[_policy_pb2.Refusal, _Mapping]] = ..., memories: _Optional[_Iterable[bytes]] = ..., layout: _Optional[_Union[_policy_pb2.Layout, _Mapping]] = ...) -> None: ...
