"""The command line."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from policy import checkpoint, ranks
from policy.errors import UsageError


def option(default: Any, text: str, *choices: str, low: float = 0, high: float = math.inf) -> Any:
    """A setting with its help text, and either its choices or its range."""
    metadata = {"help": text, "choices": choices or None, "range": (low, high)}
    return dataclasses.field(default=default, metadata=metadata)


def switch(text: str) -> Any:
    """A setting that is off until its flag is given."""
    return option(default=False, text=text)


def by_method(name: str, text: str, *choices: str, **bounds: float) -> Any:
    """A setting whose default is in `DEFAULTS`."""
    rat, others = DEFAULTS[name]
    return option(None, f"{text} (default: {rat} for rat, or else {others})", *choices, **bounds)


# For RAT, and for the other methods. RAT's trust region does the work of a clip and a schedule.
# Its minibatches are small, since a solve's cost for each sample grows with their size.
DEFAULTS: dict[str, tuple[Any, Any]] = {
    "lr": (0.1, 0.05),
    "max_kl": (2e-4, 1e-3),
    "clip": ("none", "step"),
    "schedule": ("constant", "kl"),
    "horizon": (64, 256),
    "epochs": (2, 4),
    "damping": (1.0, 0.1),
    "gamma": (0.99, 0.999),
    "first_std": (0.5, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    env: str = option("HalfCheetah-v5", "a Gymnasium task with Box or Discrete actions")
    algo: str = option("rat", "the actor's update", "rat", "diag", "fvp", "kfac", "ekfac", "ppo")
    steps: int = option(1_000_000, "environment steps, rounded up to whole rollouts", low=1)
    seed: int = option(0, "of the weights, the actions and the environments", high=2**32)
    device: str = option("cpu", "where the networks run")
    threads: int = option(0, "CPU threads for torch; 0 leaves its default", high=4096)
    save_every: int = option(10, "rollouts between checkpoints", low=1)
    evaluate: int = option(0, "episodes to play with the policy in --out, in place of training")
    tensorboard: bool = switch("also write the rows of progress.csv for TensorBoard")
    episodes: int = option(0, "latest episodes in the mean return; 0 takes --envs", high=10**6)

    hidden: int = option(256, "width of the two hidden layers", low=1)
    shared: bool = switch("rat, ppo: one trunk for actor and critic")
    value_loss: str = option(
        "adam",
        "rat with --shared: the value loss has its own Adam, or joins the actor's step",
        *("adam", "joint"),
    )
    anchor: float = option(1.0, "--value-loss adam: weight of the KL that its steps cause")
    # Its range is inside the clamp of --state-std, beyond which there is no gradient.
    first_std: float = by_method("first_std", "of continuous actions, 0.01 to 7", low=0.01, high=7)
    state_std: bool = switch("let the log-std depend on the state")
    flatten: bool = switch("give images to the MLP, and not to a CNN")
    actions: str = option("clip", "how continuous actions are kept in bounds", "clip", "tanh")
    max_observation: float = option(10.0, "clamp of the normalised observations")
    envs: int = option(32, "environments stepped together, on each rank", low=1)
    horizon: int = by_method("horizon", "steps of each environment in a rollout", low=1)
    gamma: float = by_method("gamma", "discount", high=1)
    gae_lambda: float = option(0.95, "decay of the advantage estimate", high=1)
    epochs: int = by_method("epochs", "passes over a rollout", low=1)
    minibatches: int = option(8, "updates a pass", low=1)

    normalize: str = option(
        "advantage",
        "divide centred advantages by the root mean square of: themselves; ratio x advantage; "
        "themselves, times the mean ratio",
        *("advantage", "objective", "ratio"),
    )
    min_ratio: float = option(0.1, "lower clamp of the importance ratio", high=1)
    max_ratio: float = option(10.0, "upper clamp of the importance ratio", low=1)
    entropy: float = option(0.0, "weight of the entropy bonus")
    damping: float = by_method("damping", "added to the Fisher matrix", low=1e-12)
    max_norm: float = option(0.5, "clip of the actor's gradient")
    clip: str = by_method(
        "clip",
        "what --max-norm clips: the step; for diag, kfac and ekfac, the gradient before it is "
        "preconditioned; or nothing",
        *("step", "gradient", "none"),
    )
    lr: float = by_method("lr", "first rate of the actor's SGD; ppo has --ppo-lr")
    momentum: float = option(0.0, "diag, fvp, kfac, ekfac: of the actor's SGD", high=1)
    min_lr: float = option(1e-4, "lowest rate of the actor")
    max_lr: float = option(0.0, "highest rate of the kl schedule; 0 takes the first rate")
    schedule: str = by_method("schedule", "of the actor's rate", "kl", "cosine", "constant")
    target_kl: float = option(0.008, "the kl schedule acts above twice and below half of this")
    critic_lr: float = option(1e-3, "rate of the critic's own Adam")
    critic_max_norm: float = option(5.0, "clip of the critic's gradient in its own Adam")

    memory: str = option("kaczmarz", "rat: of earlier steps", "gradient", "none", "kaczmarz")
    log_std_rate: float = option(0.2, "rat: rate of the log-std, as a share of --lr")
    cg_iterations: int = option(10, "fvp: conjugate-gradient steps", low=1)
    rescale: str = option(
        "fisher",
        "fvp: multiply the step by min(limit / q, 1), with q its squared Fisher or L2 norm, or "
        "give it unit Fisher norm",
        *("fisher", "l2", "unit"),
    )
    limit: float = option(0.5, "fvp: see --rescale")
    decay: float = option(0.95, "kfac, ekfac: of the running averages", high=1)
    refresh: int = option(10, "kfac, ekfac: updates between eigendecompositions", low=1)
    max_kl: float = by_method("max_kl", "rat, kfac, ekfac: cap on a step's predicted KL, or inf")
    ppo_lr: float = option(1e-3, "ppo: first rate of the actor's Adam")
    ppo_clip: float = option(0.2, "ppo: clip range of the ratio")

    def __post_init__(self) -> None:
        for name, (rat, others) in DEFAULTS.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, rat if self.algo == "rat" else others)
        for field in dataclasses.fields(self):
            value, (low, high) = getattr(self, field.name), field.metadata["range"]
            if not isinstance(value, str) and not low <= value <= high:
                raise UsageError(f"{flag(field.name)} must be in [{low}, {high}], not {value}")
        if self.batch_size < 2 * self.minibatches:
            raise UsageError("--envs times --horizon must give each of --minibatches two samples")
        if self.algo == "rat" and not self.max_kl:
            raise UsageError("--max-kl must be positive; inf turns it off")
        if self.evaluate and ranks.count() > 1:
            raise UsageError("--evaluate runs without torchrun")
        if self.clip == "gradient" and self.algo not in ("diag", "kfac", "ekfac"):
            raise UsageError("--clip gradient goes only with --algo diag, kfac or ekfac")

    @property
    def is_joint(self) -> bool:
        """Whether the actor's optimizer trains the critic too."""
        return self.shared and (self.algo == "ppo" or self.value_loss == "joint")

    @property
    def batch_size(self) -> int:
        return self.envs * self.horizon

    @property
    def rollout_steps(self) -> int:
        return self.batch_size * ranks.count()

    @property
    def total_steps(self) -> int:
        return math.ceil(self.steps / self.rollout_steps) * self.rollout_steps


def published(algo: str) -> dict[str, Any]:
    """Where the settings of RAT's authors differ from the defaults."""
    # Their rate is 0.01. SGD's momentum sums the steps, so a tenth of it moves as far.
    kronecker = {"lr": 1e-3, "max_lr": 0.05, "damping": 1e-3, "momentum": 0.9, "clip": "gradient"}
    rat = {"lr": 0.05, "max_kl": math.inf, "clip": "step", "schedule": "kl"}
    rat |= {"memory": "gradient", "value_loss": "joint", "log_std_rate": 1.0}
    rat |= {"horizon": 256, "epochs": 4, "damping": 0.1, "gamma": 0.999, "first_std": 1.0}
    own: dict[str, Any] = {
        "rat": rat,
        "kfac": kronecker,
        "ekfac": kronecker,
        "fvp": {"clip": "none"},
    }
    return {"actions": "tanh", "max_observation": 5.0, "episodes": 100, **own.get(algo, {})}


def with_algo(*names: str) -> tuple[str, Callable[[Settings], bool]]:
    return f"--algo {' or '.join(names)}", lambda s: s.algo in names


NATURAL = "rat", "diag", "fvp", "kfac", "ekfac"
# The flags that only some runs read, and what those runs have.
NEEDS: dict[tuple[str, ...], tuple[str, Callable[[Settings], bool]]] = {
    ("shared",): with_algo("rat", "ppo"),
    ("lr", "damping"): with_algo(*NATURAL),
    ("momentum",): with_algo(*NATURAL[1:]),
    ("memory", "log_std_rate"): with_algo("rat"),
    ("max_kl",): with_algo("rat", "kfac", "ekfac"),
    ("cg_iterations", "rescale", "limit"): with_algo("fvp"),
    ("decay", "refresh"): with_algo("kfac", "ekfac"),
    ("ppo_lr", "ppo_clip"): with_algo("ppo"),
    ("limit",): ("--rescale fisher or l2", lambda s: s.rescale != "unit"),
    ("value_loss",): ("--algo rat --shared", lambda s: s.algo == "rat" and s.shared),
    ("anchor",): ("--shared --value-loss adam", lambda s: s.shared and not s.is_joint),
    ("critic_lr", "critic_max_norm"): ("a critic that has its own Adam", lambda s: not s.is_joint),
    ("max_norm",): ("--clip step or gradient", lambda s: s.clip != "none"),
    ("target_kl", "max_lr"): ("--schedule kl", lambda s: s.schedule == "kl"),
    ("min_lr",): ("--schedule kl or cosine", lambda s: s.schedule != "constant"),
    ("min_ratio", "max_ratio"): (
        "another --algo than ppo, or another --normalize",
        lambda s: s.algo != "ppo" or s.normalize != "advantage",
    ),
}

# What may differ when a run is resumed.
FREE = {"steps", "device", "threads", "save_every", "evaluate", "tensorboard"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a policy with RAT, another natural-gradient method, or PPO.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="directory for the results")
    add("--resume", action="store_true", help="continue the run in --out")
    add("--published", action="store_true", help="start from the settings of RAT's authors")
    for field in dataclasses.fields(Settings):
        kind: dict[str, Any] = {"type": field.type, "choices": field.metadata["choices"]}
        if field.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        default = "" if field.name in DEFAULTS else f" (default: {field.default})"
        add(flag(field.name), help=field.metadata["help"] + default, **kind)
    return parser


def parse(arguments: Sequence[str] | None) -> tuple[Settings, Path, dict[str, Any] | None]:
    """The settings, the output directory and, with --resume or --evaluate, its checkpoint."""
    given = vars(make_parser().parse_args(arguments))
    out = given.pop("out")
    start: dict[str, Any] = {"target_kl": 0.01} if given.get("shared") else {}
    saved = None
    if given.pop("resume", False) or given.get("evaluate"):
        try:
            saved = checkpoint.load(out)
            start = {f.name: saved["settings"][f.name] for f in dataclasses.fields(Settings)}
        except Exception as error:  # a damaged file can raise anything
            raise unreadable(out, error) from None
    elif os.path.exists(out / checkpoint.NAME):  # Path.exists can raise.
        raise UsageError(f"{out} holds a run; add --resume, or choose another --out")
    typed = {name for name, value in given.items() if value is not False}
    if given.pop("published", False):
        # A saved run keeps its method's own settings.
        given = published("" if saved else given.get("algo", Settings.algo)) | given
    free = FREE | {"seed"} if given.get("evaluate") else FREE
    for name in given.keys() - free if saved else ():
        if given[name] != start[name]:
            raise UsageError(
                f"the run in {out} has {flag(name)} {start[name]}, which cannot change"
            )
    settings = Settings(**start | given)
    if "max_norm" in typed and "clip" not in typed and settings.clip == "none" and not saved:
        settings = dataclasses.replace(settings, clip="step")
    for names, (needed, holds) in NEEDS.items():
        if (idle := typed.intersection(names)) and not holds(settings):
            raise UsageError(f"{flag(min(idle))} goes only with {needed}")
    first = settings.ppo_lr if settings.algo == "ppo" else settings.lr
    if "max_lr" in typed and 0 < settings.max_lr < first:
        raise UsageError(f"--max-lr must be at least the first rate, {first}")
    return settings, out, saved


def unreadable(out: Path, error: Exception) -> UsageError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
    return UsageError(f"cannot resume or evaluate {out / checkpoint.NAME}: {cause}")
