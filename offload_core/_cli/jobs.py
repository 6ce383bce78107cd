"""What the commands were asked to do, as plain data."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


class DataFormat(str, enum.Enum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"


class Quantization(str, enum.Enum):
    NF4 = "nf4"


class Decay(str, enum.Enum):
    CONSTANT = "constant"
    LINEAR = "linear"
    COSINE = "cosine"


@dataclass(frozen=True)
class Split:
    """A part of a data set that is on the Hub, or in a folder."""

    dataset: str
    config: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.dataset} ({self.name})"


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The arguments of `Engine`."""

    nvme_path: Sequence[Path] | None
    host_memory: int | None
    device_memory: int | None
    io: Mapping[str, int] | None = None
    activation_memory: int | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What decides the size of a training step. Each field is named after its option."""

    dtype: str  # "auto" until the model's config has been read
    quantize: str | None
    sequence_length: int
    batch_size: int
    accumulate: int
    activation_checkpointing: bool
    lora_rank: int | None
    lora_alpha: int | None
    lora_targets: str | None
    lora_dropout: float | None = None


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """Each field is named after its option, and has that option's default."""

    warmup_steps: float = 0  # below 1, a share of the run
    lr_scheduler_type: str = Decay.CONSTANT.value
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0

    @property
    def depends_on_length(self) -> bool:
        return self.lr_scheduler_type != Decay.CONSTANT or 0 < self.warmup_steps < 1


@dataclass(frozen=True, kw_only=True)
class Finetuning:
    model: str
    resources: Resources
    recipe: Recipe
    optimization: Optimization
    adapter: str | None
    merge: bool
    data: Path | Split | None
    data_format: DataFormat
    eval_data: Path | Split | None
    eval_every: int | None
    steps: int | None  # either this or `epochs`
    epochs: float | None
    learning_rate: float | None
    seed: int
    output: Path | None
    save_every: int | None
    resume: bool
    logging_dir: Path | None
    partition_weights: bool
    as_json: bool

    @property
    def trains_adapter(self) -> bool:
        return self.recipe.lora_rank is not None or self.adapter is not None


@dataclass(frozen=True, kw_only=True)
class Merging:
    adapter: str
    resources: Resources
    dtype: str
    output: Path
    as_json: bool


@dataclass(frozen=True, kw_only=True)
class Generation:
    model: str
    resources: Resources
    dtype: str
    quantize: str | None
    prompts: Sequence[str]
    prompts_file: Path | None
    data_format: DataFormat
    batch_size: int
    output: Path | None
    system: str | None
    chat: bool | None
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    as_json: bool


@dataclass(frozen=True, kw_only=True)
class Planning:
    model: str
    resources: Resources
    recipe: Recipe
    ranks: int
    partition_weights: bool
    disk_bytes_per_second: int | None
    link_bytes_per_second: int | None
    flops_per_second: float | None
    as_json: bool
