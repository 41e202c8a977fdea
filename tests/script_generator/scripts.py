"""Draws a training script from a seed, and writes it as Python."""

import random
import re
from dataclasses import dataclass, replace
from textwrap import indent

from script_generator.states import STORABLE, UNSTORABLE, State

HARMLESS = (
    "comment",
    "print",
    "new metric",
    "logged timing",
    "log interval",
    "more workers",
    "renamed temporary",
)
HARMFUL = ("edited loss", "other data", "edited first value")
ADDED_METRICS = ("largest", "seconds")
_UNSTORABLE_SHARE = 0.03
_LAYOUTS = (
    "module",
    "function",
    "method",
    "method for each epoch",
    "function for each epoch",
    "globals",
    "closure",
)
_HOMES = {
    "helper module": "helpers.{}",
    "class attribute": "Shared.{}",
    "namespace": "args.{}",
    "dict": "store['{}']",
    "callback": "callback.{}",
}
_WRAPPERS = ("{}", "{}", "tqdm({})", "bar")
_COUNTING_WRAPPERS = ("enumerate({})", "enumerate({}, 1)", "enumerate(tqdm({}))", "tqdm(enumerate({}))")
_OPTIMIZERS = (
    "SGD({}, lr=0.02, momentum=0.9)",
    "Adam({}, lr=0.01)",
    "AdamW({}, lr=0.01)",
    "RMSprop({}, lr=0.003, momentum=0.5)",
)
_DATA = {
    "tensors": "TensorDataset(ROWS[:, :4], ROWS[:, 4:])",
    "list": "[(row[:4], row[4:]) for row in ROWS]",
    "own data set": "Points(ROWS)",
}
_VARIABLE = re.compile(r"\$(\w+)")
_HEAD = """\
import argparse, copy, datetime, enum, heapq, itertools, math, random, time
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from tqdm import tqdm

import helpers
import onward
from script_generator.probes import may_die, report

parser = argparse.ArgumentParser()
parser.add_argument("--log-interval", type=int, default={interval})
args = parser.parse_args()
random.seed({seed})
np.random.seed({seed})
torch.manual_seed({seed})
EPOCHS = {epochs}
ROWS = torch.randn({rows}, 5, generator=torch.Generator().manual_seed({data_seed}))
VALID = torch.randn(8, 5)
store = {{}}


class Shared:
    pass


class Points(Dataset):
    def __init__(self, rows):
        self.rows, self.scale, self.shift = rows, 1.0, 0.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row[:4] * self.scale + self.shift + 0.01 * torch.randn(4), row[4:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = nn.Linear(4, 6), nn.Dropout(0.1), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.drop(torch.tanh(self.body(x))))
"""


@dataclass(frozen=True)
class Script:
    """Describes one script, which names only its model and optimizer."""

    seed: int
    states: tuple[tuple[State, str], ...]
    """Each with its home, which is one of `_HOMES` or "variable"."""
    layout: str
    has_epochs: bool
    has_slices: bool
    wrapper: str
    data: str
    optimizer: str
    epochs: int
    steps_per_epoch: int
    save_every: int
    log_every: int
    uses_with: bool
    edits: tuple[str, ...] = ()

    @property
    def is_storable(self):
        return all(state in STORABLE for state, _ in self.states)

    @property
    def log_interval(self):
        return 2 if "log interval" in self.edits else 5

    def possible_edits(self, edits):
        has_first = any(state.first for state, _ in self.states)
        return [edit for edit in edits if has_first or edit != "edited first value"]

    def edited(self, edits):
        return replace(self, edits=tuple(edits))

    def files(self):
        return _Writer(self).files()

    def __str__(self):
        states = ", ".join(f"{state.name} ({home})" for state, home in self.states)
        shape = ("epochs" if self.has_epochs else "flat") + " with slices" * self.has_slices
        return f"{self.layout}, {shape}, {self.wrapper.format('batches')}: {states}"


def draw_script(seed):
    chance = random.Random(f"script {seed}")
    layout = chance.choice(_LAYOUTS)
    has_epochs = "each epoch" in layout or chance.random() < 0.65
    states = []
    for state in chance.sample(STORABLE, chance.randint(2, 6)):
        if not any(map(state.clashes_with, states)) and (has_epochs or not (state.top or state.end)):
            states.append(state)
    if chance.random() < _UNSTORABLE_SHARE:
        states.append(chance.choice(UNSTORABLE))
    needs = {need for state in states for need in state.needs}
    steps_per_epoch = chance.randint(4, 6)
    return Script(
        seed=seed,
        states=tuple((state, _draw_home(chance, state)) for state in states),
        layout=layout,
        has_epochs=has_epochs,
        has_slices=chance.random() < 0.25,
        wrapper=chance.choice(_COUNTING_WRAPPERS + _WRAPPERS * 2 * ("enumerate" not in needs)),
        data="own data set" if "own data set" in needs else chance.choice(list(_DATA)),
        optimizer=chance.choice(_OPTIMIZERS),
        epochs=chance.randint(3, 4),
        steps_per_epoch=steps_per_epoch,
        save_every=chance.choice([2, 3, 4, 5, 7, steps_per_epoch]),
        log_every=chance.choice([1, 1, 3]),
        uses_with=chance.random() < 0.5,
    )


def _draw_home(chance, state):
    # A callback sees the model, but none of the step's own variables.
    fits_a_callback = state.after and not re.search(
        r"\b(loss|inputs|outputs|targets|i|tic|restarts)\b|\$optimizer", state.after
    )
    homes = [home for home in _HOMES if fits_a_callback or home != "callback"]
    return "variable" if chance.random() < 0.55 else chance.choice(homes)


def _block(head, *body):
    return f"{head}\n{indent(_lines(*body) or 'pass', '    ')}"


def _lines(*parts):
    return "\n".join(filter(None, parts))


class _Writer:
    """Writes the files of one script."""

    def __init__(self, script):
        self._script = script
        self._states = [state for state, _ in script.states]
        if "edited first value" in script.edits:
            at = next(at for at, state in enumerate(self._states) if state.first)
            state = self._states[at]
            self._states[at] = replace(state, init=state.init.replace(*state.first, 1))
        own = "self.{}" if script.layout.startswith("method") else "{}"
        self._places = {name: own.format(name) for name in ("model", "optimizer", "data")}
        for state, home in script.states:
            for name in _VARIABLE.findall(state.init):
                self._places.setdefault(name, _HOMES.get(home, own).format(name))
        self._in_callback = {state.name for state, home in script.states if home == "callback"}

    def files(self):
        script = self._script
        head = _HEAD.format(
            seed=script.seed,
            epochs=script.epochs,
            rows=4 * script.steps_per_epoch,
            data_seed=int("other data" in script.edits),
            interval=script.log_interval,
        )
        definitions = dict.fromkeys(state.definitions.strip() for state in self._states)
        parts = [head.strip(), *definitions, self._callback(), self._program()]
        text = _VARIABLE.sub(lambda match: self._places[match[1]], "\n\n\n".join(filter(None, parts)))
        if "renamed temporary" in script.edits:
            text = re.sub(r'(?<!")\boutputs\b', "predictions", text)
        comment = "# Try a larger model next.\n\n" * ("comment" in script.edits)
        return {"train.py": f"{comment}{text}\n", "helpers.py": '"""Holds what the script shares."""\n'}

    def _code(self, place, is_wanted=lambda state: True):
        return _lines(*(getattr(state, place) for state in self._states if is_wanted(state)))

    def _callback(self):
        if not self._in_callback:
            return ""
        code = self._code("after", lambda state: state.name in self._in_callback)
        code = code.replace("$model", 'run.tracked["model"]')
        method = _block("def on_step_end(self, run):", _VARIABLE.sub(r"self.\1", code))
        return _block("class Hook(onward.Callback):", method) + "\n\n\ncallback = Hook()"

    def _program(self):
        layout = self._script.layout
        setup = _lines(
            f"$data = {_DATA[self._script.data]}",
            "$model = Net()",
            f"$optimizer = torch.optim.{self._script.optimizer.format('$model.parameters()')}",
            self._code("init"),
        )
        names = ", ".join(name for name, place in self._places.items() if name == place)
        if layout == "module":
            return _lines(setup, self._run(self._loop()))
        if layout == "function":
            return _block("def main():", setup, self._run(self._loop())) + "\n\n\nmain()"
        if layout == "function for each epoch":
            function = _block(f"def train(run, epoch, {names}):", self._inner(), f"return loss, {names}")
            call = f"loss, {names} = train(run, epoch, {names})"
            return _lines(function, _block("def main():", setup, self._run(self._loop(call))), "main()")
        if layout == "method":
            return self._trainer(setup, self._run(self._loop()))
        if layout == "method for each epoch":
            method = _block("def train(self, run, epoch):", self._inner(), "return loss")
            return self._trainer(setup, self._run(self._loop("loss = self.train(run, epoch)")), method)
        declaration = f"{'global' if layout == 'globals' else 'nonlocal'} {names}"
        if self._script.has_epochs:
            function = _block("def train(run, epoch):", declaration, self._inner(), "return loss")
            body = _lines(setup, function, self._run(self._loop("loss = train(run, epoch)")))
        else:
            body = _lines(
                setup, _block("def train(run):", declaration, self._loop()), self._run("train(run)")
            )
        return body if layout == "globals" else _block("def main():", body) + "\n\n\nmain()"

    def _trainer(self, setup, fit, method=""):
        methods = _block("def __init__(self):", setup), method, _block("def fit(self):", fit)
        return _block("class Trainer:", *methods) + "\n\n\nTrainer().fit()"

    def _run(self, loop):
        script = self._script
        options = f"save_every={script.save_every}, log_every={script.log_every}"
        options += ", hook=callback" * bool(self._in_callback)
        run = f'onward.Run("run", model=$model, optimizer=$optimizer, {options})'
        results = "".join(f"    {state.name!r}: {state.result},\n" for state in self._states)
        return _lines(
            _block(f"with {run} as run:", loop) if script.uses_with else f"run = {run}\n{loop}",
            'may_die("after the loop")',
            f"report(weights=$model, log_interval=args.log_interval, **{{\n{results}}})",
        )

    def _loop(self, call=None):
        """Give the whole loop. With a `call`, that stands for the batches and what must be beside them."""
        if not self._script.has_epochs:
            return self._batches()

        def is_outer(state):
            return "one frame" not in state.needs

        return _block(
            "for epoch in run.epochs(EPOCHS):",
            "$model.train()",
            self._code("top", is_outer),
            'may_die("top of an epoch", epoch)',
            call or self._inner(),
            self._code("end", is_outer),
            'may_die("end of an epoch", epoch)',
        )

    def _inner(self):
        def is_inner(state):
            return "one frame" in state.needs

        return _lines(self._code("top", is_inner), self._batches(), self._code("end", is_inner))

    def _batches(self):
        script, edits = self._script, self._script.edits
        options = (
            "batch_size=4"
            + ", epochs=EPOCHS" * (not script.has_epochs)
            + ", workers=1" * ("more workers" in edits)
        )
        source = (
            f"run.steps($data, {options}, slices=2)"
            if script.has_slices
            else f"run.batches($data, {options})"
        )
        item = "step" if script.has_slices else "(inputs, targets)"
        has_bar = script.wrapper == "bar"
        has_scaler = any(state.name == "scaler" for state in self._states)
        forward = _lines(
            self._code("before"),
            "outputs = $model(inputs)",
            f"loss = F.{'l1_loss' if 'edited loss' in edits else 'mse_loss'}(outputs, targets)",
            self._code("term"),
            "$scaler.scale(loss).backward()" if has_scaler else "loss.backward()",
            "run.log(loss=loss)",
        )
        update = "$scaler.step($optimizer)\n$scaler.update()" if has_scaler else "$optimizer.step()"
        update += "\n$optimizer.zero_grad()"
        if any(state.name == "accumulation" for state in self._states):
            update = _block("if $micro_step % 3 == 2:", update)
        loop = _block(
            f"for {'i, ' * ('enumerate' in script.wrapper)}{item} in {script.wrapper.format(source)}:",
            'may_die("start of a step", run.step)',
            "started = time.perf_counter()" * ("logged timing" in edits),
            _block("for inputs, targets in step:", forward) if script.has_slices else forward,
            update,
            self._code("after", lambda state: state.name not in self._in_callback),
            "bar.set_postfix(loss=loss.item())" * has_bar,
            "if run.step % args.log_interval == 0:\n    print(run.step, loss.item())",
            'print("outputs", outputs.mean().item())' * ("print" in edits),
            "run.log(largest=outputs.abs().max())" * ("new metric" in edits),
            "run.log(seconds=time.perf_counter() - started)" * ("logged timing" in edits),
            'may_die("end of a step", run.step)',
        )
        return _lines(f"bar = tqdm({source})" * has_bar, loop)
