from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("shape", "values")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Decisions(_message.Message):
    __slots__ = ("action", "q_value", "q_variance", "novelty", "uncertainty", "alarm_level", "alarms")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    Q_VALUE_FIELD_NUMBER: _ClassVar[int]
    Q_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTY_FIELD_NUMBER: _ClassVar[int]
    ALARM_LEVEL_FIELD_NUMBER: _ClassVar[int]
    ALARMS_FIELD_NUMBER: _ClassVar[int]
    action: Tensor
    q_value: _containers.RepeatedScalarFieldContainer[float]
    q_variance: _containers.RepeatedScalarFieldContainer[float]
    novelty: _containers.RepeatedScalarFieldContainer[float]
    uncertainty: _containers.RepeatedScalarFieldContainer[float]
    alarm_level: _containers.RepeatedScalarFieldContainer[float]
    alarms: _containers.RepeatedCompositeFieldContainer[Alarm]
    def __init__(self, action: _Optional[_Union[Tensor, _Mapping]] = ..., q_value: _Optional[_Iterable[float]] = ..., q_variance: _Optional[_Iterable[float]] = ..., novelty: _Optional[_Iterable[float]] = ..., uncertainty: _Optional[_Iterable[float]] = ..., alarm_level: _Optional[_Iterable[float]] = ..., alarms: _Optional[_Iterable[_Union[Alarm, _Mapping]]] = ...) -> None: ...

class Alarm(_message.Message):
    __slots__ = ("row", "suspects", "fallback")
    ROW_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    row: int
    suspects: _containers.RepeatedScalarFieldContainer[str]
    fallback: bool
    def __init__(self, row: _Optional[int] = ..., suspects: _Optional[_Iterable[str]] = ..., fallback: _Optional[bool] = ...) -> None: ...

class ActRequest(_message.Message):
    __slots__ = ("observation", "model", "observation_names", "expected")
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    observation: Tensor
    model: str
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    expected: Layout
    def __init__(self, observation: _Optional[_Union[Tensor, _Mapping]] = ..., model: _Optional[str] = ..., observation_names: _Optional[_Iterable[str]] = ..., expected: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class ActResponse(_message.Message):
    __slots__ = ("decisions", "model_version", "layout")
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    decisions: Decisions
    model_version: str
    layout: Layout
    def __init__(self, decisions: _Optional[_Union[Decisions, _Mapping]] = ..., model_version: _Optional[str] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class EpisodeRequest(_message.Message):
    __slots__ = ("observation", "lanes", "applied_action", "ended_lanes", "cleared_lanes", "model", "end_all", "clear_all", "observation_names", "expected", "resumption", "heartbeat")
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    APPLIED_ACTION_FIELD_NUMBER: _ClassVar[int]
    ENDED_LANES_FIELD_NUMBER: _ClassVar[int]
    CLEARED_LANES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    END_ALL_FIELD_NUMBER: _ClassVar[int]
    CLEAR_ALL_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    RESUMPTION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    observation: Tensor
    lanes: _containers.RepeatedScalarFieldContainer[int]
    applied_action: Tensor
    ended_lanes: _containers.RepeatedScalarFieldContainer[int]
    cleared_lanes: _containers.RepeatedScalarFieldContainer[int]
    model: str
    end_all: bool
    clear_all: bool
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    expected: Layout
    resumption: Resumption
    heartbeat: bool
    def __init__(self, observation: _Optional[_Union[Tensor, _Mapping]] = ..., lanes: _Optional[_Iterable[int]] = ..., applied_action: _Optional[_Union[Tensor, _Mapping]] = ..., ended_lanes: _Optional[_Iterable[int]] = ..., cleared_lanes: _Optional[_Iterable[int]] = ..., model: _Optional[str] = ..., end_all: _Optional[bool] = ..., clear_all: _Optional[bool] = ..., observation_names: _Optional[_Iterable[str]] = ..., expected: _Optional[_Union[Layout, _Mapping]] = ..., resumption: _Optional[_Union[Resumption, _Mapping]] = ..., heartbeat: _Optional[bool] = ...) -> None: ...

class Resumption(_message.Message):
    __slots__ = ("model_version", "lanes")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    lanes: _containers.RepeatedCompositeFieldContainer[LaneState]
    def __init__(self, model_version: _Optional[str] = ..., lanes: _Optional[_Iterable[_Union[LaneState, _Mapping]]] = ...) -> None: ...

class LaneState(_message.Message):
    __slots__ = ("lane", "memory", "suspects", "missed_step")
    LANE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    MISSED_STEP_FIELD_NUMBER: _ClassVar[int]
    lane: int
    memory: bytes
    suspects: _containers.RepeatedScalarFieldContainer[str]
    missed_step: bool
    def __init__(self, lane: _Optional[int] = ..., memory: _Optional[bytes] = ..., suspects: _Optional[_Iterable[str]] = ..., missed_step: _Optional[bool] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("observations", "actions", "action_bounds")
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    ACTION_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    observations: int
    actions: int
    action_bounds: int
    def __init__(self, observations: _Optional[int] = ..., actions: _Optional[int] = ..., action_bounds: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class EpisodeResponse(_message.Message):
    __slots__ = ("decisions", "lanes", "model_version", "refusal", "memories", "layout")
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    decisions: Decisions
    lanes: _containers.RepeatedScalarFieldContainer[int]
    model_version: str
    refusal: Refusal
    memories: _containers.RepeatedScalarFieldContainer[bytes]
    layout: Layout
    def __init__(self, decisions: _Optional[_Union[Decisions, _Mapping]] = ..., lanes: _Optional[_Iterable[int]] = ..., model_version: _Optional[str] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., memories: _Optional[_Iterable[bytes]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("observation", "model", "proposed_action", "observation_names", "expected")
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_ACTION_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    observation: Tensor
    model: str
    proposed_action: Tensor
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    expected: Layout
    def __init__(self, observation: _Optional[_Union[Tensor, _Mapping]] = ..., model: _Optional[str] = ..., proposed_action: _Optional[_Union[Tensor, _Mapping]] = ..., observation_names: _Optional[_Iterable[str]] = ..., expected: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("decisions", "model_version", "layout")
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    decisions: Decisions
    model_version: str
    layout: Layout
    def __init__(self, decisions: _Optional[_Union[Decisions, _Mapping]] = ..., model_version: _Optional[str] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class GetModelInfoRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class GetModelInfoResponse(_message.Message):
    __slots__ = ("name", "card", "version", "names")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    name: str
    card: ModelCard
    version: str
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., card: _Optional[_Union[ModelCard, _Mapping]] = ..., version: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelCard(_message.Message):
    __slots__ = ("format_version", "uwcql_version", "observation_size", "action_size", "action_low", "action_high", "observation_fields", "environment", "reference_returns", "dataset", "training", "uncertainty", "absent_outputs", "observation_names", "observation_deviations", "calibration", "action_names", "columns", "checksum", "history", "period", "reward_formula", "continuous", "limits")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    UWCQL_VERSION_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACTION_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACTION_LOW_FIELD_NUMBER: _ClassVar[int]
    ACTION_HIGH_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_FIELDS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_RETURNS_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTY_FIELD_NUMBER: _ClassVar[int]
    ABSENT_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_DEVIATIONS_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    ACTION_NAMES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    REWARD_FORMULA_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    uwcql_version: str
    observation_size: int
    action_size: int
    action_low: _containers.RepeatedScalarFieldContainer[float]
    action_high: _containers.RepeatedScalarFieldContainer[float]
    observation_fields: _containers.RepeatedCompositeFieldContainer[ObservationField]
    environment: Environment
    reference_returns: ReferenceReturns
    dataset: DatasetSummary
    training: TrainingSummary
    uncertainty: UncertaintySummary
    absent_outputs: _containers.RepeatedScalarFieldContainer[str]
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    observation_deviations: _containers.RepeatedScalarFieldContainer[float]
    calibration: Calibration
    action_names: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.ScalarMap[str, str]
    checksum: str
    history: int
    period: float
    reward_formula: str
    continuous: bool
    limits: _containers.RepeatedCompositeFieldContainer[Limit]
    def __init__(self, format_version: _Optional[int] = ..., uwcql_version: _Optional[str] = ..., observation_size: _Optional[int] = ..., action_size: _Optional[int] = ..., action_low: _Optional[_Iterable[float]] = ..., action_high: _Optional[_Iterable[float]] = ..., observation_fields: _Optional[_Iterable[_Union[ObservationField, _Mapping]]] = ..., environment: _Optional[_Union[Environment, _Mapping]] = ..., reference_returns: _Optional[_Union[ReferenceReturns, _Mapping]] = ..., dataset: _Optional[_Union[DatasetSummary, _Mapping]] = ..., training: _Optional[_Union[TrainingSummary, _Mapping]] = ..., uncertainty: _Optional[_Union[UncertaintySummary, _Mapping]] = ..., absent_outputs: _Optional[_Iterable[str]] = ..., observation_names: _Optional[_Iterable[str]] = ..., observation_deviations: _Optional[_Iterable[float]] = ..., calibration: _Optional[_Union[Calibration, _Mapping]] = ..., action_names: _Optional[_Iterable[str]] = ..., columns: _Optional[_Mapping[str, str]] = ..., checksum: _Optional[str] = ..., history: _Optional[int] = ..., period: _Optional[float] = ..., reward_formula: _Optional[str] = ..., continuous: _Optional[bool] = ..., limits: _Optional[_Iterable[_Union[Limit, _Mapping]]] = ...) -> None: ...

class Limit(_message.Message):
    __slots__ = ("name", "column", "kind", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    column: int
    kind: str
    value: float
    def __init__(self, name: _Optional[str] = ..., column: _Optional[int] = ..., kind: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class ObservationField(_message.Message):
    __slots__ = ("path", "size")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[str]
    size: int
    def __init__(self, path: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ...) -> None: ...

class Environment(_message.Message):
    __slots__ = ("id", "options_json", "max_episode_steps")
    ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    MAX_EPISODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    id: str
    options_json: str
    max_episode_steps: int
    def __init__(self, id: _Optional[str] = ..., options_json: _Optional[str] = ..., max_episode_steps: _Optional[int] = ...) -> None: ...

class ReferenceReturns(_message.Message):
    __slots__ = ("random", "expert")
    RANDOM_FIELD_NUMBER: _ClassVar[int]
    EXPERT_FIELD_NUMBER: _ClassVar[int]
    random: float
    expert: float
    def __init__(self, random: _Optional[float] = ..., expert: _Optional[float] = ...) -> None: ...

class DatasetSummary(_message.Message):
    __slots__ = ("name", "transitions", "episodes", "terminals", "mean_return", "checksum", "lacks_rewards")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    TERMINALS_FIELD_NUMBER: _ClassVar[int]
    MEAN_RETURN_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    LACKS_REWARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    transitions: int
    episodes: int
    terminals: int
    mean_return: float
    checksum: int
    lacks_rewards: bool
    def __init__(self, name: _Optional[str] = ..., transitions: _Optional[int] = ..., episodes: _Optional[int] = ..., terminals: _Optional[int] = ..., mean_return: _Optional[float] = ..., checksum: _Optional[int] = ..., lacks_rewards: _Optional[bool] = ...) -> None: ...

class TrainingSummary(_message.Message):
    __slots__ = ("algorithm", "steps", "seed", "preset", "held_out_steps", "held_out_stretches", "history_was_given")
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESET_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_STEPS_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_STRETCHES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_WAS_GIVEN_FIELD_NUMBER: _ClassVar[int]
    algorithm: str
    steps: int
    seed: int
    preset: str
    held_out_steps: int
    held_out_stretches: int
    history_was_given: bool
    def __init__(self, algorithm: _Optional[str] = ..., steps: _Optional[int] = ..., seed: _Optional[int] = ..., preset: _Optional[str] = ..., held_out_steps: _Optional[int] = ..., held_out_stretches: _Optional[int] = ..., history_was_given: _Optional[bool] = ...) -> None: ...

class UncertaintySummary(_message.Message):
    __slots__ = ("novelty", "calibrated_on", "calibration_rows", "dropout_samples", "ensemble_size")
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    CALIBRATED_ON_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_ROWS_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    ENSEMBLE_SIZE_FIELD_NUMBER: _ClassVar[int]
    novelty: str
    calibrated_on: str
    calibration_rows: int
    dropout_samples: int
    ensemble_size: int
    def __init__(self, novelty: _Optional[str] = ..., calibrated_on: _Optional[str] = ..., calibration_rows: _Optional[int] = ..., dropout_samples: _Optional[int] = ..., ensemble_size: _Optional[int] = ...) -> None: ...

class Calibration(_message.Message):
    __slots__ = ("observation_means", "tail_start", "tail_rate", "tail_scale")
    OBSERVATION_MEANS_FIELD_NUMBER: _ClassVar[int]
    TAIL_START_FIELD_NUMBER: _ClassVar[int]
    TAIL_RATE_FIELD_NUMBER: _ClassVar[int]
    TAIL_SCALE_FIELD_NUMBER: _ClassVar[int]
    observation_means: _containers.RepeatedScalarFieldContainer[float]
    tail_start: float
    tail_rate: float
    tail_scale: float
    def __init__(self, observation_means: _Optional[_Iterable[float]] = ..., tail_start: _Optional[float] = ..., tail_rate: _Optional[float] = ..., tail_scale: _Optional[float] = ...) -> None: ...
