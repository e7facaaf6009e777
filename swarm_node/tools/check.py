"""What a config will ask of volunteers, worked out with no weights allocated or downloaded."""

from dataclasses import dataclass

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from swarm_node.codecs import deltas, tensors
from swarm_node.config.run import Run
from swarm_node.config.schema import Precision, RunConfig
from swarm_node.data.tokenizer import load_tokenizer
from swarm_node.model.describe import outline_model
from swarm_node.model.memory import MemoryPlanner

CARDS_GB = (8, 12, 16, 24)
UPLINKS_MBIT = (20, 100)

_GB = 1 << 30
# What the driver and a desktop take from a card.
_RESERVED = _GB
_IN_FLIGHT = 4
# A label travels with each token's activations.
_LABEL_BYTES = 4


@dataclass(frozen=True)
class StageReport:
    blocks: tuple[int, int]
    parameters: int
    cost_share: float
    device: int
    recompute_device: int
    host: int


@dataclass(frozen=True)
class CardReport:
    """The longest span that fits a card, and how many such cards cover the model: None if some stage fits none."""

    gigabytes: int
    blocks: tuple[int, int] | None
    recompute: bool
    host: int
    cards_to_cover: int | None


@dataclass(frozen=True)
class LinkReport:
    """What an uplink allows a peer that passes on both activations and gradients, and how long its round takes."""

    megabits: int
    tokens_per_second: float | None
    averaging_seconds: float


@dataclass(frozen=True)
class Report:
    name: str
    family: str
    parameters: int
    trained_parameters: int
    in_flight: int
    stages: list[StageReport]
    cards: list[CardReport]
    activation_bytes: float  # a token, at one boundary
    gradient_bytes: float
    delta_bytes: int  # a round, of the largest stage
    links: list[LinkReport]


def check(config: RunConfig) -> Report:
    """Raises the UserError that starting the run would raise for its model or tokenizer."""
    tokenizer = load_tokenizer(config)
    spec, _ = outline_model(config, max(tokenizer.get_vocab().values()) + 1, tokenizer.eos_token_id)
    precision: Precision = "fp32" if config.training.precision == "fp32" else "bf16"
    planner = MemoryPlanner(Run.model_construct(config=config, model=spec), "cuda", precision)  # type: ignore[call-arg]
    in_flight = config.training.in_flight or _IN_FLIGHT

    cost, stages = sum(stage.cost for stage in spec.stages), []
    for index, stage in enumerate(spec.stages):
        plain, recompute = (planner.plan(index, index + 1, in_flight, recompute) for recompute in (False, True))
        size = stage.size + stage.frozen
        stages.append(StageReport(stage.blocks, size, stage.cost / cost, plain.device, recompute.device, plain.host))

    shape = (config.training.microbatch_size, config.data.sequence_length, spec.width)
    forward = tensors.encoded_size(config.compression.activations, shape) / config.microbatch_tokens + _LABEL_BYTES
    returning = [config.compression.gradients, *[config.compression.returned_activations] * spec.reversible]
    backward = sum(tensors.encoded_size(codec, shape) for codec in returning) / config.microbatch_tokens
    upload = {1: None, 2: max(forward, backward)}.get(len(stages), forward + backward)
    delta = deltas.encoded_size(config.compression.deltas, max(stage.size for stage in spec.stages))
    # A replica sends its delta out in slices, then its reduced slice to everyone: just under twice the delta.
    links = [
        LinkReport(megabits, megabits * 125_000 / upload if upload else None, 2 * delta / (megabits * 125_000))
        for megabits in UPLINKS_MBIT
    ]
    return Report(
        name=config.name,
        family=spec.config["model_type"],
        parameters=sum(stage.parameters for stage in stages),
        trained_parameters=sum(stage.size for stage in spec.stages),
        in_flight=in_flight,
        stages=stages,
        cards=[_fit_card(planner, stages, gigabytes, in_flight) for gigabytes in CARDS_GB],
        activation_bytes=forward,
        gradient_bytes=backward,
        delta_bytes=delta,
        links=links,
    )


def _fit_card(planner: MemoryPlanner, stages: list[StageReport], gigabytes: int, in_flight: int) -> CardReport:
    room, count = gigabytes * _GB - _RESERVED, len(stages)
    spans = [
        (lo, hi)
        for lo in range(count)
        for hi in range(lo + 1, count + 1)
        if any(planner.plan(lo, hi, in_flight, recompute).device <= room for recompute in (True, False))
    ]
    if not spans:
        return CardReport(gigabytes, None, False, 0, None)
    cards = {0: 0}  # the fewest cards that reach each boundary
    for lo, hi in spans:
        if lo in cards:
            cards[hi] = min(cards.get(hi, count), cards[lo] + 1)
    lo, hi = max(spans, key=lambda span: stages[span[1] - 1].blocks[1] - stages[span[0]].blocks[0])
    plan = planner.plan(lo, hi, in_flight, recompute=False)
    blocks = stages[lo].blocks[0], stages[hi - 1].blocks[1]
    return CardReport(gigabytes, blocks, plan.device > room, plan.host, cards.get(count))


def _count(value: int) -> str:
    return next((f"{value / unit:.3g}{mark}" for unit, mark in ((1e9, "B"), (1e6, "M")) if value >= unit), f"{value:,}")


def _bytes(value: float) -> str:
    units = ((_GB, "GB"), (1 << 20, "MB"), (1 << 10, "KB"))
    return next((f"{value / unit:,.1f} {mark}" for unit, mark in units if value >= unit), f"{value:.0f} B")


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def render(report: Report) -> RenderableType:
    stages = _table("stage", "blocks", "parameters", "compute", "GPU", "GPU, recomputing", "RAM")
    for index, stage in enumerate(report.stages):
        memory = map(_bytes, (stage.device, stage.recompute_device, stage.host))
        stages.add_row(
            str(index), "{}:{}".format(*stage.blocks), _count(stage.parameters), f"{stage.cost_share:.0%}", *memory
        )

    cards = _table("card", "longest span", "RAM", "cards for the model")
    for card in report.cards:
        span = "no stage fits"
        if card.blocks:
            span = "blocks {}:{}".format(*card.blocks) + (", recomputing" if card.recompute else "")
        cards.add_row(
            f"{card.gigabytes} GB", span, _bytes(card.host) if card.blocks else "-", str(card.cards_to_cover or "-")
        )

    links = _table("uplink", "tokens/s at most", "averaging a stage")
    for link in report.links:
        speed = f"{link.tokens_per_second:,.0f}" if link.tokens_per_second else "no limit"
        links.add_row(f"{link.megabits} Mbit/s", speed, f"{link.averaging_seconds:,.1f} s")

    title = f"{report.name}: {report.family}, {_count(report.parameters)} parameters"
    if report.trained_parameters != report.parameters:
        title += f", {_count(report.trained_parameters)} of them trained"
    parts: list[RenderableType] = [
        Text(title, style="bold"),
        stages,
        Text(f"With {report.in_flight} microbatches in flight. Recomputing activations saves memory."),
        cards,
        Text(
            f"Between two peers, a token takes {_bytes(report.activation_bytes)} forward and "
            f"{_bytes(report.gradient_bytes)} back. A stage's delta is up to {_bytes(report.delta_bytes)} a round."
        ),
        links,
    ]
    if report.cards[-1].cards_to_cover is None:
        advice = "Raise model.stages, lower training.microbatch_size, or fine-tune with model.lora."
        parts.append(Text(f"Some stages fit no card of up to {CARDS_GB[-1]} GB. {advice}", style="yellow"))
    return Group(*parts)
