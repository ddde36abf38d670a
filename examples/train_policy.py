"""Train a policy on a Gymnasium task with RAT, another natural-gradient method, or PPO.

    python examples/train_policy.py --env HalfCheetah-v5 --algo rat --steps 1000000 --out runs/rat

The directory gets settings.json, progress.csv, progress.png and checkpoint.pt. `--resume` continues
from there. Read policy/trainer.py for the loop, and policy/methods.py for the updates.
"""

import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

try:
    from policy import checkpoint, progress, ranks
    from policy.errors import UsageError
    from policy.evaluation import evaluate
    from policy.settings import parse, unreadable
    from policy.trainer import Trainer
    from tqdm import tqdm
except ModuleNotFoundError as error:
    sys.exit(f"{error}. This example needs the rl extra: pip install '.[rl]'")


@contextlib.contextmanager
def noting_interrupts() -> Iterator[list[int]]:
    """Lets the present rollout finish, so that the state is whole. A second Ctrl-C does not."""
    noted: list[int] = []

    def note(number: int, _: object) -> None:
        if noted and number == signal.SIGINT:
            raise KeyboardInterrupt
        noted.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def train(trainer: Trainer, out: Path, interrupts: list[int]) -> None:
    settings, history, writes = trainer.settings, trainer.history, ranks.rank() == 0
    written = logged = 0  # a resumed run rewrites the logs, which may be ahead of the checkpoint
    done = trainer.step >= settings.steps
    if done and writes:
        print(f"The run already has {trainer.step:,} steps. Raise --steps to go on.")
    elif writes:
        progress.write_settings(out / "settings.json", settings)
    with tqdm(
        total=settings.total_steps,
        initial=trainer.step,
        unit="step",
        unit_scale=True,
        disable=not writes,
    ) as bar:
        while not done:
            row = trainer.iterate()
            bar.set_postfix({"return": row["mean_return"], "kl": row["kl"]}, refresh=False)
            bar.update(settings.rollout_steps)
            done = any(ranks.gather(bool(interrupts))) or trainer.step >= settings.steps
            if done or len(history) % settings.save_every == 0:
                state = trainer.state_dict()
                if writes:
                    checkpoint.save(out, state)
                if writes and settings.tensorboard:
                    progress.write_events(out / "tensorboard", history, logged)
                    logged = len(history)
            if writes:
                progress.write(out / "progress.csv", history, written)
                written = len(history)
    if writes:
        progress.plot(out / "progress.png", history, f"{settings.algo} on {settings.env}")
        if trainer.step < settings.steps:
            sys.exit(f"Interrupted, and saved at step {trainer.step:,}. Add --resume to go on.")


def main(arguments: Sequence[str] | None = None) -> None:
    settings, out, saved = parse(arguments)
    try:
        if saved is not None and settings.evaluate:
            return print(evaluate(settings, saved))
        trainer = Trainer(settings)
        if saved is not None:
            trainer.load_state_dict(saved)
    except KeyError as error:
        if saved is None:
            raise
        raise unreadable(out, error) from None
    with noting_interrupts() as interrupts:
        train(trainer, out, interrupts)


if __name__ == "__main__":
    try:
        with ranks.joined():
            main()
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted, with no new checkpoint.")
