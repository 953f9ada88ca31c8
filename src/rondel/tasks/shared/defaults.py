"""What all tasks share in settling their options."""

from rondel.errors import RondelError
from rondel.options import Options, ResolvedOptions, flag
from rondel.training.budget import DEFAULT_MINUTES
from rondel.training.optimizer import RATES

# What two cores multiply and add in a minute of training. Default sizes rest on this constant,
# not on a measurement, so that a command makes the same network on every machine.
_WORK_A_MINUTE = 4e12
_SHARED = {
    "cell": "lstm",
    "layers": 1,
    "dropout": 0.0,
    "seed": 0,
    "clip": 1.0,
    "optimizer": "adamw",
    "weight_decay": 0.01,
}


def with_defaults(options: Options, **defaults: object) -> ResolvedOptions:
    """Fills in a task's defaults, then the shared ones. It must give hidden, batch_size and lr."""
    if options.optimizer in RATES:
        if options.weight_decay:
            raise RondelError(f"--weight-decay is for adamw, not for {options.optimizer}")
        defaults |= {"lr": RATES[options.optimizer], "weight_decay": 0.0}
    if options.skip:
        defaults.setdefault("layers", 2)
    resolved = ResolvedOptions.of(options.otherwise(**_SHARED | defaults))
    if resolved.merge and not resolved.bidirectional:
        raise RondelError("--merge joins two directions, so it needs --bidirectional")
    if resolved.skip and resolved.layers == 1:
        raise RondelError("--skip connects layers, so it needs --layers 2 or more")
    return resolved


def work_budget(options: Options) -> float:
    """Returns the multiply-adds that default sizes may count on."""
    return _WORK_A_MINUTE * (options.minutes or DEFAULT_MINUTES)


def refuse_for_numbers(options: Options, inputs: str, *names: str) -> None:
    """Refuses these options, which are for `inputs` such as texts."""
    for name in names:
        if getattr(options, name):
            raise RondelError(
                f"{flag(name)} is for {inputs}, and the inputs here are numbers; see --text"
            )
