"""Chooses a run's seed, and leaves the global generators to the script when the run is over."""

from dataclasses import dataclass, field

from onward import script_seeds
from onward.checkpoint.manifest import Manifest, SeedOrigin
from onward.data.splits import remake_splits
from onward.metrics.progress import say
from onward.script_seeds import ScriptSeed


@dataclass
class RunSeed:
    """A run's seed, with the script's at its first start. A run from format 1 has only the former."""

    value: int
    origin: SeedOrigin | None
    _script: ScriptSeed = field(default=ScriptSeed(0), init=False)

    @classmethod
    def choose(cls, asked: int | None, script: ScriptSeed, stored: Manifest | None) -> "RunSeed":
        """Take the seed that was asked for, else the stored one, else the script's."""
        fresh = SeedOrigin(script=script.value, given=script.given, **script.unseeded._asdict())
        if stored is None:
            return cls(script.value if asked is None else asked, fresh)
        was, origin = stored.identity["seed"], stored.seed_origin
        if asked is not None:
            return cls(asked, origin if asked == was else fresh)
        # The trainer of format 1 did not heed the script's seed.
        given = origin.given if origin else script.given if "task" in stored.identity else was
        if script.is_binding and script.given != given and script.value != was:
            return cls(script.value, fresh)
        if origin and None not in (given, script.given) and script.given != given:
            say(
                f"The script now seeds with {script.given}, and the run began under {given}. It keeps its "
                "own seed. To train with the new one, use another folder."
            )
        return cls(was, origin)

    @property
    def was_left_to_chance(self) -> bool:
        """Whether the script may have drawn from a generator without a seed, at the run's first start."""
        origin = self.origin
        return bool(origin and (origin.torch_seed or origin.numpy_entropy or origin.random_state))

    def remake_splits(self, script: ScriptSeed) -> None:
        """Give a script that set no seed the splits that it made at the run's first start."""
        now, first = script.unseeded.torch_seed, self.origin.torch_seed if self.origin else None
        if now is not None and first is not None and now != first and (count := remake_splits(now, first)):
            say(
                f"The script split its data with no seed, so {count} Subset{'s' * (count > 1)} got "
                "the indices of the first start back."
            )

    def begin(self, script: ScriptSeed, is_named: bool) -> None:
        """Seed the code before the loop. It must draw the same at a restart, though the seed may change."""
        self._script = script
        self.settle(self.value)
        script_seeds.seed_for_script(self.value if is_named else self._script_value, "start")

    def settle(self, value: int) -> None:
        """Take `value`, and have the script's next run get another seed, the same after a restart."""
        self.value = value
        script_seeds.pass_on(value, self._script._replace(value=self._script_value))

    def leave_to_script(self, loop: int = 0) -> None:
        """Seed the code after a loop. Runs that share a seed must not all be followed by the same draws."""
        salt = [] if self._script_value == self.value else [self._script_value]
        script_seeds.seed_for_script(self.value, f"end of loop {loop}" if loop else "end", *salt)

    @property
    def _script_value(self) -> int:
        return self.origin.script if self.origin else self.value
