"""In the manner of the DQN tutorial. With the argument "hidden", the simulator's state is in a generator."""

import math
import random
import sys
from collections import deque, namedtuple

import torch
from torch import nn

import onward

BATCH_SIZE, GAMMA, EPS_START, EPS_END, EPS_DECAY, TAU = 4, 0.99, 0.9, 0.05, 10, 0.05
Transition = namedtuple("Transition", ("state", "action", "next_state", "reward"))


class Pole:
    """Simulates a pole that falls unless it is pushed."""

    def __init__(self):
        self.wind = random.Random(0)
        self.angle = self.speed = 0.0

    def reset(self):
        self.angle, self.speed = self.wind.uniform(-0.1, 0.1), 0.0
        return self.angle, self.speed

    def step(self, action):
        self.speed += 0.3 * self.angle + (0.05 if action else -0.05) + self.wind.gauss(0, 0.01)
        self.angle += self.speed
        return (self.angle, self.speed), 1.0, abs(self.angle) > 1


def simulate(pole):
    result = None
    while True:
        action = yield result
        result = pole.reset() if action is None else pole.step(action)


class HiddenPole:
    """Keeps the pole where nothing can store it, as a simulator in C does."""

    def __init__(self):
        self.physics = simulate(Pole())
        next(self.physics)

    def reset(self):
        return self.physics.send(None)

    def step(self, action):
        return self.physics.send(action)


class ReplayMemory:
    """Holds the latest transitions."""

    def __init__(self, capacity):
        self.memory = deque(maxlen=capacity)

    def push(self, *args):
        self.memory.append(Transition(*args))

    def sample(self, batch_size):
        return random.sample(self.memory, batch_size)

    def __len__(self):
        return len(self.memory)


random.seed(42)
torch.manual_seed(42)
env = HiddenPole() if "hidden" in sys.argv else Pole()
policy_net, target_net = (nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)) for _ in range(2))
target_net.load_state_dict(policy_net.state_dict())
optimizer = torch.optim.AdamW(policy_net.parameters(), lr=0.01, amsgrad=True)
memory = ReplayMemory(12)
steps_done = 0
episode_durations = []


def select_action(state):
    global steps_done
    threshold = EPS_END + (EPS_START - EPS_END) * math.exp(-steps_done / EPS_DECAY)
    steps_done += 1
    if random.random() < threshold:
        return torch.tensor([[random.randrange(2)]])
    with torch.no_grad():
        return policy_net(state).argmax(1).view(1, 1)


def optimize_model():
    if len(memory) < BATCH_SIZE:
        return
    batch = Transition(*zip(*memory.sample(BATCH_SIZE), strict=True))
    values = policy_net(torch.cat(batch.state)).gather(1, torch.cat(batch.action))
    with torch.no_grad():
        later = torch.tensor([0.0 if s is None else target_net(s).max() for s in batch.next_state])
    loss = nn.functional.smooth_l1_loss(values, (later * GAMMA + torch.cat(batch.reward)).unsqueeze(1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(policy_net.parameters(), 100)
    optimizer.step()
    run.log(loss=loss)


run = onward.Run(
    sys.argv[1], model=policy_net, optimizer=optimizer, save_every=5, accept_changes="accept" in sys.argv
)
state, t = torch.tensor([env.reset()]), 0
for _ in run.batches(steps=40):
    action = select_action(state)
    observation, reward, done = env.step(action.item())
    next_state = None if done else torch.tensor([observation])
    memory.push(state, action, next_state, torch.tensor([reward]))
    state = next_state
    t += 1
    optimize_model()

    target_net_state_dict = target_net.state_dict()
    for key, value in policy_net.state_dict().items():
        target_net_state_dict[key] = value * TAU + target_net_state_dict[key] * (1 - TAU)
    target_net.load_state_dict(target_net_state_dict)

    run.log(angle=observation[0])
    if done:
        episode_durations.append(t)
        state, t = torch.tensor([env.reset()]), 0

print("final:", steps_done, episode_durations, [p.tolist() for p in target_net.parameters()])
