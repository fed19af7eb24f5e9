"""The command that writes a dataset."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uwcql.cli import display
from uwcql.cli.failures import reporting_errors
from uwcql.cli.options import EnvOption, EpisodesOption
from uwcql.support import defaults


@reporting_errors("train")
def collect(
    policy: Annotated[str, Argument(help="A policy file, a server's HOST:PORT, or 'random'.")] = defaults.POLICY_FILE,
    out: Annotated[Path, Option(help="The dataset folder to write.")] = Path(defaults.COLLECTED_DATASET),
    env: EnvOption = None,
    episodes: EpisodesOption = defaults.COLLECTED_EPISODES,
    noise: Annotated[float, Option(help="Gaussian action noise; 1 is half the action range.")] = defaults.ACTION_NOISE,
    seed: Annotated[int, Option(help="Equal seeds give equal datasets.")] = defaults.SEED,
) -> None:
    """Roll a policy, or random actions, into a Minari dataset."""
    from uwcql.trainer.data.collecting import collect

    folder = collect(policy, out, env, episodes, noise, seed)
    print(f"Wrote {folder}")
    print(display.next_command("train", folder, *display.env_option(env)))
