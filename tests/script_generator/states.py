"""The kinds of state that training scripts keep, each as the lines that it adds to a loop."""

from dataclasses import dataclass


@dataclass(frozen=True)
class State:
    """Holds the code of one kind of state. `$name` is a variable that the script may keep anywhere."""

    name: str
    init: str = ""
    top: str = ""
    """At the top of each epoch."""
    before: str = ""
    """Before the forward pass, which reads `inputs`."""
    term: str = ""
    """After `loss` has been computed from `outputs` and `targets`."""
    after: str = ""
    """After the optimizer's step."""
    end: str = ""
    """At the end of each epoch."""
    result: str = "None"
    definitions: str = ""
    first: tuple[str, str] | None = None
    """A part of `init`, and an edit to it."""
    needs: tuple[str, ...] = ()
    """Of "enumerate", "own data set", and "one frame", for plain variables that last through an epoch."""
    excludes: str | None = None
    """At most one state of a script has each such word."""

    def clashes_with(self, other):
        """Tell whether a script with both would fail by itself, as when a copied model is pruned."""
        names = {self.name, other.name}
        needs_its_shape = {"average through .data", "average in a dict", "AveragedModel", "target network"}
        is_excluded = self.excludes is not None and self.excludes == other.excludes
        return is_excluded or ("pruning" in names and bool(names & needs_its_shape))


METER = """
class AverageMeter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.sum, self.count, self.avg = 0.0, 0, 0.0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n
        self.avg = self.sum / self.count
"""
STOPPER = """
class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.best, self.bad_epochs, self.is_stuck = patience, None, 0, False

    def __call__(self, score):
        if self.best is None or score < self.best - 0.05:
            self.best, self.bad_epochs = score, 0
        else:
            self.bad_epochs += 1
        self.is_stuck = self.bad_epochs >= self.patience
"""
PROGRESS = """
@dataclass{options}
class {name}:
    tokens: int = 0
    lowest: float = math.inf
    marks: list = field(default_factory=list)
"""
EMA = """
class Ema:
    def __init__(self, module, decay):
        self.decay = decay
        self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}

    def update(self, module):
        for name, p in module.named_parameters():
            self.shadow[name] = self.decay * self.shadow[name] + (1 - self.decay) * p.detach()
"""
REPLAY = """
Transition = namedtuple("Transition", "x y")


class ReplayMemory:
    def __init__(self, capacity):
        self.memory = deque([], maxlen=capacity)

    def push(self, *fields):
        self.memory.append(Transition(*fields))

    def sample(self, count):
        return random.sample(list(self.memory), count)

    def __len__(self):
        return len(self.memory)
"""
RING = """
class Ring:
    def __init__(self, size):
        self.rows, self.position, self.is_full = np.zeros((size, 4), np.float32), 0, False

    def add(self, row):
        self.rows[self.position] = row
        self.position = (self.position + 1) % len(self.rows)
        self.is_full |= self.position == 0
"""
SMOOTHER = """
def make_smoother(beta):
    value, calls = 0.0, 0

    def smooth(new=None):
        nonlocal value, calls
        if new is not None:
            value, calls = beta * value + (1 - beta) * new, calls + 1
        return value / (1 - beta**calls) if calls else 0.0

    return smooth
"""
NOAM = """
class Noam:
    def __init__(self, inner, warm_up):
        self.inner, self.warm_up, self._step = inner, warm_up, 0

    def step(self):
        self._step += 1
        for group in self.inner.param_groups:
            group["lr"] = 0.05 * min(self._step**-0.5, self._step * self.warm_up**-1.5)
"""
NORMALIZER = """
class RunningMeanStd:
    def __init__(self):
        self.mean, self.var, self.count = np.zeros(4), np.ones(4), 1e-4

    def update(self, rows):
        delta, total = rows.mean(0) - self.mean, self.count + len(rows)
        self.mean = self.mean + delta * len(rows) / total
        self.var = (self.var * self.count + rows.var(0) * len(rows)) / total
        self.count = total
"""
ANNEALED = """
class AnnealedNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.last = 0, None

    def forward(self, x):
        self.calls += 1
        mixed = x if self.last is None else x + self.last / self.calls
        self.last = torch.randn(4)
        return mixed
"""
VALIDATE = """
@torch.no_grad()
def validate(module):
    module.eval()
    score = F.mse_loss(module(VALID[:, :4]), VALID[:, 4:]).item()
    module.train()
    return score
"""


def _scheduler(name, call, place="after", step="step()", definitions=""):
    return State(
        name,
        init=f"$scheduler = torch.optim.lr_scheduler.{call}",
        result="$scheduler.get_last_lr()",
        definitions=definitions,
        excludes="rate",
        **{place: f"$scheduler.{step}"},
    )


def _generator(name, variable, build, draw):
    return State(name, init=f"${variable} = {build}", before=f"inputs = inputs + 0.1 * {draw}", result=draw)


def _dataclass(name, variable, options):
    return State(
        name,
        definitions=PROGRESS.format(name=variable.title(), options=options),
        init=f"${variable} = {variable.title()}()",
        term=f"loss = loss * (1 + ${variable}.tokens / 1000)",
        after=f"${variable}.tokens += inputs.numel()\n"
        f"if loss.item() < ${variable}.lowest:\n"
        f"    ${variable}.lowest = loss.item()\n"
        f"    ${variable}.marks.append(run.step)",
        result=f"${variable}",
    )


NUMBERS = [
    State(
        "counter",
        init="$seen = 0",
        term="loss = loss * min(1.0, ($seen + 1) / 30)",
        after="$seen += 1",
        result="$seen",
        first=("= 0", "= 5"),
    ),
    State(
        "counter that sets the rate",
        init="$iteration = 0",
        before='for group in $optimizer.param_groups:\n    group["lr"] = 0.03 / (1 + 0.1 * $iteration)',
        after="$iteration += 1",
        result="$iteration",
        first=("= 0", "= 3"),
        excludes="rate",
    ),
    State(
        "decay",
        init="$epsilon = 1.0",
        before="inputs = inputs + 0.1 * $epsilon * torch.randn_like(inputs)",
        after="$epsilon = max(0.3, $epsilon * 0.9)",
        result="$epsilon",
        first=("1.0", "0.5"),
    ),
    State(
        "decay at an epoch's top",
        init="$temperature = 2.0",
        top="$temperature *= 0.7",
        term="loss = loss / $temperature",
        result="$temperature",
        first=("2.0", "3.0"),
    ),
    State(
        "growth at an epoch's end",
        init="$beta = 0.1",
        term="loss = loss + $beta * outputs.square().mean()",
        end="$beta = min(1.0, $beta + 0.2)",
        result="$beta",
        first=("0.1", "0.2"),
    ),
    State(
        "sum that is only logged",
        init="$total = 0.0",
        after="$total += loss.item()\nrun.log(total=$total)",
        result="$total",
        first=("0.0", "1.0"),
    ),
    State(
        "sum that is reset at intervals",
        init="$window = 0.0",
        after="$window += loss.item()\nif run.step % 3 == 2:\n    run.log(window=$window / 3)\n"
        "    $window = 0.0",
        result="$window",
    ),
    State(
        "sums of an epoch",
        top="running, correct = 0.0, 0",
        after="running += loss.item() * len(inputs)\ncorrect += (outputs * targets > 0).sum().item()",
        end='run.log("epoch", running=running, correct=correct)',
        needs=("one frame",),
    ),
    State(
        "tensor sum of an epoch",
        top="epoch_loss = torch.zeros(())",
        after="epoch_loss += loss.detach()",
        end='run.log("sums", epoch_loss=epoch_loss)',
        needs=("one frame",),
    ),
    State(
        "smoothed loss that starts as None",
        init="$smooth = None",
        term="loss = loss / (1 + ($smooth or 0))",
        after="$smooth = loss.item() if $smooth is None else 0.9 * $smooth + 0.1 * loss.item()",
        result="$smooth",
    ),
    State(
        "best score and patience",
        definitions=VALIDATE,
        init='$best = float("inf")\n$stale = 0',
        term="loss = loss * 0.5**$stale",
        end="score = validate($model)\nif score < $best - 0.05:\n    $best, $stale = score, 0\nelse:\n"
        "    $stale += 1",
        result="($best, $stale)",
        first=('float("inf")', "0.001"),
    ),
    State(
        "one-time switch",
        init="$has_switched = False",
        after="if not $has_switched and run.step >= 5:\n    $has_switched = True\n"
        "    $model.head.weight.data.mul_(0.5)",
        result="$has_switched",
    ),
    State(
        "switch that flips",
        init="$is_flipped = False",
        before="inputs = -inputs if $is_flipped else inputs",
        after="$is_flipped = not $is_flipped",
        result="$is_flipped",
        first=("False", "True"),
    ),
    State(
        "phase in words",
        init='$phase = "warm"',
        term='loss = loss * (0.5 if $phase == "warm" else 1.0)',
        after='if run.step == 4:\n    $phase = "main"',
        result="$phase",
    ),
    State(
        "value from the epoch's number",
        top="ramp = (epoch + 1) / EPOCHS",
        term="loss = loss * ramp",
        needs=("one frame",),
    ),
    State(
        "value from the weights at an epoch's top",
        top="norm = $model.head.weight.norm().item()\nanchor = $model.head.weight.detach().clone()",
        term="loss = loss / (1 + norm) + ($model.head.weight - anchor).square().sum()",
        needs=("one frame",),
    ),
    State(
        "value drawn at an epoch's top",
        init="$epoch_rng = random.Random(5)",
        top="shift = $epoch_rng.random() + torch.rand(4)",
        before="inputs = inputs + 0.1 * shift",
        result="$epoch_rng.random()",
        needs=("one frame",),
    ),
    State("enumerate", term="loss = loss * (1 + i % 3)", after="run.log(i=i)", needs=("enumerate",)),
    State(
        "enumerate read after the batches",
        top="summed = 0",
        after="summed += loss.item()",
        end='run.log("mean", mean=summed / (i + 1))',
        needs=("enumerate", "one frame"),
    ),
    State(
        "value that is refreshed now and then",
        term="if run.batch_index % 3 == 0:\n    baseline = loss.item()\nloss = loss / (1 + baseline)",
    ),
    State(
        "enum",
        definitions="class Stage(enum.Enum):\n    EARLY = 1\n    LATE = 2",
        init="$stage = Stage.EARLY",
        term="loss = loss * (0.5 if $stage is Stage.EARLY else 1.0)",
        after="if run.step == 3:\n    $stage = Stage.LATE",
        result="$stage",
        first=("EARLY", "LATE"),
    ),
    State(
        "NumPy scalar",
        init="$peak = -np.inf",
        after="$peak = np.maximum($peak, outputs.detach().numpy().max())\nrun.log(peak=float($peak))",
        result="$peak",
    ),
    State(
        "text that grows",
        init='$summary = ""',
        end='$summary += f"{epoch}: {loss.item()}; "',
        result="$summary",
    ),
    State(
        "steps of earlier epochs",
        init="$offset = 0",
        after="run.log(global_step=$offset + i)",
        end="$offset += len($data) // 4",
        result="$offset",
        first=("0", "100"),
        needs=("enumerate",),
    ),
    State(
        "step and rate at an epoch's top",
        top='first_step = run.step\nis_early = run.step < 6\nrate = $optimizer.param_groups[0]["lr"]',
        term="loss = loss * (0.5 if is_early else 1.0)",
        end='run.log("pace", steps=run.step - first_step, rate=rate)',
        needs=("one frame",),
    ),
]

TENSORS = [
    State(
        "hidden state",
        init="$hidden = torch.zeros(4)",
        before="inputs = inputs + $hidden",
        term="$hidden = torch.tanh(0.5 * $hidden + outputs.mean()).detach()",
        result="$hidden",
    ),
    State(
        "hidden pair of an epoch",
        top="memory = (torch.zeros(4), torch.zeros(4))",
        before="memory = tuple(each.detach() for each in memory)\ninputs = inputs + memory[0] - memory[1]",
        term="memory = (torch.tanh(memory[1] + outputs.mean()), 0.5 * memory[0])",
        needs=("one frame",),
    ),
    State(
        "prefetched batch",
        definitions="def get_batch():\n    rows = VALID[torch.randint(len(VALID), (3,))]\n"
        "    return rows[:, :4], rows[:, 4:]",
        init="$X, $Y = get_batch()",
        term="loss = loss + F.mse_loss($model($X), $Y)",
        after="$X, $Y = get_batch()",
        result="($X, $Y)",
    ),
    State(
        "previous batch",
        init="$previous = None",
        before="if $previous is not None:\n    inputs = 0.8 * inputs + 0.2 * $previous.mean(0)",
        after="$previous = inputs",
        result="$previous",
    ),
    State(
        "tensor changed in place",
        init="$center = torch.zeros(4)",
        before="inputs = inputs - $center",
        after="$center.mul_(0.9).add_(inputs.mean(0), alpha=0.1)",
        result="$center",
    ),
    State(
        "array of counts",
        init="$counts = np.zeros(2, dtype=int)",
        term="loss = loss * float((1 + $counts[0]) / (1 + $counts.sum()))",
        after="$counts[int(targets[0] > 0)] += 1",
        result="$counts",
    ),
    State(
        "view of a tensor",
        init="$table = torch.zeros(2, 4)\n$row = $table[1]",
        before="inputs = inputs + $table.sum(0)",
        after="$row.add_(0.01)",
        result="($table, $row)",
    ),
    State(
        "ring buffer",
        definitions=RING,
        init="$ring = Ring(5)",
        before="inputs = inputs + 0.1 * torch.from_numpy($ring.rows.mean(0))",
        after="$ring.add(inputs[0].numpy())",
        result="vars($ring)",
    ),
    State(
        "running normalizer",
        definitions=NORMALIZER,
        init="$normalizer = RunningMeanStd()",
        before="$normalizer.update(inputs.numpy())\ninputs = inputs - torch.tensor($normalizer.mean).float()",
        result="vars($normalizer)",
    ),
    State(
        "queue of features",
        init="$queue = torch.zeros(4, 12)\n$pointer = 0",
        before="inputs = inputs + 0.1 * $queue.mean(1)",
        after="$queue[:, $pointer : $pointer + 2] = inputs[:2].T\n$pointer = ($pointer + 2) % 12",
        result="($queue, $pointer)",
    ),
    State(
        "order with a cursor",
        init="$order = np.arange(8)\n$cursor = 0",
        term="loss = loss + 0.1 * $model(VALID[$order[$cursor : $cursor + 2], :4]).square().mean()",
        after="$cursor += 2\nif $cursor == 8:\n    np.random.shuffle($order)\n    $cursor = 0",
        result="($order, $cursor)",
    ),
    State(
        "number that becomes a tensor",
        init="$summed_outputs = 0",
        after="$summed_outputs += outputs.detach().mean()\nrun.log(summed_outputs=$summed_outputs)",
        result="$summed_outputs",
    ),
    State(
        "large table with few changes",
        init="$visits = np.zeros(20_000)",
        after="$visits[run.step * 7 + 1] += 1\nrun.log(visits=$visits.sum())",
        result="$visits.nonzero()",
    ),
]

CONTAINERS = [
    State("list", init="$losses = []", after="$losses.append(loss.item())", result="$losses"),
    State(
        "list of an epoch",
        top="predicted = []",
        after="predicted.append(outputs.detach())",
        end='run.log("outputs", spread=torch.cat(predicted).std())',
        needs=("one frame",),
    ),
    State(
        "list that is cleared",
        init="$pending = []",
        after="$pending.append(loss.detach())\nif len($pending) == 4:\n"
        "    run.log(pending=torch.stack($pending).mean())\n    $pending.clear()",
        result="$pending",
    ),
    State(
        "dict of lists",
        definitions=VALIDATE,
        init='$history = {"train": [], "valid": []}',
        after='$history["train"].append(loss.item())',
        end='$history["valid"].append(validate($model))',
        result="$history",
    ),
    State(
        "list of dicts",
        init="$records = []",
        end='$records.append({"epoch": epoch, "loss": loss.item()})',
        result="$records",
    ),
    State(
        "defaultdict",
        init="$curves = defaultdict(list)",
        after='$curves["loss"].append(loss.item())\n$curves[f"part {run.step // 4}"].append(run.step)',
        result="$curves",
    ),
    State(
        "defaultdict of an epoch",
        top="sums = defaultdict(float)",
        after='sums["a"] += loss.item()\nsums["b" if run.step % 2 else "c"] += 1',
        end='run.log("parts", **sums)',
        needs=("one frame",),
    ),
    State(
        "Counter and set",
        init="$tally = Counter()\n$visited = set()",
        term="loss = loss * (1 + 0.1 * len($visited) + 0.01 * $tally[0])",
        after="$tally[run.step % 3] += 1\n$visited.add(run.step // 2)",
        result="($tally, $visited)",
    ),
    State(
        "deque",
        init="$recent = deque(maxlen=4)",
        term="loss = loss / (1 + sum($recent) / 4)",
        after="$recent.append(loss.item())",
        result="$recent",
        first=("4", "6"),
    ),
    State(
        "alias",
        init='$trace = []\n$logs = {"trace": $trace}',
        term='loss = loss * (1 + 0.01 * len($logs["trace"]))',
        after="$trace.append(run.step)",
        result='($logs, $logs["trace"] is $trace)',
    ),
    State(
        "alias made in the loop",
        init="$groups = []\n$current = None",
        after="if run.step % 4 == 0 or $current is None:\n    $current = []\n    $groups.append($current)\n"
        "$current.append(run.step)",
        result="$groups",
    ),
    State(
        "replay memory",
        definitions=REPLAY,
        init="$replay = ReplayMemory(6)",
        term="if len($replay) >= 2:\n    old = Transition(*map(torch.stack, zip(*$replay.sample(2))))\n"
        "    loss = loss + F.mse_loss($model(old.x), old.y)",
        after="$replay.push(inputs[0], targets[0])",
        result="$replay.memory",
        first=("6", "9"),
    ),
    State(
        "lists by number",
        init="$by_class = {label: [] for label in range(2)}",
        after="$by_class[int(targets[0] > 0)].append(loss.item())",
        result="$by_class",
    ),
    State(
        "milestones that are used up",
        init="$milestones = [3, 8, 13]\n$factor = 1.0",
        term="loss = loss * $factor",
        after="if $milestones and run.step >= $milestones[0]:\n    $milestones.pop(0)\n    $factor /= 2",
        result="($milestones, $factor)",
    ),
    State(
        "weights of tasks",
        init="$task_weights = [1.0, 1.0]",
        term="loss = loss * $task_weights[run.step % 2]",
        after="$task_weights[run.step % 2] *= 0.9",
        result="$task_weights",
        first=("[1.0, 1.0]", "[2.0, 2.0]"),
    ),
    State(
        "heap",
        init="$hardest = []",
        after="heapq.heappush($hardest, (loss.item(), run.step))\nif len($hardest) > 3:\n"
        "    heapq.heappop($hardest)",
        result="$hardest",
    ),
    State(
        "last few in a list",
        init="$tail = []",
        after="$tail.append(loss.item())\n$tail = $tail[-3:]\nrun.log(tail=np.mean($tail))",
        result="$tail",
    ),
    State(
        "nested defaultdict",
        init="$grid = defaultdict(lambda: defaultdict(lambda: 1.0))",
        after="$grid[run.step // 5][run.step % 2] *= 0.5",
        result="$grid",
    ),
    State(
        "dict that is built anew",
        init='$stats = {"count": 0, "sum": 0.0}',
        after='$stats = {"count": $stats["count"] + 1, "sum": $stats["sum"] + loss.item()}',
        result="$stats",
        first=('"count": 0', '"count": 1'),
    ),
]

OBJECTS = [
    State(
        "meter",
        definitions=METER,
        init="$meter = AverageMeter()",
        after="$meter.update(loss.item(), len(inputs))\nrun.log(average=$meter.avg)",
        result="vars($meter)",
    ),
    State(
        "meter that is reset",
        definitions=METER,
        init="$epoch_meter = AverageMeter()",
        top="$epoch_meter.reset()",
        after="$epoch_meter.update(loss.item())",
        end='run.log("meter", average=$epoch_meter.avg)',
        result="vars($epoch_meter)",
    ),
    State(
        "meters of an epoch",
        definitions=METER,
        top="meters = defaultdict(AverageMeter)",
        after='meters["loss"].update(loss.item())',
        end='run.log("meters", **{name: each.avg for name, each in meters.items()})',
        needs=("one frame",),
    ),
    State(
        "early stopping",
        definitions=STOPPER,
        init="$stopper = EarlyStopping(patience=1)",
        term="loss = loss * (0.1 if $stopper.is_stuck else 1)",
        end="$stopper(loss.item())",
        result="vars($stopper)",
    ),
    _dataclass("dataclass", "progress", ""),
    _dataclass("dataclass with slots", "record", "(slots=True)"),
    State(
        "closure",
        definitions=SMOOTHER,
        init="$smoother = make_smoother(0.8)",
        term="loss = loss / (1 + $smoother())",
        after="$smoother(loss.item())",
        result="$smoother()",
    ),
    State(
        "global of a function",
        definitions="calls = 0\n\n\ndef next_weight():\n    global calls\n    calls += 1\n"
        "    return 1 + calls % 4",
        term="loss = loss * next_weight()",
        result="next_weight()",
    ),
    _generator(
        "torch generator", "noise", "torch.Generator().manual_seed(1)", "torch.randn(4, generator=$noise)"
    ),
    _generator("NumPy generator", "rng", "np.random.default_rng(2)", "float($rng.normal())"),
    _generator("RandomState", "legacy", "np.random.RandomState(3)", "float($legacy.randn())"),
    _generator("random.Random", "dice", "random.Random(4)", "$dice.gauss(0, 1)"),
    State("global generators", before="inputs = inputs * random.uniform(0.9, 1.1) + 0.1 * np.random.rand()"),
    State(
        "attribute of a function",
        definitions="def jitter(x):\n    jitter.calls += 1\n    return x + 0.01 * jitter.calls",
        init="jitter.calls = 0",
        before="inputs = jitter(inputs)",
        result="jitter.calls",
        first=("0", "4"),
    ),
    State(
        "default argument",
        definitions="def remember(value, kept=[]):\n    kept.append(value)\n    return sum(kept) / len(kept)",
        after="run.log(remembered=remember(loss.item()))",
        result="remember(0)",
    ),
    State(
        "generator of an epoch",
        top="sampler = np.random.default_rng(epoch)",
        before="inputs = inputs * float(sampler.uniform(0.8, 1.2))",
        needs=("one frame",),
    ),
]

OPTIMIZATION = [
    _scheduler("StepLR", "StepLR($optimizer, 1, 0.5)", "end"),
    _scheduler("cosine", "CosineAnnealingLR($optimizer, 30)"),
    _scheduler("LambdaLR", "LambdaLR($optimizer, lambda step: min(1, (step + 1) / 8))"),
    _scheduler("OneCycleLR", "OneCycleLR($optimizer, 0.05, total_steps=40)"),
    _scheduler(
        "plateau",
        "ReduceLROnPlateau($optimizer, patience=0, threshold=0.2)",
        "end",
        "step(validate($model))",
        VALIDATE,
    ),
    _scheduler(
        "SequentialLR",
        "SequentialLR($optimizer, [LinearLR($optimizer, 0.1, 1, 5), ExponentialLR($optimizer, 0.9)], [5])",
        definitions="from torch.optim.lr_scheduler import ExponentialLR, LinearLR",
    ),
    State(
        "own scheduler",
        definitions=NOAM,
        init="$noam = Noam($optimizer, 6)",
        after="$noam.step()",
        excludes="rate",
    ),
    State(
        "rate cut at an epoch's top",
        top='if epoch > 0:\n    for group in $optimizer.param_groups:\n        group["lr"] *= 0.5',
        excludes="rate",
    ),
    State(
        "replaced optimizer",
        init="$model.body.requires_grad_(False)",
        top="if epoch == 1:\n    $model.body.requires_grad_(True)\n"
        "    $optimizer = torch.optim.Adam($model.parameters(), lr=0.005)",
        excludes="rate",
    ),
    State(
        "optimizer replaced in an epoch",
        after="if run.step == 6:\n"
        "    $optimizer = torch.optim.SGD($model.parameters(), lr=0.01, momentum=0.8)",
        excludes="rate",
    ),
    State(
        "scaler",
        init='$scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)',
        after="run.log(scale=$scaler.get_scale())",
        result="$scaler",
        excludes="update",
    ),
    State(
        "accumulation",
        init="$micro_step = 0",
        after="$micro_step += 1",
        result="$micro_step",
        excludes="update",
    ),
    State(
        "average through .data",
        init="$teacher = copy.deepcopy($model).requires_grad_(False).eval()",
        term="loss = loss + F.mse_loss(outputs, $teacher(inputs))",
        after="for mean, weight in zip($teacher.parameters(), $model.parameters()):\n"
        "    mean.data.mul_(0.9).add_(weight.data, alpha=0.1)",
        result="$teacher",
    ),
    State(
        "average in a dict",
        definitions=EMA,
        init="$ema = Ema($model, 0.9)",
        after="$ema.update($model)",
        result="$ema.shadow",
    ),
    State(
        "AveragedModel",
        init="$swa = torch.optim.swa_utils.AveragedModel($model)",
        after="$swa.update_parameters($model)",
        result="$swa",
        excludes="buffers",
    ),
    State(
        "target network",
        init="$target = copy.deepcopy($model).eval()",
        term="loss = loss + F.mse_loss(outputs, $target(inputs).detach())",
        after="if run.step % 5 == 4:\n    $target.load_state_dict($model.state_dict())",
        result="$target",
    ),
    State(
        "copy of the best weights",
        init="$lowest = math.inf\n$best_weights = None",
        after="if loss.item() < $lowest:\n    $lowest = loss.item()\n"
        "    $best_weights = copy.deepcopy($model.state_dict())",
        result="$best_weights",
    ),
    State(
        "second model and optimizer",
        init="$critic = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))\n"
        "$critic_optimizer = torch.optim.Adam($critic.parameters(), lr=0.02)",
        term="loss = loss + 0.1 * $critic(outputs).mean()",
        after="$critic_optimizer.zero_grad()\n"
        "($critic(targets).mean() - $critic(outputs.detach()).mean()).backward()\n$critic_optimizer.step()",
        result="$critic",
    ),
    State(
        "learned scalar",
        init="$log_alpha = torch.zeros(1, requires_grad=True)\n"
        "$alpha_optimizer = torch.optim.Adam([$log_alpha], lr=0.05)",
        term="loss = loss * $log_alpha.exp().item()",
        after="$alpha_optimizer.zero_grad()\n($log_alpha * (loss.item() - 1)).sum().backward()\n"
        "$alpha_optimizer.step()",
        result="$log_alpha",
    ),
    State(
        "added parameter group",
        init="$bias = nn.Parameter(torch.ones(1))",
        top='if epoch == 1:\n    $optimizer.add_param_group({"params": [$bias], "lr": 0.01})',
        term="loss = loss + $bias.square().sum()",
        result="$bias",
        excludes="rate",
    ),
    State(
        "scheduler of an epoch",
        top="restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts($optimizer, 4)",
        after="restarts.step()",
        needs=("one frame",),
        excludes="rate",
    ),
    State("frozen layer", end="$model.head.bias.requires_grad_(epoch != 0)"),
    State(
        "pruning",
        definitions="from torch.nn.utils import prune",
        end='prune.l1_unstructured($model.body, "weight", amount=0.1)',
    ),
]

ATTRIBUTES = [
    State(
        "module attribute",
        init="$model.gain = 1.0",
        term="loss = loss * $model.gain",
        after="$model.gain *= 0.97",
        result="$model.gain",
        first=("1.0", "0.8"),
    ),
    State("dropout schedule", top="$model.drop.p = min(0.5, $model.drop.p + 0.1)", result="$model.drop.p"),
    State(
        "non-persistent buffer",
        init='$model.register_buffer("offset", torch.zeros(4), persistent=False)',
        before="inputs = inputs - $model.offset",
        after="$model.offset.lerp_(inputs.mean(0), 0.2)",
        result="$model.offset",
        excludes="buffers",
    ),
    State(
        "attribute made on first use",
        before='if not hasattr($model, "first_mean"):\n    $model.first_mean = inputs.mean(0)\n'
        "inputs = inputs - $model.first_mean",
        result="$model.first_mean",
    ),
    State(
        "data set attribute",
        end="$data.scale *= 0.8",
        result="$data.scale",
        needs=("own data set",),
    ),
    State(
        "data set attribute from the loss",
        init="$difficulty = 0.0",
        top="$data.shift = $difficulty",
        after="$difficulty += 0.01 * loss.item()",
        result="($data.shift, $difficulty)",
        needs=("own data set",),
    ),
    State(
        "forward hook",
        init="$activity = []\n"
        "$model.drop.register_forward_hook(lambda _, x, y, into=$activity: into.append(y.sum().item()))",
        after="run.log(activity=sum($activity))",
        result="$activity",
    ),
    State(
        "module that counts its calls",
        definitions=ANNEALED,
        init="$annealed = AnnealedNoise()",
        before="inputs = $annealed(inputs)",
        result="($annealed.calls, $annealed.last)",
    ),
]

CLOCKS = [
    State(
        "time of a step",
        init="$t0 = time.time()",
        after='t1 = time.time()\nprint(f"{t1 - $t0:.3f} s")\n$t0 = t1',
    ),
    State(
        "deadline",
        init="$deadline = time.monotonic() + 3600",
        after='if time.monotonic() > $deadline:\n    raise SystemExit("out of time")',
    ),
    State(
        "time of an epoch",
        top="began = time.perf_counter()",
        end='print("took", time.perf_counter() - began)',
        needs=("one frame",),
    ),
    State(
        "meter of times",
        definitions=METER,
        init="$batch_time = AverageMeter()\n$last = time.time()",
        after="$batch_time.update(time.time() - $last)\n$last = time.time()\nprint($batch_time.avg)",
    ),
    State("open file", init='$notes = open("notes.txt", "a")', after="print(run.step, file=$notes)"),
    State(
        "sum of times",
        init="$elapsed = 0.0",
        before="tic = time.perf_counter()",
        after="$elapsed += time.perf_counter() - tic\nprint($elapsed)",
    ),
    State(
        "date of the last report",
        init="$reported = datetime.datetime.now()",
        after="print(datetime.datetime.now() - $reported)\n$reported = datetime.datetime.now()",
    ),
    State(
        "remaining time",
        init="$start_time = time.time()",
        after='print("left:", (time.time() - $start_time) / (run.step + 1))',
    ),
]

STORABLE = [*NUMBERS, *TENSORS, *CONTAINERS, *OBJECTS, *OPTIMIZATION, *ATTRIBUTES, *CLOCKS]
UNSTORABLE = [
    State(
        "cycle",
        init="$extra = itertools.cycle(VALID[:7, :4])",
        before="inputs = inputs + 0.1 * next($extra)",
    ),
    State(
        "generator function",
        definitions="def weights():\n    value = 1.0\n    while True:\n        value *= 0.95\n"
        "        yield value",
        init="$schedule = weights()",
        term="loss = loss * next($schedule)",
    ),
    State(
        "iterator of a second loader",
        init="$unlabeled = iter(DataLoader(VALID.repeat(20, 1), batch_size=3))",
        term="loss = loss + 0.1 * $model(next($unlabeled)[:, :4]).square().mean()",
    ),
]
